"""A run as one HTML page, with no script and nothing to fetch."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from greenproof.benchmarks import advice
from greenproof.records import runs, scorecard, view, waivers
from greenproof.records.findings import Finding
from greenproof.records.runs import Run
from greenproof.records.timings import TimedCase, Timings, milliseconds
from greenproof.records.view import RunView
from greenproof.submission import plot
from greenproof.support.text import counted, flattened, hypertext

FOOTER = "This page restates run.json. Check it with: greenproof verify FILE"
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
    return (
        f"<details{' open' if is_open else ''}>{_element('summary', title)}\n{content}\n</details>"
    )


def _top(run: Run, timings: Timings | None, shown: RunView, flags: Sequence[str]) -> Iterator[str]:
    yield _element("h1", shown.device)
    if timings and timings.faults and run.verdict.startswith("conformant"):
        yield _element("p", "timed work failed", "verdict")
    else:
        yield _element("p", run.verdict.replace("-", " "), f"verdict {run.verdict}")
    yield _element(
        "p",
        f"For {shown.covers}: {shown.tally}. Specification {run.specification}, "
        f"{run.profile} profile, seed {run.seed}, {run.date[:10]}.",
    )
    yield from (_element("p", caveat, "flag") for caveat in [*shown.caveats, *flags])


def _scores(shown: RunView) -> Iterator[str]:
    if shown.scorecard:
        yield _element("h2", "Scorecard")
        yield _element("p", f"Each cell counts ops: {scorecard.LEGEND}.")
        yield _table(shown.scorecard[0], shown.scorecard[1:])
    if shown.missing:
        table = _table(view.MISSING_HEADING, shown.missing)
        yield _folded(counted(len(shown.missing), "missing op"), table)


def _by_cause(heading: str, grouped: list[Finding]) -> Iterator[str]:
    yield _element("h2", f"{heading}, by cause")
    for number, finding in enumerate(grouped):
        rows = [
            [c.id, view.measurement(c) or c.status, view.explanation(c), c.reproducer or ""]
            for c in finding.checks
        ]
        table = _table(["Check", "Result", "Detail", "Reproducer"], rows)
        yield _folded(f"{finding.headline} ({counted(len(rows), 'check')})", table, number == 0)


def _waivers(run: Run) -> Iterator[str]:
    def row(use: runs.WaiverUse) -> list[object]:
        waiver = use.waiver
        ranges = {"torch": waiver.torch_version, "driver": waiver.driver_version}
        scope = [waiver.device, *(f"{what} {each}" for what, each in ranges.items() if each)]
        scope += [f"up to {most:g} times the limit"] if (most := waiver.max_times_limit) else []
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


def _margins(run: Run, shown: RunView) -> Iterator[str]:
    if not (figure := plot.margins(run.checks)):
        return
    yield _element("h2", "Margins")
    yield _element(
        "p",
        "How much of its limit each measured check used, on a logarithmic scale. Dots passed. "
        "Diamonds did not: red ones failed, and amber ones are waived or advisory.",
    )
    yield f'<div class="wide">{figure}</div>'
    closest = shown.closest[:_MARGINS_SHOWN]
    rows = [[c.id, c.requirement, plot.share_in_words(c.share or 0)] for c in closest]
    yield _folded("The closest passes", _table(["Check", "Requirement", "Used"], rows))


def _timings(timings: Timings) -> Iterator[str]:
    def row(case: TimedCase) -> list[object]:
        times = [f"{v} {milliseconds(s)}" for v in case.seconds if (s := case.median(v))]
        times += [f"{variant} WRONG" for variant in case.wrong]
        times += [f"{variant} FAILED" for variant in case.failed]
        return [f"{case.benchmark}, {case.size}", "; ".join(times), case.ratio() or ""]

    yield _element("h2", "Timings")
    if timings.device.emulated:
        yield _element("p", "Those of an emulated device are not shown.")
        return
    said = advice.of(timings)
    yield _element("p", f"{said.headline} {said.which} {said.certainty}")
    yield _element("p", f"Measured {timings.date[:10]}. Verification takes them on trust.")
    yield from (_element("p", gap, "flag") for gap in [timings.omission()] if gap)
    yield _table(["Work", "Median (ms)", "hybrid / device"], map(row, timings.cases))


def _facts(table: dict[str, Any]) -> str:
    listed = {
        k: v if isinstance(v, list) else [v] for k, v in flattened(table).items() if v is not None
    }
    return _table(
        ["What", "Value"], ([k, ", ".join(map(str, v)) or "none"] for k, v in listed.items())
    )


def _circumstances(run: Run) -> Iterator[str]:
    given = {"subject": run.subject, "imports": run.imports, "backend": run.device.backend}
    facts = run.environment | given | {"device": run.device.facts, "quirk": run.device.quirks}
    yield _element("h2", "Environment")
    yield _facts(facts | {"greenproof": vars(run.suite)})
    yield _folded("What the device can do", _facts(run.observed))


def render(run: Run, timings: Timings | None, flags: Sequence[str] = ()) -> str:
    shown = view.of(run)
    left_out = [_element("p", reason) for reason in shown.left_out]
    return "\n".join(
        [
            '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            _element("title", f"greenproof: {run.device.name}"),
            f"<style>\n{_STYLE.read_text('utf-8')}</style>",
            *_top(run, timings, shown, flags),
            *_scores(shown),
            *(part for each in shown.findings.items() for part in _by_cause(*each)),
            *_waivers(run),
            *_margins(run, shown),
            *([_element("h2", "Left out"), *left_out] if left_out else []),
            *(_timings(timings) if timings else []),
            *_circumstances(run),
            _element("footer", FOOTER),
            "</html>\n",
        ]
    )
