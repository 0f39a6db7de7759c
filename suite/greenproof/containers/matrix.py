"""docker/matrix.toml, with a field for each of its keys."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal, TypeVar

from greenproof.records.provenance import CHECKOUT
from greenproof.support import files
from greenproof.support.errors import CommandError

T = TypeVar("T")

PATH = CHECKOUT / "docker" / "matrix.toml"
# An installed package has no docker/ beside it, so `nox -s matrix` keeps a copy in the package.
PACKAGED = Path(__file__).with_name("matrix.json")


@dataclass
class Hardware:
    name: str
    path: str  # which shows that the device is there
    holds: str = ""  # text that the file must hold


@dataclass
class Target:
    label: str
    oldest_torch: str
    torch: str | None = None  # None is the matrix's, and empty is "no public build"
    flavour: str = ""  # PyTorch's index for that build
    extras: tuple[str, ...] = ()  # further packages for pip
    environment: dict[str, str] = field(default_factory=dict)
    emulates: tuple[str, ...] = ()  # its emulated devices
    hardware: Hardware | None = None
    # How the device is passed into a container.
    nodes: tuple[str, ...] = ()
    mounts: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    docker_flags: tuple[str, ...] = ()
    podman_flags: tuple[str, ...] = ()
    network: Literal["none", "host"] = "none"
    variables: tuple[str, ...] = ()  # passed into a container where they are set
    ci: Literal["always", "hosted", "self-hosted"] = "self-hosted"
    ci_profile: Literal["quick", "full"] = "full"
    ci_baseline: str = ""  # a committed run; CI then fails only if the target gets worse
    name: str = field(init=False)

    @property
    def devices(self) -> tuple[str, ...]:
        return self.emulates or (self.name,)


@dataclass
class Image:
    targets: tuple[str, ...]  # those that it serves, its own first
    base: str | None = None  # None is the matrix's, and empty is "the user supplies it"
    flavour: str = ""
    set_up: str = ""  # a script to source first
    require_digests: bool = False
    compiler: bool = False  # it gets a C compiler
    packages: tuple[str, ...] = ()  # Debian's, installed unless the base has them
    tested: str = "Only linted"
    name: str = field(init=False)

    @property
    def tag(self) -> str:
        return f"greenproof:{self.name}"


def _folded(name: str) -> str:
    return name.strip().lower()


def _by_folded_name(kind: str, entries: dict[str, T]) -> dict[str, T]:
    """Names become sessions, tags, labels and folders, so they keep to what all of those allow."""
    folded: dict[str, T] = {}
    for name, entry in entries.items():
        if not re.fullmatch(r"[a-z][a-z0-9_-]{0,39}", _folded(name)):
            raise ValueError(f"the {kind} name {name!r} must be a word of letters and digits")
        if folded.setdefault(_folded(name), entry) is not entry:
            raise ValueError(f"the {kind} {name!r} is there twice, in different letter case")
    return folded


def _unknown(kind: str, name: str, known: Iterable[str]) -> str:
    choices = list(dict.fromkeys(known))
    guess = files.nearest(name, choices)
    hint = f" (did you mean {guess}?)" if guess else ""
    return f"unknown {kind} {name!r}{hint}; choose from {', '.join(choices)}"


@dataclass
class Matrix:
    schema: Literal[1]
    base: str
    torch: str
    numpy: str
    pytest: str
    targets: dict[str, Target]
    images: dict[str, Image]

    def __post_init__(self) -> None:
        self.targets = _by_folded_name("target", self.targets)
        self.images = _by_folded_name("image", self.images)
        for name, target in self.targets.items():
            target.name = name
            target.torch = self.torch if target.torch is None else target.torch
        for name, image in self.images.items():
            image.name, image.targets = name, tuple(map(_folded, image.targets))
            image.base = self.base if image.base is None else image.base
            for wanted in image.targets or ("",):
                if wanted not in self.targets:
                    raise ValueError(f"images.{name}: {_unknown('target', wanted, self.targets)}")
            image.flavour = image.flavour or self.own_target(image).flavour

    def own_target(self, image: Image) -> Target:
        """The one whose torch the image holds, and which it judges unless told otherwise."""
        return self.targets[image.targets[0]]

    def images_for(self, target: Target) -> list[Image]:
        return [image for image in self.images.values() if target.name in image.targets]

    def find(self, word: str) -> tuple[Target, list[Image]]:
        """A target with all its images, or one image with its own target."""
        if target := self.targets.get(_folded(word)):
            return target, self.images_for(target)
        if image := self.images.get(_folded(word)):
            return self.own_target(image), [image]
        raise CommandError(_unknown("target", word, [*self.targets, *self.images]) + ".")


def read(path: Path) -> Matrix:
    return files.read_toml(Matrix, path)


def packaged() -> Matrix:
    return files.read_record(Matrix, PACKAGED, 1)


@cache
def load() -> Matrix:
    return read(PATH) if PATH.exists() else packaged()
