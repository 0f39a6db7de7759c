"""What the limits can see, and what they cannot."""

from collections.abc import Iterator

from greenproof.records.sensitivity import Sensitivity, percent, summary
from greenproof.report import markup
from greenproof.report.annex import Annex
from greenproof.support.text import markdown


def section(found: Sensitivity, annex: Annex) -> Iterator[str]:
    heading, *rows = summary(found.ops)
    yield "## What the limits can see"
    yield (
        "Each op's first output is made too large and too small by one factor, on the CPU. The "
        "table counts the ops in which both faults are called wrong, with the shadow's replays. "
        "A real size is 512³ for a "
        "product, and else near 2¹⁸ elements, of which 2¹⁴ are judged where the op can be split. "
        + markdown(f"Measured {found.date[:10]} at {markup.commit(found.suite)}")
        + markdown(f", with torch {found.torch},")
        + " by `nox -s sensitivity`."
    )
    yield markup.table(heading, rows)
    misses = [
        [each.op, each.type, each.size, percent(each.smallest), each.reason]
        for each in sorted(found.ops, key=lambda each: (-(each.smallest or 1), each.op))
        if each.reason
    ]
    columns = [
        "Op",
        "Type",
        "Size",
        "Smallest fault caught",
        "At the largest fault that was missed",
    ]
    body = [markup.table(columns, misses)] if misses else []
    yield annex.page("sensitivity", "The ops that miss the aim, and why", body)
