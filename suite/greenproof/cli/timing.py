"""`bench`, `compare` and `report`."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from greenproof import report
from greenproof.benchmarks import commits, gate, harness, history, plan
from greenproof.records import provenance, receipt, run_folder, strays, unreached
from greenproof.report import comparison, shadow_comparison, store
from greenproof.submission import hardware
from greenproof.support.commands import (
    ONE_FOLDER,
    AddCommand,
    Arguments,
    add_device,
    add_out,
    path,
    seconds,
    word,
)
from greenproof.support.errors import CommandError, Exit
from greenproof.support.settings import Settings
from greenproof.support.text import as_lines, counted, note, printable, say


def _gate(settings: Settings, against: str) -> int:
    commits.require_checkout("--against")
    commit = commits.resolve(against)
    say(f"Time of this checkout over that of {commit[:8]}:")
    with commits.unpacked(commit) as old:
        cases = gate.compare(settings, old, provenance.CHECKOUT / "reference")
    say(as_lines(f"  {case}" for case in cases))
    objections = sum(case.is_slower or case.wrong for case in cases)
    say(f"{counted(objections, 'case')} slower by more than {gate.SLOWDOWN - 1:.0%}, or wrong.")
    return Exit.NOT_CONFORMANT if objections else 0


def _plan(arguments: Arguments) -> plan.Plan:
    plans = {"peer": plan.PEER, "quick": plan.QUICK, "full": plan.FULL}
    chosen = next((each for name, each in plans.items() if getattr(arguments, name)), plan.DEFAULT)
    if arguments.compile and not arguments.peer:  # which has compiled cases of its own
        chosen = plan.with_compiled(chosen)
    return chosen._replace(budget=arguments.budget or chosen.budget)


def _bench(arguments: Arguments) -> int:
    settings = Settings(device=arguments.device, imports=tuple(arguments.imports))
    if arguments.commits and not arguments.asv:
        raise CommandError("--commits fills the asv history. Add --asv.")
    if (arguments.budget or arguments.compile) and (arguments.asv or arguments.against):
        raise CommandError(
            "--asv and --against always time the same cases. Omit --budget and --compile."
        )
    if arguments.asv:
        history.extend(settings, arguments.out, arguments.commits)
        return 0
    if arguments.against:
        return _gate(settings, arguments.against)
    stored = arguments.out / ("peer.json" if arguments.peer else "timings.json")
    run_folder.require_writable(arguments.out)
    if arguments.peer:
        timings = harness.run(replace(settings, subject=arguments.peer), _plan(arguments), 1)
    else:
        timings = harness.run(settings, _plan(arguments))
    try:
        run_folder.store(timings, arguments.out, stored.name)
        say(printable(f"Timings are in {stored}."))
    finally:  # a full disk must not cost the figures
        say(harness.summary(timings))
    if timings.faults:
        return Exit.NOT_CONFORMANT
    if arguments.compile and not any(case.median(plan.COMPILED) for case in timings.cases):
        raise CommandError(
            "no compiled case was timed. If --budget was not too short, `greenproof run --profile "
            "full -k compiled` says why torch.compile does not work here.",
            Exit.INCOMPLETE,
        )
    return Exit.INCOMPLETE if timings.partial else 0


def _compare(arguments: Arguments) -> int:
    pair = arguments.before, arguments.after
    for folder in run_folder.further_suites(arguments.after).values():
        note(f"Note: {folder} is not compared. Name it to compare that suite.")
    shadowed = shadow_comparison.of(*pair)
    if arguments.json:
        say(json.dumps((shadowed or comparison.of(*pair)).as_json(), indent=1))
    elif shadowed:
        say(as_lines(shadowed.describe(whole=arguments.all)))
    else:
        say(as_lines(comparison.describe(*pair, whole=arguments.all)))
    return 0


def _lacks_a_result(source: Path) -> bool:
    """One that its command was asked for. A note has named it."""
    return hardware.is_unfinished(source) if source.is_file() else bool(unreached.note(source))


def _folders_of(targets: list[str], results: Path, entries: list[store.ResultFolder]) -> list[Path]:
    """In which a command has run on them, or has begun to."""
    found = [results / e.folder for e in entries if e.run and e.run.device.target in targets]
    found += [receipt.top_of(each, results) for each in found]
    found += [f for f in unreached.folders(results) if unreached.target(f) in (None, *targets)]
    return [*dict.fromkeys(found)]


def _report(arguments: Arguments) -> int:
    added = []
    if not arguments.check:
        added = report.write(arguments.results, arguments.out, arguments.add)
        say(printable(f"Wrote {arguments.out}."))
    elif not report.is_current(arguments.results, arguments.out):
        raise CommandError(f"{arguments.out} is out of date. Run `greenproof report`.", 1)
    has_strays = any([*map(strays.note, arguments.add)])
    if arguments.require:
        entries = [] if arguments.add else store.load(arguments.results).entries
        stored = [
            each for entry in entries for each in (entry.run, entry.timings, entry.peer) if each
        ]
        report.require(arguments.require, added if arguments.add else stored)
        sources = arguments.add or _folders_of(arguments.require, arguments.results, entries)
        return Exit.INCOMPLETE if any([*map(_lacks_a_result, sources), has_strays]) else 0
    return 0


def _add_bench(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--quick", action="store_true", help="fewer sizes, and no further samples")
    add("--full", action="store_true", help="also the kernel, TF32, memory, ops and margins")
    add("--asv", action="store_true", help="run through asv, and extend the checkout's history")
    add("--against", metavar="REF", type=word, help="exit 1 if slower than this commit")
    add("--peer", choices=["igl"], help="time greenfit beside this package, with one host thread")
    add = parser.add_argument
    add("--commits", metavar="A..B", type=word, help="with --asv: time these commits")
    add("--compile", action="store_true", help="also time the compiled branch")
    purpose = f"end by then; default: {plan.DEFAULT.budget}, or {plan.FULL.budget} with --full"
    add("--budget", metavar="SECONDS", type=seconds, help=purpose)
    add_out(parser)


def _add_compare(parser: argparse.ArgumentParser) -> None:
    kinds = "an --out folder, a submission, run.json, timings.json or shadow.json"
    parser.add_argument("before", metavar="A", type=path, help=f"the earlier result: {kinds}")
    parser.add_argument("after", metavar="B", type=path, help="the later one")
    parser.add_argument("--all", action="store_true", help="list every check that changed")
    parser.add_argument("--json", action="store_true", help="print every change as JSON")


def _add_report(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    results = Path("results")
    add(
        "--results",
        metavar="DIR",
        type=path,
        action=ONE_FOLDER,
        default=results,
        help="default: results",
    )
    add("--out", metavar="FILE", type=path, default=Path("REPORT.md"), help="default: REPORT.md")
    add(
        "--require",
        metavar="TARGET",
        type=lambda text: word(text).lower(),
        nargs="+",
        action="extend",
        default=[],
        help="exit 4 if one has no verdict, 1 if it is not conformant; with --add, among those",
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--add",
        metavar="PATH",
        type=path,
        nargs="+",
        action="extend",
        default=[],
        help="first file these --out folders, submissions or archives of tools/hardware.py",
    )
    add("--check", action="store_true", help="write nothing; exit 1 if the report is out of date")


def register(command: AddCommand) -> None:
    examples = "--device cuda", "--against origin/main"
    _add_bench(
        command("bench", _bench, "time the solvers, or compare two commits' speed", *examples)
    )
    _add_compare(command("compare", _compare, "show what changed between two results", "old new"))
    examples = "--add greenproof-run", "--add submission.zip"
    _add_report(command("report", _report, "write REPORT.md from results/", *examples))
