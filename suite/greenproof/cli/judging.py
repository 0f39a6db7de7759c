"""`run`, `selftest` and `digests`."""

import argparse
import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from greenproof.cli import showing
from greenproof.cli.options import add_baseline, add_keep_calls, shard
from greenproof.identity import digests
from greenproof.records import attempts, baseline, run_folder, runs, selftests, waivers
from greenproof.run import runner
from greenproof.support.commands import (
    AddCommand,
    Arguments,
    add_device,
    add_digests,
    add_out,
    once,
    path,
    seconds,
    whole_number,
    word,
)
from greenproof.support.errors import (
    CommandError,
    Exit,
    require_model_libraries,
    require_torch_and_pytest,
    worst_of,
)
from greenproof.support.settings import PROFILES, SUITES, WITH_MODELS, Settings, pinned
from greenproof.support.text import note, say

_JOBS_LIMIT = 64


def _suites(arguments: Arguments) -> tuple[str, ...]:
    suites = SUITES if arguments.suite == "all" else (arguments.suite,)
    if arguments.suite != "core" and arguments.subject != runs.REFERENCE_SUBJECT:
        raise CommandError("only the core suite has a subject. Leave out --subject or --suite.")
    if arguments.k and len(suites) > 1:
        raise CommandError("-k narrows one suite. Name it with --suite, as in --suite ops.")
    if {*WITH_MODELS} & {*suites}:
        require_model_libraries()
    return suites


def _folder(of_all: Path, suite: str, suites: tuple[str, ...]) -> Path:
    """The core's results lie where they do without --suite."""
    return of_all if suite == suites[0] else of_all / suite


def _baselines(
    arguments: Arguments, settings: Settings, suites: tuple[str, ...]
) -> dict[str, baseline.Baseline]:
    """All are read before the first check, so that a wrong one costs no run."""
    if not arguments.baseline:
        return {}
    if arguments.fail_fast:
        raise CommandError("--fail-fast would stop at a known failure. Omit it with --baseline.")
    if arguments.shard:
        raise CommandError("a shard is never as good as a baseline. Give that to `merge` instead.")
    baseline.require_apart(arguments.baseline, arguments.out)
    folders = {suite: _folder(arguments.baseline, suite, suites) for suite in suites}
    if len(suites) > 1 and not (folders["compiled"] / run_folder.RUN).exists():
        del folders["compiled"]  # it is then judged by its verdict
    found = {suite: baseline.read(folder) for suite, folder in folders.items()}
    for suite, each in found.items():
        each.require_settings(replace(settings, suite=suite))
    return found


@contextmanager
def _without_stale_runs(folders: dict[str, Path], done: Collection[str]) -> Iterator[None]:
    """An earlier run must not stand in for that of a suite which this command did not reach."""
    code: int = 0
    try:
        yield
    except (CommandError, OSError) as error:
        code = getattr(error, "code", Exit.USAGE)
        raise
    except BaseException:  # such as a signal between two suites
        code = Exit.INCOMPLETE
        raise
    finally:
        unreached = [folder for suite, folder in folders.items() if suite not in done]
        if code and done and unreached:  # or the suites before would pass for all that was asked
            with suppress(OSError):
                attempts.new(unreached[0])
        if done or code in (0, Exit.INCOMPLETE):  # a mere refusal changes nothing
            for folder in unreached:
                run_folder.set_aside(folder, run_folder.RUN)


def _names_no_compiler(run: runs.Run) -> bool:
    return any(each.name == "compiler-backend" and each.is_lacking for each in run.capabilities)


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
        jobs=arguments.jobs,
        shard=arguments.shard,
        resume=arguments.resume,
        keep_calls=arguments.keep_calls,
    )
    if arguments.waivers and not options.waivers:
        note(f"Note: {arguments.waivers} holds no waiver.")
    baselines = _baselines(arguments, settings, suites)
    done: dict[str, runs.Run] = {}
    asked: list[tuple[Settings, runner.Options]] = []
    codes = dict.fromkeys(suites, Exit.INCOMPLETE)
    folders = {suite: _folder(options.out, suite, suites) for suite in suites}
    with _without_stale_runs(folders, done):
        for suite in suites:
            if suite == "compiled" and any(map(_names_no_compiler, done.values())):
                ending = ", which the baseline has" * (suite in baselines)
                note(f"Note: with no backend for torch.compile, that suite is left out{ending}.")
                codes[suite] = Exit.INCOMPLETE if ending else Exit.CONFORMANT
                break
            own = replace(options, out=folders[suite], baseline=baselines.get(suite))
            asked.append((replace(settings, suite=suite), own))
            done[suite] = runner.run(*asked[-1])
            codes[suite] = showing.exit_code(done[suite], own.baseline)
            found = done[suite].device
            settings = replace(settings, device=pinned(settings.device, found.target, found.type))
            if done[suite].stopped:
                break
    if not any(map(runner.can_go_on, done.values())):
        for each, ended in zip(asked, done.values(), strict=False):
            runner.discard_journal(*each, ended)
    if len(suites) > 1:
        say("\n" + "; ".join(f"{s}: {done[s].verdict if s in done else 'not run'}" for s in suites))
    return worst_of(codes.values())


def _digests(arguments: Arguments) -> int:
    if arguments.record is not None:
        say(digests.record(arguments.record, arguments.digests, arguments.timeout))
        return 0
    message, code = digests.verify(arguments.launcher, arguments.digests, arguments.timeout)
    say(message)
    return code


def _selftest(arguments: Arguments) -> int:
    require_torch_and_pytest()
    from greenproof.selftest import trial

    run_folder.require_writable(arguments.out)
    outcome = trial.run(arguments.only, arguments.jobs)
    say(outcome.summary())
    run_folder.store(outcome, arguments.out, selftests.FILE)
    return 0 if outcome.has_passed else 1


def _jobs(text: str) -> int:
    if (jobs := whole_number(text)) > _JOBS_LIMIT:
        raise argparse.ArgumentTypeError(f"the limit is {_JOBS_LIMIT}, as each worker loads torch")
    return jobs


def _add_run(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    add = parser.add_argument
    add("--vendor", metavar="NAME", type=word, help="exit 3 if the device is another vendor's")
    purpose = "judge igl, or module:attribute"
    add("--subject", metavar="NAME", type=word, default="greenfit", help=purpose)
    one_suite = once("Pass --suite all, or run each suite with an --out of its own")
    add("--suite", choices=[*SUITES, "all"], action=one_suite, default="core", help="default: core")
    add("--profile", choices=PROFILES, default="quick", help="default: quick")
    add("--seed", metavar="N", type=whole_number, default=0, help="default: 0")
    timeout = runner.Options.timeout
    purpose = f"per check; default: {timeout}"
    add("--timeout", metavar="SECONDS", type=seconds, default=timeout, help=purpose)
    purpose = "worker processes; default: one per core, up to 8, as memory allows"
    add("--jobs", metavar="N", type=_jobs, default=0, help=purpose)
    purpose = "then rerun what passed, on new seeds"
    add("--soak", metavar="SECONDS", type=seconds, default=0, help=purpose)
    add("--fail-fast", action="store_true", help="stop at the first faulty op or requirement")
    add("--require-digests", action="store_true", help="exit 4 if this torch has no digests")
    add_digests(parser)
    add("--waivers", metavar="FILE", type=path, help="known failures, in TOML; they still run")
    add_baseline(parser)
    add("--resume", action="store_true", help="go on from the finished checks in --out")
    add("--shard", metavar="K/N", type=shard, help="run the Kth of N parts, for `merge`")
    add_keep_calls(parser, "store recordings for `rejudge`")
    add_out(parser)
    add("-k", metavar="EXPR", type=word, help="run only the checks whose ids match, as in pytest")


def _add_selftest(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    purpose = "these faults or healthy variants"
    add("--only", metavar="NAME", nargs="+", action="extend", default=[], help=purpose)
    add("--jobs", metavar="N", type=_jobs, default=0, help="default: one per core, up to 8")
    add_out(parser)


def _add_digests(parser: argparse.ArgumentParser) -> None:
    add, timeout = parser.add_argument, digests.TIMEOUT
    add_digests(parser)
    add("--timeout", metavar="SECONDS", type=seconds, default=timeout, help=f"default: {timeout}")
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--record", metavar="REASON", help="store this torch build's digests")
    group.add_argument(
        "--launcher",
        metavar="COMMAND",
        type=lambda text: shlex.split(word(text)),
        default=[],
        help="such as an emulator",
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
            "--device vulkan --baseline last-night",
            "--device cuda --suite ops --shard 2/4 --resume --out shard-2",
            "--device sim-mps -k 'solvers and hybrid'",
        )
    )
    purpose = "check that planted faults are caught"
    _add_selftest(command("selftest", _selftest, purpose, "--only always-tf32"))
    purpose = "check that the CPU code path gives its recorded bits"
    examples = "--launcher 'qemu-x86_64 -cpu Haswell'", "--record 'first run on this torch build'"
    _add_digests(command("digests", _digests, purpose, *examples))
