"""`bench`, `compare` and `report`."""

import argparse
from pathlib import Path

from greenproof import files, output, report
from greenproof.benchmarks import history
from greenproof.commands.options import AddCommand, Arguments, add_device, add_out
from greenproof.errors import CommandError, require_torch
from greenproof.settings import Settings


def _bench(arguments: Arguments) -> int:
    if arguments.asv:
        history.extend(arguments.device, arguments.imports, arguments.out)
        return 0
    require_torch()
    from greenproof.benchmarks import harness

    settings = Settings(device=arguments.device, imports=tuple(arguments.imports))
    with output.staging_area(arguments.out):
        timings = harness.run(settings, quick=arguments.quick)
        files.write_atomically(arguments.out / "timings.json", files.to_json(timings))
    print(f"Timings are in {arguments.out / 'timings.json'}.")
    return 1 if any(case.wrong for case in timings.cases) else 0


def _report(arguments: Arguments) -> int:
    if arguments.check:
        if report.is_current(arguments.results, arguments.out):
            return 0
        raise CommandError(f"{arguments.out} is out of date. Run `greenproof report`.", 1)
    report.write(arguments.results, arguments.out, arguments.add)
    print(f"Wrote {arguments.out}.")
    return 0


def _add_bench(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--quick", action="store_true", help="fewer sizes and rounds")
    add("--asv", action="store_true", help="run through asv, and extend the checkout's history")
    add_out(parser)


def _add_report(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--results", metavar="DIR", type=Path, default=Path("results"), help="default: results")
    add("--out", metavar="FILE", type=Path, default=Path("REPORT.md"), help="default: REPORT.md")
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--add",
        metavar="DIR",
        type=Path,
        nargs="+",
        default=[],
        help="file these --out folders first",
    )
    add("--check", action="store_true", help="write nothing; exit 1 if the report is out of date")


def register(command: AddCommand) -> None:
    _add_bench(command("bench", _bench, "time the device and hybrid solvers", "--device cuda"))
    _add_report(command("report", _report, "write REPORT.md from results/", "--add greenproof-run"))
