"""`greenproof compare`: what changed between two results, such as across a driver's upgrade."""

import statistics
import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from greenproof import submission
from greenproof.records import changes, view
from greenproof.records.audit import read_run
from greenproof.records.runs import Run
from greenproof.records.timings import TimedCase, Timings, milliseconds, read_timings
from greenproof.support import files, kinds
from greenproof.support.errors import CommandError
from greenproof.support.text import aligned, counted, flattened, printable, shortened

_MOVED_MARGIN = 0.05  # of a limit
_MOVED_FIGURE = 0.05


def _read(path: Path) -> tuple[Run | None, Timings | None]:
    if zipfile.is_zipfile(path):
        found = submission.verify(path, rejudge=False)
        if found.objections:
            raise CommandError(f"{path} is damaged, or was edited. `greenproof verify` says how.")
        return found.run, found.timings
    if not path.is_dir():
        kind = kinds.of(content := files.read_bytes(path))
        if kind and kind not in (kinds.RUN, kinds.TIMINGS):
            raise kinds.refusal(path, kind, "a run or timings, which are what can be compared")
        holds_timings = kind != kinds.RUN and b'"cases"' in content.replace(b"\0", b"")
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


def _environment(before: Run | Timings, after: Run | Timings) -> dict[str, list[object]]:
    old, new = _setting(before), _setting(after)
    changed = (key for key in sorted(old | new) if old.get(key) != new.get(key))
    return {key: [old.get(key), new.get(key)] for key in changed}


def _margins(before: Run, after: Run) -> dict[str, list[float]]:
    old, new = (
        {c.id: c.share for c in run.checks if c.status == "pass" and c.share is not None}
        for run in (before, after)
    )
    moved = {n: abs(new[n] - old[n]) for n in old if n in new}
    ranked = sorted((n for n in moved if moved[n] >= _MOVED_MARGIN), key=lambda n: -moved[n])
    return {name: [old[name], new[name]] for name in ranked}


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


@dataclass
class Comparison:
    """Each pair holds A's value and B's. What one of the two lacks is None."""

    environment: dict[str, list[object]]
    runs: tuple[Run, Run] | None
    timings: list[str] | None
    note: str | None

    def as_json(self) -> dict[str, Any]:
        found = {"schema": 1, "environment": self.environment, "timings": self.timings}
        if not self.runs:
            return found
        changed = changes.between(*self.runs)
        return found | {
            "verdicts": [run.verdict for run in self.runs],
            "regressions": sum(change.kind in changes.REGRESSIONS for change in changed),
            "changes": list(map(files.plain, changed)),
            "margins": _margins(*self.runs),
        }


def of(before: Path, after: Path) -> Comparison:
    (old_run, old_timings), (new_run, new_timings) = _read(before), _read(after)
    runs = (old_run, new_run) if old_run and new_run else None
    timings = (old_timings, new_timings) if old_timings and new_timings else None
    if not (pair := runs or timings):
        raise CommandError(
            f"{before} and {after} have nothing to compare. Name two runs or two timings: the "
            "--out folders of `greenproof run` or `greenproof bench`."
        )
    if runs and runs[0].covers != runs[1].covers:
        raise CommandError(
            f"{before} is a run of the {runs[0].covers} suite, and {after} of the "
            f"{runs[1].covers} suite. Name two runs of one suite."
        )
    note = None
    if bool(old_run) != bool(new_run) or bool(old_timings) != bool(new_timings):
        note = "Only one of the two has " + ("timings." if runs else "a run.")
    return Comparison(_environment(*pair), runs, timings and list(_timings(*timings)), note)


def _side_by_side(*runs: Run) -> list[str]:
    counts = [Counter(check.status for check in run.checks) for run in runs]
    rows = [
        ["", "A", "B"],
        ["device", *(printable(view.describe_device(run.device)) for run in runs)],
        ["verdict", *(run.verdict for run in runs)],
        *([status, *(str(each[status]) for each in counts)] for status in counts[0] | counts[1]),
        ["missing ops", *(str(len(run.missing_ops)) for run in runs)],
    ]
    return aligned(rows)


def _statuses(before: Run, after: Run, whole: bool) -> Iterator[str]:
    groups: dict[tuple[str, ...], list[list[str]]] = {}
    for change in changes.between(before, after):
        pair = change.before, change.after
        key = change.kind, *(check.status if check else "not run" for check in pair)
        groups.setdefault(key, []).append([change.id, *map(view.state, pair)])
    for (kind, was, now), rows in groups.items():
        yield f"{was} -> {now}: {counted(len(rows), 'check')}"
        heading, *lines = aligned([[kind, "A", "B"], *rows])
        yield f"  {heading}"
        yield from shortened(lines, "--all", whole=whole)


def describe(before: Path, after: Path, *, whole: bool = False) -> Iterator[str]:
    found = of(before, after)
    sections = {
        "Environment": [
            f"{key}: " + " -> ".join("absent" if each is None else str(each) for each in pair)
            for key, pair in found.environment.items()
        ]
    }
    if runs := found.runs:
        sections = {"Side by side": _side_by_side(*runs)} | sections
        sections[f"Statuses ({runs[0].verdict} -> {runs[1].verdict})"] = [*_statuses(*runs, whole)]
        moved = [f"{a:.0%} -> {b:.0%}: {name}" for name, (a, b) in _margins(*runs).items()]
        moved = [line.strip() for line in shortened(moved, "--all", whole=whole)]
        sections["Margins that moved by 5% of a limit"] = moved
    if found.timings is not None:
        sections["Timings whose ranges lie apart, and figures that moved by 5%"] = found.timings
    for heading, lines in sections.items():
        yield heading
        yield from (f"  {line}" for line in lines or ["no change"])
    yield from filter(None, [found.note])
