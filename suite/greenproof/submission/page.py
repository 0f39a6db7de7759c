"""A run as one HTML page, with no script and nothing to fetch."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from greenproof import findings, results, summary, waivers
from greenproof.results import Check, Run
from greenproof.submission import plot
from greenproof.text import counted, hypertext

_STYLE = Path(__file__).with_name("page.css")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_MARGINS_SHOWN = 10


def _element(tag: str, text: object, kind: str = "") -> str:
    """The only way in which text from a run reaches the page."""
    attribute = f' class="{kind}"' if kind else ""
    return f"<{tag}{attribute}>{hypertext(text)}</{tag}>"


def _table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["".join(_element("th", cell) for cell in heading)]
    lines += ["".join(_element("td", cell) for cell in row) for row in rows]
    body = "\n".join(f"<tr>{line}</tr>" for line in lines)
    return f'<div class="wide"><table>\n{body}\n</table></div>'


def _folded(title: str, content: str, is_open: bool = False) -> str:
    return f"<details{' open' * is_open}>{_element('summary', title)}\n{content}\n</details>"


def _top(run: Run, flags: Sequence[str]) -> Iterator[str]:
    yield _element("h1", summary.describe_device(run.device))
    yield _element("p", run.verdict.replace("-", " "), f"verdict {run.verdict}")
    yield _element(
        "p",
        f"{summary.tally(run)}. Specification {run.specification}, {run.profile} profile, "
        f"seed {run.seed}, {run.date[:10]}.",
    )
    notes = list(flags)
    notes += [f"The run ended early: {run.stopped}."] if run.stopped else []
    notes += [f"{counted(len(run.not_run), 'check')} did not run."] if run.not_run else []
    yield from (_element("p", note, "flag") for note in notes)


def _explanation(check: Check) -> str:
    hint = f" Possibly this known fault: {check.hint}" if check.hint else ""
    return f"{check.detail or ''}{hint}"


def _by_cause(heading: str, checks: list[Check]) -> Iterator[str]:
    if checks:
        yield _element("h2", heading)
    for number, finding in enumerate(findings.group(checks)):
        rows = [
            [c.id, summary.measurement(c) or c.status, _explanation(c), c.reproducer or ""]
            for c in finding.checks
        ]
        table = _table(["Check", "Result", "Detail", "Reproducer"], rows)
        yield _folded(f"{finding.title}: {counted(len(rows), 'check')}", table, number == 0)


def _waivers(run: Run) -> Iterator[str]:
    def row(use: results.WaiverUse) -> list[object]:
        waiver = use.waiver
        ranges = {"torch": waiver.torch_version, "driver": waiver.driver_version}
        scope = [waiver.device, *(f"{what} {each}" for what, each in ranges.items() if each)]
        return [
            waiver.check,
            "; ".join(scope),
            waivers.outcome(use, run),
            waiver.reason,
            waiver.link,
        ]

    if run.waivers:
        yield _element("h2", "Waivers")
        yield _table(["Checks", "For", "Effect", "Reason", "Link"], map(row, run.waivers))


def _margins(run: Run) -> Iterator[str]:
    if not (figure := plot.margins(run.checks)):
        return
    yield _element("h2", "Margins")
    yield _element(
        "p",
        "How much of its limit each measured check used, on a logarithmic scale. Dots passed. "
        "Diamonds did not: red ones failed, and amber ones are waived or advisory.",
    )
    yield f'<div class="wide">{figure}</div>'
    thinnest = summary.thinnest(run.checks)[:_MARGINS_SHOWN]
    rows = [[c.id, c.requirement, plot.share_in_words(c.share or 0)] for c in thinnest]
    yield _folded("The closest passes", _table(["Check", "Requirement", "Used"], rows))


def _unsupported(run: Run) -> Iterator[str]:
    skipped = Counter((c.requirement, c.detail) for c in run.checks if c.status == "unsupported")
    if skipped:
        rows = [[number, count, reason or ""] for (number, reason), count in skipped.items()]
        yield _element("h2", "Unsupported")
        yield _table(["Requirement", "Checks", "Reason"], rows)


def _flattened(table: dict[str, Any], prefix: str = "") -> Iterator[list[object]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key} / ")
        elif value is not None:
            items = value if isinstance(value, list) else [value]
            yield [prefix + key, ", ".join(map(str, items)) or "none"]


def _circumstances(run: Run, timed: bool) -> Iterator[str]:
    given = {"subject": run.subject, "imports": run.imports, "backend": run.device.backend}
    given["timings"] = "in timings.json" if timed else "none"
    facts = run.environment | given | {"device": run.device.facts, "quirk": run.device.quirks}
    yield _element("h2", "Environment")
    yield _table(["What", "Value"], _flattened(facts | {"greenproof": vars(run.suite)}))
    yield _folded("What the device can do", _table(["What", "Value"], _flattened(run.observed)))


def render(run: Run, timed: bool, flags: Sequence[str] = ()) -> str:
    def having(*statuses: str) -> list[Check]:
        return [check for check in run.checks if check.status in statuses]

    return "\n".join(
        [
            '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            _element("title", f"greenproof: {run.device.name}"),
            f"<style>\n{_STYLE.read_text('utf-8')}</style>",
            *_top(run, flags),
            *_by_cause("Failures, by cause", having("fail", "error")),
            *_waivers(run),
            *_by_cause("Waived failures, by cause", having("waived")),
            *_margins(run),
            *_by_cause("Advisories, by cause", having("warn")),
            *_unsupported(run),
            *_circumstances(run, timed),
            _element(
                "footer", "This page restates run.json. Check it with: greenproof verify FILE"
            ),
            "</html>\n",
        ]
    )
