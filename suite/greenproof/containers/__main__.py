"""What the nox sessions for containers run. Called directly, it keeps the exit code."""

import argparse
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from greenproof.containers import build, derived, engine, entry, launch, matrix, torch_builds
from greenproof.containers.engine import Engine
from greenproof.containers.install import setting
from greenproof.containers.matrix import Image, Target
from greenproof.containers.relay import relay
from greenproof.records import run_folder
from greenproof.support import files
from greenproof.support.commands import Arguments, exit_code, word
from greenproof.support.errors import CommandError
from greenproof.support.text import note

_LONGEST_BUILD = 6 * 3600  # seconds; a vendor's base image has tens of gigabytes


def _image(name: str) -> Image:
    target, images = matrix.load().find(name)
    if not images:
        raise CommandError(
            f"{target.label} runs natively only, and has no image. Use "
            f"`nox -s conformance-{target.name}` without --container."
        )
    if len(images) > 1:
        with suppress(CommandError):  # an image may be built for another machine
            flavour = torch_builds.flavour(target)
            images = [image for image in images if image.flavour == flavour] or images
    return images[0]


def _engine(arguments: Arguments) -> Engine:
    try:
        return engine.find(arguments.engine)
    except CommandError:
        if not arguments.dry_run:  # which must also work on a machine that has none
            raise
    assumed = arguments.engine or engine.NAMES[0]
    return Engine(assumed, assumed)


def _announce(command: list[str], arguments: Arguments) -> bool:
    """Whether to go on and run it."""
    print(shlex.join(command), file=sys.stdout if arguments.dry_run else sys.stderr, flush=True)
    return not arguments.dry_run


def _build_with(found: Engine, image: Image, arguments: Arguments) -> None:
    command = build.command(
        found,
        image,
        tag=arguments.tag or image.tag,
        base=arguments.base,
        wheelhouse=arguments.wheelhouse,
        extra_flags=arguments.build_flag,
        models=arguments.models or entry.wants_models(arguments.words),
    )
    if not _announce(command, arguments):
        return
    if found.kind == "docker" and not found.accepts("buildx", "version"):
        raise CommandError("Docker lacks buildx. Install that plug-in, or use --engine podman.")
    if relay(command, _LONGEST_BUILD)[0]:
        raise CommandError(
            "the image was not built; the reason is above. With no network, give a local --base "
            "and a --wheelhouse."
        )


def _build(arguments: Arguments) -> int:
    image = _image(arguments.target)
    _build_with(_engine(arguments), image, arguments)
    return 0


def _has_device(target: Target, arguments: Arguments) -> bool:
    try:
        torch_builds.require_hardware(target)
        if not (arguments.image or arguments.no_build) and arguments.target.lower() == target.name:
            torch_builds.flavour(target)  # refuses a driver that no image suits
    except CommandError:
        if arguments.dry_run:
            return False
        raise
    return True


def _run(arguments: Arguments) -> int:
    target, _ = matrix.load().find(arguments.target)
    image = _image(arguments.image or arguments.target)
    found, tag = _engine(arguments), arguments.tag or image.tag
    out = arguments.out or Path("greenproof-run", target.devices[0])
    command = launch.command(
        found,
        target,
        arguments.words,
        tag=tag,
        out=out,
        waivers=arguments.waivers,
        digests=arguments.digests,
        baseline=arguments.baseline,
        extra_flags=arguments.run_flag,
        has_device=_has_device(target, arguments),
    )
    if not arguments.dry_run:
        run_folder.require_writable(out)  # before a long build
    if not arguments.no_build:
        _build_with(found, image, arguments)
    if not _announce(command, arguments):
        return 0
    if not found.accepts("image", "inspect", tag):
        raise CommandError(f"{found.program} has no image {tag}. Load it, or drop --no-build.")
    code = launch.run(found, command, [out, *filter(None, [arguments.digests])])
    if out.exists():
        note(f"The container's /results is {out}.")
    return code


def _wheelhouse(arguments: Arguments) -> int:
    image = _image(arguments.target)
    folder = arguments.out or Path("wheelhouse", image.name)
    for command in build.download_commands(image, folder, models=arguments.models):
        if _announce(command, arguments) and relay(command, _LONGEST_BUILD)[0]:
            raise CommandError("pip failed; its output is above. TORCH_INDEX_URL names a mirror.")
    return 0


def _matrix(arguments: Arguments) -> int:
    outdated = derived.outdated(matrix.load())
    if arguments.check and outdated:
        names = ", ".join(path.name for path in outdated)
        raise CommandError(f"out of step with the matrix: {names}. Run `nox -s matrix`.", 1)
    for path, content in outdated.items():
        files.write_atomically(path, content)
        print(f"Wrote {path}.")
    return 0


def _add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", type=word, help="or an image, such as cuda126")
    parser.add_argument("--dry-run", action="store_true", help="only print the commands")
    parser.add_argument("--models", action="store_true", help="with the models suite's libraries")


def _add_build(parser: argparse.ArgumentParser) -> None:
    _add_target(parser)
    add = parser.add_argument
    for flag, variable, kind in (
        ("--engine", "CONTAINER_ENGINE", word),
        ("--base", "BASE_IMAGE", word),
        ("--wheelhouse", "WHEELHOUSE", Path),
    ):
        add(flag, metavar=variable, type=kind, default=setting(variable) or None, help="or set it")
    add("--tag", type=word, help="default: greenproof:IMAGE")
    add("--build-flag", metavar="FLAG", action="append", default=[], help="for the engine's build")


def _add_run(parser: argparse.ArgumentParser) -> None:
    _add_build(parser)
    add = parser.add_argument
    add("--image", type=word, help="another image of the matrix than the target's")
    add("--no-build", action="store_true", help="run the image that the engine already has")
    add("--run-flag", metavar="FLAG", action="append", default=[], help="for the engine's run")
    add("--out", metavar="DIR", type=Path, help="default: greenproof-run/TARGET")
    add("--waivers", metavar="FILE", type=Path, help="mounted for the run")
    add("--baseline", metavar="RUN_DIR", type=Path, help="mounted for the run")
    add("--digests", metavar="DIR", type=Path, help="mounted for the run")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m greenproof.containers", allow_abbrev=False)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def command(
        name: str, handler: Callable[[Arguments], int], purpose: str
    ) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        added.set_defaults(handler=handler)
        return added

    _add_build(command("build", _build, "build a target's image"))
    _add_run(command("run", _run, "build it, and give it the remaining words as a command"))
    wheelhouse = command("wheelhouse", _wheelhouse, "download the wheels for an offline build")
    _add_target(wheelhouse)
    wheelhouse.add_argument("--out", metavar="DIR", type=Path, help="default: wheelhouse/IMAGE")
    derive = command("matrix", _matrix, "rewrite the files that derive from the matrix")
    derive.add_argument("--check", action="store_true", help="write nothing; exit 1 if they differ")
    return parser


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    arguments, words = parser.parse_known_args(argv)
    if words and arguments.handler is not _run:
        parser.error(f"unrecognized arguments: {' '.join(words)}")
    arguments.words = words
    return exit_code(lambda: arguments.handler(arguments))


if __name__ == "__main__":
    sys.exit(main())
