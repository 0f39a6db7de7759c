"""The commands that build an image, and that fill a wheelhouse for an offline build."""

import hashlib
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import greenproof
from greenproof.containers import install, matrix, torch_builds
from greenproof.containers.engine import Engine
from greenproof.containers.matrix import Image, Matrix
from greenproof.records import provenance
from greenproof.support.errors import MODEL_LIBRARIES, CommandError

DOCKERFILE = "docker/Dockerfile"


def arguments(pins: Matrix, image: Image) -> dict[str, str]:
    """The Dockerfile's arguments, as far as the matrix decides them."""
    target = pins.own_target(image)
    return {
        "NAME": image.name,
        "TAG": image.tag,
        "VERSION": greenproof.__version__,
        "BASE_IMAGE": image.base or "",
        "TORCH": target.torch or "",
        "FLAVOUR": image.flavour,
        "EXTRAS": " ".join(target.extras),
        "COMPILER": "1" if image.compiler else "",
        "PACKAGES": " ".join(image.packages),
        "NUMPY": pins.numpy,
        "PYTEST": pins.pytest,
    }


def _overrides() -> dict[str, str]:
    overrides = install.overrides()
    for name, value in overrides.items():
        if re.search(r"://[^/\s]*@", value):
            raise CommandError(
                f"{name} holds credentials, which a build would log and cache. Put them in a "
                "netrc file, and name that file in NETRC."
            )
    torch_builds.torch_commands("", "", ())  # refuses a malformed TORCH_COMMAND before the build
    return overrides


def _state(wheelhouse: Path) -> str:
    wheels = sorted(path for path in wheelhouse.glob("*.whl") if path.is_file())
    if not wheels:
        raise CommandError(
            f"{wheelhouse} holds no wheels. Fill it on a machine that is online: "
            "nox -s wheelhouse -- TARGET"
        )
    listing = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in wheels]
    return hashlib.sha256(ascii(listing).encode()).hexdigest()[:16]


def _secrets() -> list[str]:
    paths = {name: Path(install.setting(name)) for name in install.SECRETS}
    return [f"--secret=id={n},src={path.resolve()}" for n, path in paths.items() if path.is_file()]


def command(
    engine: Engine,
    image: Image,
    *,
    tag: str,
    base: str | None,
    wheelhouse: Path | None,
    extra_flags: Sequence[str],
    models: bool = False,
) -> list[str]:
    if not (base := base or image.base):
        raise CommandError(
            f"{matrix.load().own_target(image).label} has no public base image. Get the vendor's "
            "PyTorch image, and name it with --base IMAGE or in BASE_IMAGE."
        )
    suite = provenance.suite()
    values = arguments(matrix.load(), image) | _overrides() | {"TAG": tag, "BASE_IMAGE": base}
    if suite.commit and suite.modified is not None:
        values |= {"COMMIT": suite.commit, "MODIFIED": str(suite.modified).lower()}
    values["MODELS"] = " ".join(MODEL_LIBRARIES if models else ())
    flags = _secrets()
    if wheelhouse:
        values["WHEELHOUSE_STATE"] = _state(wheelhouse)
        flags = [f"--build-context=wheelhouse={wheelhouse.resolve()}", "--network=none"]
        flags += ["--pull=never"] if engine.kind == "podman" else []
    return [
        engine.program,
        *(["build"] if engine.kind == "podman" else ["buildx", "build", "--load"]),
        f"--file={provenance.CHECKOUT / DOCKERFILE}",
        f"--tag={tag}",
        *(f"--build-arg={name}={value}" for name, value in values.items() if value),
        *flags,
        *extra_flags,
        str(provenance.CHECKOUT),
    ]


def download_commands(image: Image, folder: Path, *, models: bool = False) -> list[list[str]]:
    pins = matrix.load()
    target = pins.own_target(image)
    pytest = f"pytest=={pins.pytest}"
    commands = [["install", "numpy", pytest]]  # all that a vendor's base can lack
    if image.base == pins.base or install.overrides():
        torch = torch_builds.torch_commands(target.torch or "", image.flavour, target.extras)
        commands = [["install", f"numpy=={pins.numpy}", pytest], *torch]
    if models:
        pin = [f"torch=={target.torch}"] if target.torch else []
        commands.append(["install", *pin, *MODEL_LIBRARIES])
    # --find-links lets the extras settle for the torch that was just fetched.
    download = [sys.executable, "-m", "pip", "download", "--dest", str(folder)]
    return [[*download, "--find-links", str(folder), *words[1:]] for words in commands]
