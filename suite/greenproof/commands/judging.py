"""`run`, `show`, `doctor`, `selftest` and `digests`."""

import argparse
import json
import shlex
import sys
from pathlib import Path

from greenproof import digests, doctor, files, output, results, runner, summary, waivers
from greenproof.commands.options import (
    AddCommand,
    Arguments,
    add_device,
    add_imports,
    add_out,
    path,
    seconds,
    whole_number,
    word,
)
from greenproof.errors import CommandError, Exit, require_torch
from greenproof.settings import PROFILES, Settings
from greenproof.text import printable, say


def _run(arguments: Arguments) -> int:
    settings = Settings(
        device=arguments.device,
        imports=tuple(arguments.imports),
        subject=arguments.subject,
        profile=arguments.profile,
        seed=arguments.seed,
        vendor=arguments.vendor or "",
    )
    options = runner.Options(
        arguments.out,
        arguments.timeout,
        arguments.k,
        arguments.require_digests,
        arguments.soak,
        arguments.fail_fast,
        waivers.read(arguments.waivers) if arguments.waivers else (),
    )
    if arguments.waivers and not options.waivers:
        say(printable(f"Note: {arguments.waivers} holds no waiver."), sys.stderr)
    return _conclude(runner.run(settings, options), options.out)


def _show(arguments: Arguments) -> int:
    folder = arguments.folder
    if folder.is_file():
        raise CommandError(
            f"{folder} is a file. Name a run's folder; `greenproof verify` reads a submission."
        )
    return _conclude(results.read_run(folder / "run.json"), folder, whole=arguments.all)


def _conclude(run: results.Run, folder: Path, *, whole: bool = False) -> int:
    say(summary.render(run, folder, whole=whole))
    return results.EXIT_CODES[run.verdict]


def _digests(arguments: Arguments) -> int:
    if arguments.record is not None:
        say(digests.record(arguments.record))
        return 0
    message, code = digests.verify(arguments.launcher)
    say(message)
    return code


def _doctor(arguments: Arguments) -> int:
    examination = doctor.examine(arguments.imports)
    say(json.dumps(examination, indent=1) if arguments.json else doctor.render(examination))
    return Exit.UNAVAILABLE if examination["problems"] else 0


def _selftest(arguments: Arguments) -> int:
    require_torch()
    from greenproof.selftest import trial

    with output.staging_area(arguments.out):
        outcome = trial.run(arguments.only, arguments.jobs)
        files.write_atomically(arguments.out / "selftest.json", files.to_json(outcome))
    say(outcome.summary())
    return 0 if all(each.as_expected for each in outcome.trials) else 1


def _add_run(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    add = parser.add_argument
    add("--vendor", metavar="NAME", type=word, help="exit 3 for any other: rocm is not cuda")
    add("--subject", metavar="NAME", type=word, default="greenfit", help="igl, or module:attribute")
    add("--profile", choices=PROFILES, default="quick", help="default: quick")
    add("--seed", metavar="N", type=whole_number, default=0, help="default: 0")
    timeout = runner.Options.timeout
    add("--timeout", metavar="SECONDS", type=seconds, default=timeout, help=f"per check: {timeout}")
    add("--soak", metavar="SECONDS", type=seconds, default=0, help="then repeat, on new seeds")
    add("--fail-fast", action="store_true", help="stop after the first finding")
    add("--require-digests", action="store_true", help="exit 4 if this torch build has none")
    add("--waivers", metavar="FILE", type=path, help="known failures, in TOML; they still run")
    add_out(parser)
    add("-k", metavar="EXPR", type=word, help="run only matching checks; at best incomplete")


def _add_doctor(parser: argparse.ArgumentParser) -> None:
    add_imports(parser)
    parser.add_argument("--json", action="store_true", help="the same findings, for a script")


def _add_selftest(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", metavar="NAME", nargs="+", default=[], help="these faults or healthy variants")
    add("--jobs", metavar="N", type=whole_number, default=0, help="default: one per core, up to 8")
    add_out(parser)


def _add_digests(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--record", metavar="REASON", help="store this torch build's digests")
    group.add_argument(
        "--launcher", metavar="COMMAND", type=shlex.split, default=[], help="run Python through it"
    )


def register(command: AddCommand) -> None:
    _add_run(
        command(
            "run",
            _run,
            "judge a device",
            "--device cuda --profile full",
            "--import torch_acme --device acme --waivers waivers.toml",
            "--device sim-mps -k 'solvers and hybrid'",
        )
    )
    show = command("show", _show, "repeat a run's summary and exit code", "greenproof-run")
    show.add_argument("folder", metavar="DIR", type=path, help="the --out folder of a run")
    show.add_argument("--all", action="store_true", help="list every failed or advisory check")
    _add_doctor(command("doctor", _doctor, "explain which devices work, and why not", "--json"))
    _add_selftest(
        command("selftest", _selftest, "plant faults and see them caught", "--only always-tf32")
    )
    _add_digests(
        command(
            "digests",
            _digests,
            "check or record the CPU branch's digests",
            "--launcher 'qemu-x86_64 -cpu Haswell'",
            "--record 'first run on this torch build'",
        )
    )
