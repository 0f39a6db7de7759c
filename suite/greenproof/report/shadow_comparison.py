"""What changed between two results of the shadow."""

import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from greenproof import submission
from greenproof.records import shadow_results, shadows
from greenproof.records.changes import GROWTH
from greenproof.records.shadows import OpResult, Shadowed
from greenproof.support import files, kinds
from greenproof.support.errors import CommandError
from greenproof.support.statuses import SEVERITY
from greenproof.support.text import flattened, shortened

_MOVED_MARGIN = 0.05  # of a limit


def _read(path: Path) -> Shadowed | None:
    """A folder that also holds a run or timings is compared by those."""
    if path.is_dir():
        has_others = any((path / name).exists() for name in ("run.json", "timings.json"))
        return None if has_others else shadow_results.whole(path)
    if not zipfile.is_zipfile(path):
        return shadows.read(path) if kinds.of(files.read_bytes(path)) == kinds.SHADOW else None
    found = submission.verify(path, rejudge=False)
    if found.objections:
        raise CommandError(f"{path} is damaged, or was edited. `greenproof verify` says how.")
    return found.result if isinstance(found.result, Shadowed) else None


def _setting(record: Shadowed) -> dict[str, object]:
    names = "device", "suite", "torch", "program", "processes", "every_call", "allow_unjudged"
    return flattened({k: v for k, v in files.plain(record).items() if k in names})


def _state(op: OpResult | None) -> str:
    if not (op and op.worst):
        return "not judged" if op else "not called"
    return f"{op.status} ({op.worst.share:.3g} of its limit)"


def _kind(old: OpResult | None, new: OpResult | None) -> str | None:
    was, now = (SEVERITY.index(op.status) if op else 0 for op in (old, new))
    if not (new and new.worst):
        return "no longer judged" if was else None
    if now > max(was, SEVERITY.index("right")):
        return "worse"
    if not (old and old.worst):
        return "newly judged"
    if now < was:
        return "better"
    if new.status != "right":
        return "worse" if new.worst.share / GROWTH > old.worst.share else None
    return "margin moved" if abs(new.worst.share - old.worst.share) >= _MOVED_MARGIN else None


@dataclass
class ShadowComparison:
    before: Shadowed
    after: Shadowed

    def _environment(self) -> dict[str, list[object]]:
        old, new = _setting(self.before), _setting(self.after)
        return {k: [old.get(k), new.get(k)] for k in sorted(old | new) if old.get(k) != new.get(k)}

    def _changes(self) -> Iterator[dict[str, str]]:
        old, new = ({op.name: op for op in each.ops} for each in (self.before, self.after))
        for name in old | new:
            if kind := _kind(*(pair := (old.get(name), new.get(name)))):
                yield {
                    "id": name,
                    "kind": kind,
                    "before": _state(pair[0]),
                    "after": _state(pair[1]),
                }

    def _gaps(self) -> list[list[str]]:
        return [sorted({gap.name for gap in shadows.gaps(r)}) for r in (self.before, self.after)]

    def as_json(self) -> dict[str, Any]:
        return {
            "schema": 1,
            "environment": self._environment(),
            "verdicts": [*map(shadows.verdict, (self.before, self.after))],
            "regressions": sum(change["kind"] == "worse" for change in self._changes()),
            "changes": [*self._changes()],
            "gaps": self._gaps(),
        }

    def describe(self, *, whole: bool) -> Iterator[str]:
        sections = {
            "Environment": [f"{k}: {a} -> {b}" for k, (a, b) in self._environment().items()]
        }
        for kind in "worse", "no longer judged", "better", "newly judged", "margin moved":
            some = (change for change in self._changes() if change["kind"] == kind)
            sections[kind.capitalize()] = ["{id}: {before} -> {after}".format(**c) for c in some]
        old, new = self._gaps()
        sections["New gaps"] = [name for name in new if name not in old]
        yield f"Verdict: {shadows.verdict(self.before)} -> {shadows.verdict(self.after)}"
        for heading, lines in sections.items():
            yield from [heading, *shortened(lines, "--all", whole=whole)] if lines else ()


def of(before: Path, after: Path) -> ShadowComparison | None:
    """None if neither is a shadow's."""
    old, new = _read(before), _read(after)
    if bool(old) != bool(new):
        raise CommandError(
            f"{before if old else after} is the result of a shadow, and the other is not. Name "
            "two of one kind; a folder's shadow.json can be named alone."
        )
    return ShadowComparison(old, new) if old and new else None
