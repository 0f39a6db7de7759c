"""`show` and `merge`, which give the verdict of stored results."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from greenproof.benchmarks import harness
from greenproof.cli.options import add_baseline
from greenproof.records import (
    audit,
    baseline,
    merging,
    receipt,
    run_folder,
    runs,
    selftests,
    shadow_results,
    shadow_summary,
    shadows,
    strays,
    terminal,
    unreached,
)
from greenproof.records.timings import Timings, read_timings, timings_in
from greenproof.support import files, kinds
from greenproof.support.commands import AddCommand, Arguments, add_out, path
from greenproof.support.errors import CommandError, Exit, worst_of
from greenproof.support.settings import SUITES
from greenproof.support.text import listed, note, printable, say


def exit_code(run: runs.Run, against: baseline.Baseline | None, *, whole: bool = False) -> Exit:
    if not against:
        return runs.EXIT_CODES[run.verdict]
    gate = baseline.Gate(against, run)
    say(gate.render(whole=whole))
    return gate.code


def _show_shadows(folder: Path) -> list[int]:
    """The folder's own, and those of a job's ranks."""
    records = shadow_results.results(folder)
    for each, record in records.items():
        say(shadow_summary.render(record, each))
    return [*map(shadows.exit_code, records.values()), *shadow_results.note_missing_ranks(folder)]


def _known(against: Path | None, folder: Path) -> baseline.Baseline | None:
    if not against:
        return None
    baseline.require_apart(against, folder)
    return baseline.read(against)


def _show_run(folder: Path, known: baseline.Baseline | None, *, whole: bool = False) -> int:
    run = audit.read_run(folder / "run.json")
    say(terminal.render(run, folder, whole=whole))
    return exit_code(run, known, whole=whole)


def _suites_in(folder: Path) -> set[str]:
    """A folder with none counts as the core's, whose reader then says what is wrong."""
    further = {*run_folder.further_suites(folder)}
    return further | {"core"} if (folder / run_folder.RUN).exists() or not further else further


def _behind_the_baseline(suites: Iterable[str], against: Path | None) -> Iterator[Exit]:
    for suite in sorted(_suites_in(against).difference(suites)) if against else ():
        note(f"greenproof: the baseline has the {suite} suite, and this result does not. Run it.")
        yield Exit.INCOMPLETE


def _show_timings(folder: Path, against: Path | None) -> Exit:
    """Only what went wrong."""
    found = [*map(read_timings, timings_in(folder))]
    if faults := {fault for each in found for fault in baseline.new_faults(each, against)}:
        say(printable(f"{listed('Wrong or failed when timed', sorted(faults))}."))
        return Exit.NOT_CONFORMANT
    if is_partial := any(each.partial for each in found):
        note(f"greenproof: an interruption or an error cut the timings in {folder} short.")
    return Exit.INCOMPLETE if is_partial else Exit.CONFORMANT


def _show_selftest(folder: Path) -> Iterator[Exit]:
    """Only one that failed, since it says nothing of a device."""
    stored = folder / selftests.FILE
    if stored.exists() and not (selftest := selftests.read_selftest(stored)).has_passed:
        say(selftest.summary())
        yield Exit.NOT_CONFORMANT


def _show(arguments: Arguments) -> int:
    """Whatever the folder holds counts, so that no failure in it goes unmentioned."""
    folder, against = arguments.folder, arguments.baseline
    if folder.is_file():
        if found := kinds.of(files.read_bytes(folder)):
            raise kinds.refusal(folder, found, "a folder")
        raise CommandError(f"{folder} is a file. Name the --out folder of a run.")
    if against:
        strays.refuse(against)
    codes = [*_show_shadows(folder), *_show_selftest(folder)]
    further, timed = run_folder.further_suites(folder), timings_in(folder)
    needs_the_core = against and "core" in _suites_in(against)
    has_a_run = (folder / run_folder.RUN).exists()
    if has_a_run or needs_the_core or not (codes or further or timed):
        if not has_a_run:
            strays.refuse(folder)
        codes.append(_show_run(folder, _known(against, folder), whole=arguments.all))
    if code := max(unreached.note(folder), strays.note(folder)):
        codes.append(code)
    for suite, each in further.items():
        known = run_folder.further_suites(against).get(suite) if against else None
        codes.append(_show_run(each, _known(known, each), whole=arguments.all))
    codes += _behind_the_baseline(["core", *further], against)
    if not codes:
        say("\n".join(harness.summary(read_timings(path)) for path in timed))
        raise CommandError(
            f"{folder} holds timings and no run, so it has no verdict. `greenproof run` gives one."
        )
    code = worst_of([*codes, _show_timings(folder, against)])
    if code and 0 in codes:  # or the last verdict that was printed would seem the folder's
        note(f"greenproof: not everything in {folder} has passed.")
    return code


def _worst_timings(shards: list[Path], out: Path, against: Path | None) -> dict[str, Timings]:
    """By their file's name. Those in `out` count only if they are the latest."""

    def badness(timings: Timings) -> tuple[int, bool, int, str]:
        new = len(baseline.new_faults(timings, against))
        return new, bool(timings.partial), len(timings.faults), timings.date

    found = [(path, read_timings(path)) for shard in shards for path in timings_in(shard)]
    found = [(path, each) for path, each in found if receipt.counts(path, each)]
    if latest := max((each.date for _, each in found), default=None):
        found += [(p, own) for p in timings_in(out) if (own := read_timings(p)).date > latest]
    found.sort(key=lambda pair: badness(pair[1]))
    return {path.name: timings for path, timings in found}


def _no_timings(run: runs.Run) -> Timings:
    return Timings(
        device=run.device,
        suite=run.suite,
        date=run.end,
        environment=run.environment,
        factorisation="unknown",
        cases=[],
        omitted=["every time"],
    )


def _store(
    merged: dict[Path, tuple[runs.Run, list[Path]]], timings: dict[str, Timings], out: Path
) -> None:
    """What did not pass comes first, so that a merge which is cut short leaves no false pass."""
    for passes in False, True:
        for folder, (run, sources) in merged.items():
            if passes == (runs.EXIT_CODES[run.verdict] == Exit.CONFORMANT):
                run_folder.publish(run, sources, folder)
        for name, each in timings.items():
            if passes == (not (each.faults or each.partial)):
                run_folder.store(each, out, name)


def _merge(arguments: Arguments) -> int:
    """Every suite is merged before any is stored, so that a refusal changes nothing."""
    out, merged = arguments.out, dict[Path, tuple[runs.Run, list[Path]]]()
    places = [each.resolve() for each in arguments.folders]
    for given, place in zip(arguments.folders, places, strict=True):
        if not place.is_dir():
            raise CommandError(f"there is no folder {given}. Name the --out folder of each shard.")
        if place == out.resolve() or places.count(place) > 1:
            raise CommandError(f"{given} is named twice. Name each shard once, and a new --out.")
        strays.refuse(given)
    if len(ids := {receipt.read(receipt.top_of(each)).run_id for each in places} - {""}) > 1:
        raise CommandError(
            f"{listed('these shards are of different CI runs', sorted(ids))}. Repeat the one that "
            "is out of date."
        )
    for suite in SUITES:
        folders = [run_folder.folder_of(each, suite) for each in arguments.folders]
        shards = {f: merging.read_shard(f) for f in folders if (f / run_folder.RUN).exists()}
        if shards:
            merged[run_folder.folder_of(out, suite)] = merging.merged(shards), [*shards]
        elif any(suite in unreached.suites(each) for each in arguments.folders):
            raise CommandError(
                f"no shard has finished the {suite} suite. Repeat them with --resume.",
                Exit.INCOMPLETE,
            )
    if not merged:
        raise CommandError("these folders hold no run. Name the --out folder of each shard.")
    if against := arguments.baseline:
        strays.refuse(against)
        for shard in arguments.folders:
            baseline.require_apart(against, shard)
    known = {each: _known(against and against / each.relative_to(out), each) for each in merged}
    for folder, (run, _) in merged.items():
        if earlier := known[folder]:
            earlier.require_settings(run.settings)
            earlier.require_device(run.device)
    timings = _worst_timings(arguments.folders, out, against)
    if any(map(unreached.lacks_timings, arguments.folders)):
        found = timings.get("timings.json") or _no_timings(next(iter(merged.values()))[0])
        timings["timings.json"] = replace(found, partial=True)  # so that every reader misses them
    _store(merged, timings, out)
    codes = [_show_run(folder, known[folder]) for folder in merged]
    codes.append(_show_timings(out, against))
    suites = [suite for suite in SUITES if run_folder.folder_of(out, suite) in merged]
    return worst_of([*codes, *_behind_the_baseline(suites, against)])


def register(command: AddCommand) -> None:
    show = command("show", _show, "repeat a run's summary and exit code", "greenproof-run")
    show.add_argument("folder", metavar="DIR", type=path, help="the --out folder of a run")
    show.add_argument("--all", action="store_true", help="list every failed or advisory check")
    add_baseline(show)
    purpose = "make the shards of a run into its one result"
    merge = command("merge", _merge, purpose, "shard-1 shard-2 shard-3 --out greenproof-run")
    merge.add_argument("folders", metavar="DIR", type=path, nargs="+", help="each shard's --out")
    add_baseline(merge)
    add_out(merge)
