"""`run`, `show`, `doctor`, `selftest` and `digests`."""

import argparse
import json
import shlex
from dataclasses import replace

from greenproof.benchmarks import harness
from greenproof.device import doctor
from greenproof.identity import digests
from greenproof.records import audit, run_folder, runs, shadow_summary, shadows, terminal, waivers
from greenproof.records.timings import read_timings
from greenproof.run import runner
from greenproof.support import files
from greenproof.support.commands import (
    AddCommand,
    Arguments,
    add_device,
    add_digests,
    add_imports,
    add_out,
    path,
    seconds,
    whole_number,
    word,
)
from greenproof.support.errors import CommandError, Exit, require_model_libraries, require_torch
from greenproof.support.settings import PROFILES, SUITES, Settings
from greenproof.support.text import note, say


def _suites(arguments: Arguments) -> tuple[str, ...]:
    suites = SUITES if arguments.suite == "all" else (arguments.suite,)
    if arguments.suite != "core" and arguments.subject != runs.REFERENCE_SUBJECT:
        raise CommandError("only the core suite has a subject. Leave out --subject or --suite.")
    if arguments.k and len(suites) > 1:
        raise CommandError("-k narrows one suite. Name it with --suite core, ops or models.")
    if "models" in suites:
        require_model_libraries()
    return suites


def _run(arguments: Arguments) -> int:
    settings = Settings(
        device=arguments.device,
        imports=tuple(arguments.imports),
        subject=arguments.subject,
        profile=arguments.profile,
        seed=arguments.seed,
        vendor=arguments.vendor or "",
        digests=str(arguments.digests.absolute()) if arguments.digests else "",
    )
    suites = _suites(arguments)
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
        note(f"Note: {arguments.waivers} holds no waiver.")
    done: dict[str, runs.Run] = {}
    for suite in suites:
        # The core's results lie where they do without --suite.
        out = options.out / suite if done else options.out
        done[suite] = runner.run(replace(settings, suite=suite), replace(options, out=out))
        if done[suite].stopped:
            break
    codes = [runs.EXIT_CODES[done[s].verdict] if s in done else Exit.INCOMPLETE for s in suites]
    if len(suites) > 1:
        say("\n" + "; ".join(f"{s}: {done[s].verdict if s in done else 'not run'}" for s in suites))
    return Exit.NOT_CONFORMANT if Exit.NOT_CONFORMANT in codes else max(codes)


def _show(arguments: Arguments) -> int:
    folder = arguments.folder
    if folder.is_file():
        raise CommandError(
            f"{folder} is a file. Name a run's folder; `greenproof verify` reads a submission."
        )
    if (folder / shadows.FILE).exists() and not (folder / "run.json").exists():
        record = shadows.read(folder / shadows.FILE)
        say(shadow_summary.render(record, folder))
        return shadows.exit_code(record)
    timed = [path for name in ("timings.json", "peer.json") if (path := folder / name).exists()]
    if timed and not (folder / "run.json").exists():
        say("\n".join(harness.summary(read_timings(path)) for path in timed))
        raise CommandError(
            f"{folder} holds timings and no run, so it has no verdict. `greenproof run` gives one."
        )
    run = audit.read_run(folder / "run.json")
    say(terminal.render(run, folder, whole=arguments.all))
    return runs.EXIT_CODES[run.verdict]


def _digests(arguments: Arguments) -> int:
    if arguments.record is not None:
        say(digests.record(arguments.record, arguments.digests, arguments.timeout))
        return 0
    message, code = digests.verify(arguments.launcher, arguments.digests, arguments.timeout)
    say(message)
    return code


def _doctor(arguments: Arguments) -> int:
    examination = doctor.examine(arguments.imports)
    say(json.dumps(examination, indent=1) if arguments.json else doctor.render(examination))
    return Exit.UNAVAILABLE if examination["problems"] else 0


def _selftest(arguments: Arguments) -> int:
    require_torch()
    from greenproof.selftest import trial

    run_folder.require_writable(arguments.out)
    outcome = trial.run(arguments.only, arguments.jobs)
    say(outcome.summary())
    files.write_atomically(arguments.out / "selftest.json", files.to_json(outcome))
    return 0 if all(each.as_expected for each in outcome.trials) else 1


def _add_run(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    add = parser.add_argument
    add("--vendor", metavar="NAME", type=word, help="exit 3 if the device is another vendor's")
    add(
        "--subject",
        metavar="NAME",
        type=word,
        default="greenfit",
        help="judge igl, or module:attribute",
    )
    add("--suite", choices=[*SUITES, "all"], default="core", help="default: core")
    add("--profile", choices=PROFILES, default="quick", help="default: quick")
    add("--seed", metavar="N", type=whole_number, default=0, help="default: 0")
    timeout = runner.Options.timeout
    add(
        "--timeout",
        metavar="SECONDS",
        type=seconds,
        default=timeout,
        help=f"per check; default: {timeout}",
    )
    add("--soak", metavar="SECONDS", type=seconds, default=0, help="then rerun, on new seeds")
    add("--fail-fast", action="store_true", help="stop at the first faulty op or requirement")
    add("--require-digests", action="store_true", help="exit 4 if this torch has no digests")
    add_digests(parser)
    add("--waivers", metavar="FILE", type=path, help="known failures, in TOML; they still run")
    add_out(parser)
    add("-k", metavar="EXPR", type=word, help="run only the checks whose ids match, as in pytest")


def _add_selftest(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", metavar="NAME", nargs="+", default=[], help="these faults or healthy variants")
    add("--jobs", metavar="N", type=whole_number, default=0, help="default: one per core, up to 8")
    add_out(parser)


def _add_digests(parser: argparse.ArgumentParser) -> None:
    add, timeout = parser.add_argument, digests.TIMEOUT
    add_digests(parser)
    add("--timeout", metavar="SECONDS", type=seconds, default=timeout, help=f"default: {timeout}")
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--record", metavar="REASON", help="store this torch build's digests")
    group.add_argument(
        "--launcher", metavar="COMMAND", type=shlex.split, default=[], help="such as an emulator"
    )


def register(command: AddCommand) -> None:
    _add_run(
        command(
            "run",
            _run,
            "check that a device computes correctly",
            "--device cuda --profile full",
            "--device cuda --suite ops",
            "--import torch_acme --device acme --waivers waivers.toml",
            "--device sim-mps -k 'solvers and hybrid'",
        )
    )
    show = command("show", _show, "repeat a run's summary and exit code", "greenproof-run")
    show.add_argument("folder", metavar="DIR", type=path, help="the --out folder of a run")
    show.add_argument("--all", action="store_true", help="list every failed or advisory check")
    examine = command("doctor", _doctor, "explain which devices work, and why not", "--json")
    add_imports(examine)
    examine.add_argument("--json", action="store_true", help="print the same findings as JSON")
    _add_selftest(
        command("selftest", _selftest, "check that planted faults are caught", "--only always-tf32")
    )
    _add_digests(
        command(
            "digests",
            _digests,
            "check that the CPU code path gives its recorded bits",
            "--launcher 'qemu-x86_64 -cpu Haswell'",
            "--record 'first run on this torch build'",
        )
    )
