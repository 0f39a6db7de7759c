"""Caveats of a submission, beyond those of its run. None of them invalidates the verdict."""

import datetime
from collections.abc import Iterator

from greenproof.records import provenance, specification, supersession, waivers
from greenproof.records.runs import Run
from greenproof.records.timings import Timings
from greenproof.support.text import listed


def _software(result: Run | Timings) -> dict[str, object]:
    return {
        "torch": result.environment.get("torch"),
        "driver": result.device.facts.get("driver"),
        "greenproof": result.suite.version,
        "commit": result.suite.commit,
    }


def of_the_timings(run: Run, timings: Timings | None) -> Iterator[str]:
    if timings is None:
        return
    if timings.suite.modified:
        yield "MODIFIED SUITE: the timings were made with uncommitted changes."
    if timings.faults:
        yield listed("WRONG OR FAILED WHEN TIMED", timings.faults)
    if supersession.is_partial(timings):
        yield "PARTIAL TIMINGS: some of their cases were left out."
    judged, timed = _software(run), _software(timings)
    if other := [f"{n} {timed[n]}, not {judged[n]}" for n in judged if timed[n] != judged[n]]:
        yield f"OTHER SOFTWARE: the timings were made with {'; '.join(other)} as in the run."


def verifier_dependent(run: Run) -> Iterator[str]:
    """These depend on who verifies, and when."""
    if run.specification != specification.VERSION:
        yield (
            f"SUPERSEDED: judged by specification {run.specification}; "
            f"the current one is {specification.VERSION}."
        )
    if not run.suite.code or not run.suite.limits:
        yield "UNKNOWN SUITE: the run has no digest of its code, so changes to it would not show."
    elif run.suite.code != provenance.code_digest():
        yield (
            "OTHER SUITE: the code that ran is not this greenproof's. It is another revision, or "
            "was modified."
        )
    today = datetime.datetime.now(datetime.timezone.utc).date()
    if run.date[:10] > str(today + datetime.timedelta(days=1)):
        yield f"POSTDATED: the run is dated {run.date[:10]}."
    for waiver in waivers.lapsed(run, today):
        yield f"LAPSED WAIVER: that for {waiver.check} has expired since, on {waiver.expires}."
