"""What a reader must know beside a verdict, although it does not invalidate the verdict."""

import datetime
from collections.abc import Iterator

from greenproof import digests, results, specification, waivers
from greenproof.benchmarks.record import Timings
from greenproof.manifest import fingerprints
from greenproof.results import Run


def of_the_run(run: Run) -> Iterator[str]:
    """These follow from the run alone, so the archive's own page can show them."""
    if run.device.emulated:
        yield "EMULATED: the device is emulated, so this says nothing about any hardware."
    if run.device.on_host:
        yield "ON THE HOST: a real runtime that computed on the CPU, without the hardware."
    if run.suite.modified:
        yield "MODIFIED SUITE: the run was made from a checkout with uncommitted changes."
    if coverage := results.coverage(run):
        yield f"FOREIGN SUBJECT: this judges {run.subject}, and not greenfit. {coverage}"
    if run.profile == "quick":
        yield "QUICK PROFILE: large sizes and long repetition were not tried."
    if any(map(results.lacks_digests, run.checks)):
        yield "NO DIGESTS: bit identity across machines was not shown for this torch build."
    if any(each.evidence == digests.RUNNERS_OWN for each in run.capabilities):
        yield "OWN DIGESTS: bit identity was shown against the runner's own earlier digests."
    if results.cpu_was_forced(run):
        yield "CPU FORCED: GREENFIT_FORCE_CPU was set, so no accelerator was looked for."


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
    judged, timed = _software(run), _software(timings)
    if other := [f"{n} {timed[n]}, not {judged[n]}" for n in judged if timed[n] != judged[n]]:
        yield f"OTHER SOFTWARE: the timings were made with {'; '.join(other)} as in the run."


def here_and_now(run: Run) -> Iterator[str]:
    """These depend on who verifies, and when."""
    if run.specification != specification.VERSION:
        yield (
            f"SUPERSEDED: judged by specification {run.specification}; "
            f"the current one is {specification.VERSION}."
        )
    if not run.suite.code or not run.suite.limits:
        yield "UNKNOWN SUITE: the run has no digest of its code, so changes to it would not show."
    elif run.suite.code != fingerprints.code():
        yield (
            "OTHER SUITE: the code that ran is not this greenproof's. It is another revision, or "
            "was modified."
        )
    today = datetime.datetime.now(datetime.timezone.utc).date()
    if run.date[:10] > str(today + datetime.timedelta(days=1)):
        yield f"POSTDATED: the run is dated {run.date[:10]}."
    for waiver in waivers.lapsed(run, today):
        yield f"LAPSED WAIVER: that for {waiver.check} has expired since, on {waiver.expires}."
