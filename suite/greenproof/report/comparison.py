"""`greenproof compare`: what changed between two results, such as across a driver's upgrade."""

import statistics
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from greenproof import submission
from greenproof.records.audit import read_run
from greenproof.records.runs import Run
from greenproof.records.timings import (
    TimedCase,
    Timings,
    milliseconds,
    read_timings,
)
from greenproof.support import files
from greenproof.support.errors import CommandError
from greenproof.support.text import counted, flattened

_SHOWN = 10
_FAILURES = ("fail", "error", "missing")
_MOVED_MARGIN = 0.05  # of a limit
_MOVED_FIGURE = 0.05


def _read(path: Path) -> tuple[Run | None, Timings | None]:
    if zipfile.is_zipfile(path):
        found = submission.verify(path)
        if found.objections:
            raise CommandError(f"{path} is damaged, or was edited. `greenproof verify` says how.")
        return found.run, found.timings
    if not path.is_dir():
        holds_timings = b'"cases"' in files.read_bytes(path).replace(b"\0", b"")
        return (None, read_timings(path)) if holds_timings else (read_run(path), None)
    run, timings = path / "run.json", path / "timings.json"
    return (
        read_run(run) if run.exists() else None,
        read_timings(timings) if timings.exists() else None,
    )


def _setting(result: Run | Timings) -> dict[str, object]:
    about = {"device": files.plain(result.device), "suite": files.plain(result.suite)}
    if isinstance(result, Run):
        about["run"] = {
            n: getattr(result, n) for n in ("specification", "subject", "profile", "seed")
        }
    return flattened(result.environment | about)


def _environment(before: Run | Timings, after: Run | Timings) -> list[str]:
    old, new = _setting(before), _setting(after)
    changed = [key for key in sorted(old | new) if old.get(key) != new.get(key)]
    return [f"{key}: {old.get(key, 'absent')} -> {new.get(key, 'absent')}" for key in changed]


def _first(lines: list[str]) -> list[str]:
    return lines if len(lines) <= _SHOWN else [*lines[:_SHOWN], f"  and {len(lines) - _SHOWN} more"]


def _statuses(before: Run, after: Run) -> Iterator[str]:
    old, new = ({check.id: check.status for check in run.checks} for run in (before, after))
    changes = defaultdict(list)
    for name in old | new:
        if old.get(name) != new.get(name):
            changes[old.get(name, "not run"), new.get(name, "not run")].append(f"  {name}")
    failures_first = sorted(changes, key=lambda change: change[1] not in _FAILURES)
    for was, now in failures_first:
        names = changes[was, now]
        yield f"{was} -> {now}: {counted(len(names), 'check')}"
        yield from _first(names)


def _margins(before: Run, after: Run) -> list[str]:
    old, new = (
        {c.id: c.share for c in run.checks if c.status == "pass" and c.share is not None}
        for run in (before, after)
    )
    moved = {n: abs(new[n] - old[n]) for n in old if n in new}
    ranked = sorted((n for n in moved if moved[n] >= _MOVED_MARGIN), key=lambda n: -moved[n])
    return _first([f"{old[name]:.0%} -> {new[name]:.0%}: {name}" for name in ranked])


def _time(old: TimedCase | None, new: TimedCase | None, variant: str) -> str | None:
    def state(case: TimedCase | None) -> str:
        if case and (seconds := case.median(variant)):
            return f"{milliseconds(seconds)} ms"
        return "wrong" if case and variant in [*case.wrong, *case.failed] else "not timed"

    if not (old and new and old.median(variant) and new.median(variant)):
        return None if state(old) == state(new) else f"{state(old)} -> {state(new)}"
    was, now = (case.independent(case.seconds[variant]) for case in (old, new))
    ratio = statistics.median(now) / statistics.median(was)
    if (min(now) <= max(was) and min(was) <= max(now)) or abs(ratio - 1) <= _MOVED_FIGURE:
        return None
    return f"{state(old)} -> {state(new)} ({ratio:.2f} times)"


def _timings(before: Timings, after: Timings) -> Iterator[str]:
    for which, timings in (("A", before), ("B", after)):
        if noise := timings.noise():
            yield f"{which} is noisy: {noise}"
    variants = dict.fromkeys(
        (case.benchmark, case.size, variant)
        for case in before.cases + after.cases
        for variant in [*case.seconds, *case.wrong, *case.failed]
    )
    for name, size, variant in variants:
        if change := _time(before.case(name, size), after.case(name, size), variant):
            yield f"{name} {size} {variant}: {change}"
    for new in after.tracked:
        old = before.value(new.name, new.size, new.variant)
        if old is not None and abs(new.value - old) > _MOVED_FIGURE * old:
            yield f"{new.name} {new.size} {new.variant}: {old:.3g} -> {new.value:.3g}"


def describe(before: Path, after: Path) -> Iterator[str]:
    (old_run, old_timings), (new_run, new_timings) = _read(before), _read(after)
    sections: dict[str, list[str]] = {}
    if old_run and new_run and old_run.covers != new_run.covers:
        raise CommandError(
            f"{before} is a run of the {old_run.covers} suite, and {after} of the "
            f"{new_run.covers} suite. Name two runs of one suite."
        )
    if old_run and new_run:
        sections["Environment"] = _environment(old_run, new_run)
        sections[f"Statuses ({old_run.verdict} -> {new_run.verdict})"] = [
            *_statuses(old_run, new_run)
        ]
        sections["Margins that moved by 5% of a limit"] = _margins(old_run, new_run)
    if old_timings and new_timings:
        sections.setdefault("Environment", _environment(old_timings, new_timings))
        heading = "Timings whose ranges lie apart, and figures that moved by 5%"
        sections[heading] = [*_timings(old_timings, new_timings)]
    if not sections:
        raise CommandError(
            f"{before} and {after} have nothing to compare. Name two runs or two timings: the "
            "--out folders of `greenproof run` or `greenproof bench`."
        )
    for heading, lines in sections.items():
        yield heading
        yield from (f"  {line}" for line in lines or ["no change"])
    if bool(old_run) != bool(new_run) or bool(old_timings) != bool(new_timings):
        yield "Only one of the two has " + ("timings." if old_run and new_run else "a run.")
