"""The pools file. docs/fleet.md explains each key."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from greenproof.containers import matrix
from greenproof.containers.matrix import Target
from greenproof.records import baseline, waivers
from greenproof.records.history import POOL_NAME
from greenproof.records.provenance import CHECKOUT
from greenproof.records.run_folder import folder_of
from greenproof.records.runs import Shard
from greenproof.support import files
from greenproof.support.errors import CommandError
from greenproof.support.settings import Settings

FILE = Path("greenproof-pools.toml")
MOST_JOBS = 256  # that GitHub makes of one matrix
_TO_UPLOAD = 10  # minutes, so that a job which runs out of time keeps what it has finished
_HOSTED_LABEL = re.compile(
    r"ubuntu-slim|(ubuntu|macos|windows)-(latest|[\d.]+)(-(arm|intel|x?large|vs\d+|\d+-cores))?",
    re.IGNORECASE,
)


@dataclass
class Pool:
    labels: tuple[str, ...]
    target: str
    model: str = ""
    hardware: bool = True
    device: str = ""
    imports: tuple[str, ...] = ()
    suites: tuple[Literal["core", "ops", "models", "compiled"], ...] = ("core",)
    profile: Literal["quick", "full"] = "full"
    waivers: str = ""
    baseline: str = ""
    required: bool = True
    timings: Literal["none", "quick", "full"] = "full"
    shards: int = 1
    timeout: float = 0  # seconds for each check, if not the default
    minutes: int = 240  # for each job
    python: str = ""
    image: str = ""
    name: str = field(init=False)

    def __post_init__(self) -> None:
        self.target, self.model = self.target.strip().lower(), " ".join(self.model.split())
        self.labels = tuple(label.strip() for label in self.labels)
        self.suites = tuple(dict.fromkeys(self.suites))
        if not (self.labels and all(self.labels) and self.suites):
            raise ValueError("labels and suites each need an entry, and none may be empty")
        if not 1 <= self.shards <= MOST_JOBS or self.timeout < 0 or self.minutes < _TO_UPLOAD * 2:
            raise ValueError(
                f"shards must be 1 to {MOST_JOBS}, timeout some seconds, and minutes at least "
                f"{_TO_UPLOAD * 2}"
            )
        if self.python and self.image:
            raise ValueError("python and image both say where torch is, so give only one")
        is_a_plug_in = self.target not in ("", "auto", *matrix.load().targets)
        if not (self.listed or (is_a_plug_in and (self.python or self.image))):
            known = [name for each in matrix.load().targets.values() for name in each.devices]
            raise ValueError(
                f"unknown target {self.target!r:.60}; choose from {', '.join(known)}, or give "
                "the python that has its plug-in"
            )
        if self.image:
            self._check_image()
        if self.listed and self.listed.emulates:
            self.timings, self.hardware = "none", False
        self.hardware = self.hardware and not self.is_hosted

    def _check_image(self) -> None:
        try:
            _, images = matrix.load().find(self.image)
        except CommandError as error:
            raise ValueError(f"image: {str(error).rstrip('.')}") from None
        if self.listed and not any(self.listed.name in image.targets for image in images):
            raise ValueError(f"there is no image {self.image} for the target {self.target}")

    @property
    def listed(self) -> Target | None:
        """Its entry in the matrix. A vendor's own plug-in has none."""
        return next((t for t in matrix.load().targets.values() if self.target in t.devices), None)

    @property
    def is_hosted(self) -> bool:
        """On GitHub's own runners, where a fork's code can do no harm."""
        return len(self.labels) == 1 and bool(_HOSTED_LABEL.fullmatch(self.labels[0]))

    @property
    def parts(self) -> list[Shard | None]:
        """One for each of its jobs."""
        return (
            [Shard(k + 1, self.shards) for k in range(self.shards)] if self.shards > 1 else [None]
        )

    def jobs(self) -> Iterator[dict[str, object]]:
        """The entries of GitHub's matrix."""
        for shard in self.parts:
            yield {
                "name": self.name,
                "labels": self.labels,
                "required": self.required,
                "shard": str(shard or "1/1"),
                "artifact": self.name + (f".{shard.number}" if shard else ""),
                "minutes": self.minutes,
                "minutes_to_judge": self.minutes - _TO_UPLOAD,
            }

    @property
    def is_timed_by_commit(self) -> bool:
        """asv needs the clone, which an image lacks."""
        return self.timings != "none" and not self.image

    def timing_job(self) -> dict[str, object]:
        """With the options of `nox -s bench`, a line each."""
        options = [f"--device={self.device or self.target}"]
        options += [f"--import={module}" for module in self.imports]
        options += [f"--installed-torch={self.python}"] if self.python else []
        job = {"name": self.name, "labels": self.labels, "minutes": self.minutes}
        return job | {"is_hosted": self.is_hosted, "options": "\n".join(options)}

    def has_model(self, device_name: str) -> bool:
        """By whole words, as an A100 is no A10."""
        pattern = rf"(?<![a-z\d]){re.escape(self.model)}(?![a-z\d])"
        return not self.model or bool(re.search(pattern, " ".join(device_name.split()), re.I))


@dataclass(kw_only=True)
class Fleet:
    schema: Literal[1] = 1
    pools: dict[str, Pool]

    def __post_init__(self) -> None:
        if not 0 < len(self.pools) <= MOST_JOBS:
            raise ValueError(f"it needs 1 to {MOST_JOBS} tables such as [pools.cuda-h100]")
        for name in self.pools:
            if not POOL_NAME.fullmatch(name):
                raise ValueError(
                    f"the pool name {name!r:.60} must be up to 60 lower-case letters, digits, "
                    "hyphens and underscores"
                )


def job_folder(of_the_pool: Path, shard: Shard | None) -> Path:
    return of_the_pool / f"shard-{shard.number}" if shard else of_the_pool


def check_files(pool: Pool) -> None:
    """Before any job, as a wrong one should cost no runner's time."""
    if pool.waivers:
        waivers.read(Path(pool.waivers))
    for suite in pool.suites if pool.baseline else ():
        found = baseline.read(folder_of(Path(pool.baseline), suite))
        found.require_settings(Settings(profile=pool.profile, suite=suite))
        if found.run.device.target != pool.target:
            raise found.refusal(f"of {found.run.device.target}, and the pool is of {pool.target}")


def _named(name: str, pool: Pool) -> Pool:
    pool.name = name
    return pool


def _from_file(path: Path) -> Iterator[Pool]:
    for name, pool in files.read_toml(Fleet, path).pools.items():
        beside = {
            key: str(path.parent / given.replace("\\", "/"))
            for key in ("waivers", "baseline")
            if (given := getattr(pool, key))
        }
        yield _named(name, replace(pool, **beside))  # type: ignore[arg-type]


def _from_matrix(words: list[str]) -> Iterator[Pool]:
    always = [name for name, target in matrix.load().targets.items() if target.ci == "always"]
    for word in dict.fromkeys(
        w for each in words for w in (always if each == "always" else [each])
    ):
        target, images = matrix.load().find(word)
        is_own = target.ci == "self-hosted"
        for device in target.devices:
            pool = Pool(
                labels=("self-hosted", f"greenproof-{word}") if is_own else ("ubuntu-24.04",),
                target=device,
                profile=target.ci_profile,
                baseline=str(CHECKOUT / target.ci_baseline) if target.ci_baseline else "",
                timings="full" if is_own or device == "cpu" else "none",
                image=word if images else "",
            )
            yield _named(device if target.emulates else word, pool)


def load(path: Path, targets: str = "") -> list[Pool]:
    """Those of the file, and one for each further target, as the matrix has it."""
    words = targets.lower().replace(",", " ").split()
    if not path.exists() and not (words and path == FILE):
        raise CommandError(f"there is no {path}. Write one as docs/fleet.md shows.")
    own = {pool.name: pool for pool in _from_file(path)} if path.exists() else {}
    found = {pool.name: pool for pool in _from_matrix(words)} | own
    if (count := sum(pool.shards for pool in found.values())) > MOST_JOBS:
        raise CommandError(
            f"{path} and --targets make {count} jobs, and GitHub runs up to {MOST_JOBS}. "
            "Leave some out."
        )
    return list(found.values())


def find(pools: list[Pool], name: str) -> Pool:
    if found := next((pool for pool in pools if pool.name == name), None):
        return found
    raise CommandError(
        f"there is no pool {name!r}. Choose from {', '.join(p.name for p in pools)}."
    )
