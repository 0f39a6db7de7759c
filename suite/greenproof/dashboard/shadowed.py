"""The shadow's results in a folder, as points."""

from collections.abc import Iterator
from pathlib import Path

from greenproof.records import (
    margins,
    provenance,
    shadow_results,
    shadow_summary,
    shadows,
    tree,
)
from greenproof.records.history import (
    MOST_MISSES,
    FindingSummary,
    Point,
    PoolOutcome,
    SuiteResult,
)
from greenproof.records.margins import Standing
from greenproof.records.shadows import Shadowed
from greenproof.support.statuses import CallStatus

SHADOW = "shadow"  # in place of a suite's name, and of a requirement's number
_KINDS: dict[CallStatus, str] = {"wrong": "Failures", "imprecise": "Imprecise results"}
_STANDINGS: dict[str, Standing] = {"not-conformant": "fail", "incomplete": "incomplete"}
_OUTCOMES: dict[str, PoolOutcome] = {"not-conformant": "failed", "incomplete": "incomplete"}


def _point(name: str, record: Shadowed) -> Point:
    """Its ops stand where a run's checks would."""
    faulty = [(op, op.worst) for s in _KINDS for op in record.having(s) if op.worst]
    misses = [
        FindingSummary(
            _KINDS[op.status],
            f"{op.name} ({', '.join(op.wrong_in[:8])})" if op.wrong_in else op.name,
            op.wrong or op.imprecise,
            worst.overload if not worst.is_collective else op.name,
            f"{worst.detail}; {shadow_summary.place(worst.origin)}",
            reproducer=Path(op.reproducer.script).name if op.reproducer else None,
            requirements=[SHADOW],
        )
        for op, worst in faulty[:MOST_MISSES]
    ]
    shares = {op.name: min(op.worst.share, margins.OFF_THE_SCALE) for op in record.ops if op.worst}
    verdict = shadows.verdict(record)
    standing = _STANDINGS.get(verdict, "warn" if faulty else "pass")
    suite = SuiteResult(
        verdict=verdict,
        specification="",
        profile="every call" if record.every_call else "sampled calls",
        tally=f"{record.program or 'A block of code'}: {shadow_summary.tally(record)}",
        caveats=[*shadow_summary.caveats(record)],
        misses=misses,
        further_misses=len(faulty) - len(misses),
        missing_ops=[],
        requirements={SHADOW: standing},
        margins={SHADOW: {op: float(f"{share:.3g}") for op, share in shares.items()}},
    )
    device = record.device
    return Point(
        pool=name,
        date=record.date,
        outcome=_OUTCOMES.get(verdict, "passed"),
        target=device.target,
        device=device.name,
        evidence=device.evidence,
        torch=record.torch,
        driver=str(driver) if (driver := device.facts.get("driver")) else None,
        greenproof=record.suite.version,
        suites={SHADOW: suite},
    )


def points(top: Path) -> Iterator[tuple[Point, Path]]:
    """A rank's or a process's result counts with those of its job."""
    for folder in sorted(each for each, _ in tree.walk(top)):
        if folder != top and shadow_results.is_a_part(folder):
            continue
        place = folder.relative_to(top).as_posix() if folder != top else None
        if record := shadow_results.whole(folder):
            program = record.program or "a block of code"
            yield _point(f"{place or record.device.target}, shadow of {program}", record), folder
        elif shadow_results.unstarted(folder):
            name = f"{place or top.resolve().name}, shadow"
            yield Point(pool=name, date=provenance.now(), outcome="no result"), folder
