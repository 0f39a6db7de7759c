"""What the report's sections share. Text from a result reaches the page only through `markdown`."""

from collections.abc import Iterable, Sequence

import greenproof
from greenproof.records.runs import REFERENCE_SUBJECT, Device, Run, Suite
from greenproof.records.timings import TimedCase, Timings, milliseconds
from greenproof.support.text import hypertext, markdown


class Command(str):
    """One of our own, shown as code."""


def table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def cell(value: object) -> str:
        return f"`{value}`" if isinstance(value, Command) else markdown(value)

    lines = [heading, ["---"] * len(heading), *([cell(value) for value in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def folded(title: str, *blocks: str) -> str:
    return "\n\n".join([f"<details><summary>{hypertext(title)}</summary>", *blocks, "</details>"])


def commit(suite: Suite) -> str:
    notes = ["modified"] if suite.modified else []
    if suite.version != greenproof.__version__:
        notes.append(f"SUITE {suite.version}, not {greenproof.__version__}")
    return ", ".join([suite.commit[:8] if suite.commit else "no commit", *notes])


def target(run: Run) -> str:
    """With whatever tells it from another run on the same device."""
    notes = [] if run.subject == REFERENCE_SUBJECT else [f"subject {run.subject}"]
    notes += [f"image {image}"] if (image := run.environment.get("image")) else []
    return run.device.target + (f" ({', '.join(notes)})" if notes else "")


def device(found: Device) -> str:
    return found.name + (f", driver {driver}" if (driver := found.facts.get("driver")) else "")


def circumstances(timings: Timings) -> str:
    environment = timings.environment
    text = (
        f"Measured {timings.date[:10]} at {commit(timings.suite)}, with torch "
        f"{environment.get('torch')}; host threads: {environment.get('threads')}."
    )
    noise = f"NOISY: {why}." if (why := timings.noise()) else None
    return " ".join(filter(None, [text, noise, timings.omission()]))


def time_of(case: TimedCase, variant: str) -> str:
    if seconds := case.median(variant):
        return milliseconds(seconds)
    return (
        "wrong answer" if variant in case.wrong else "failed" if variant in case.failed else "n/a"
    )


def megabytes(count: float) -> str:
    return f"{count / 1e6:,.0f} MB"
