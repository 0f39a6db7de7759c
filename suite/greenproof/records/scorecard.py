"""The `ops` suite's checks, counted by family and number type."""

from collections import Counter, defaultdict

from greenproof.records.runs import Check, Run, manifest_of

_OUTCOMES = ("right", "imprecise", "wrong", "missing")
LEGEND = f"{'/'.join(_OUTCOMES)}; an error counts as wrong"
_TYPES = (
    "float32",
    "float16",
    "bfloat16",
    "float64",
    "float8",
    "complex64",
    "int64",
    "int32",
    "small-int",
    "bool",
    "mixed",
)


def _outcome(check: Check) -> str:
    """A waiver changes the verdict, and not the score."""
    if check.missing:
        return "missing"
    return {"pass": "right", "warn": "imprecise"}.get(check.status, "wrong")


def table(run: Run) -> list[list[str]]:
    """A heading, a row for each family and one for all; nothing for a run without such checks."""
    entries = {entry.id: entry for entry in manifest_of(run).checks if entry.family}
    rows: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for check in run.checks:
        if (entry := entries.get(check.id)) and check.status != "unsupported":
            for family in str(entry.family), "all":
                rows[family][str(entry.type)][_outcome(check)] += 1
    if not rows:
        return []
    rows["all"] = rows.pop("all")
    types = [name for name in _TYPES if name in rows["all"]]

    def cell(counts: Counter[str]) -> str:
        return "/".join(str(counts[outcome]) for outcome in _OUTCOMES) if counts else "-"

    scores = ([family, *(cell(row[name]) for name in types)] for family, row in rows.items())
    return [["Family", *types], *scores]
