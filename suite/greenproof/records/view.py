"""What is said about a run. The terminal, the Markdown report and the HTML page all render this."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from greenproof.records import runs, scorecard
from greenproof.records.runs import Check, Device, Run
from greenproof.records.specification import REQUIREMENTS
from greenproof.support.text import counted, listed

# Every check moves its data this way, so a fault here explains whatever fails after it.
_ROUND_TRIP = "copies.round_trip"
_SECTIONS = {"Failures": ("fail", "error"), "Waived failures": ("waived",), "Advisories": ("warn",)}
_SUITES = {"core": "the Cholesky workload", "ops": "each ATen op", "models": "LoRA and diffusion"}
_LEFT_TO_FULL = {
    "core": "large sizes and long repetition",
    "ops": "large sizes, vast outputs and a second device",
}


@dataclass(frozen=True)
class Finding:
    """The checks that missed for one cause, so that one bad op is reported once."""

    title: str
    checks: list[Check]


@dataclass(frozen=True)
class RunView:
    verdict: str
    covers: str
    device: str
    tally: str
    caveats: list[str]  # each starts with a label in capitals and a colon
    findings: dict[str, list[Finding]]  # by heading, for the kinds of miss that the run has
    closest: list[Check]  # passes, those that used most of their limit first
    left_out: list[str]
    missing: list[str]  # a line for each op
    scorecard: list[list[str]]  # a heading and rows, or nothing


def describe_device(device: Device) -> str:
    kind = ", EMULATED" if device.emulated else ", on the host" if device.on_host else ""
    return f"{device.name} [{device.target}{kind}]"


def measurement(check: Check) -> str:
    """A numeric check's result in words, and nothing for any other."""
    if check.measured is None or check.limit is None:
        return ""
    if check.measured == runs.UNBOUNDED:
        return "the result is NaN or infinite, or differs where it must be exact"
    return f"measured {check.measured:.4g}, limit {check.limit:g}"


def _cause(check: Check) -> str:
    title = f" ({check.rule.title})" if check.rule.title else ""
    return f"op {check.cause}" if check.cause else f"requirement {check.requirement}{title}"


def by_cause(checks: list[Check]) -> list[Finding]:
    """Faulty ops first, in the order of the run, which tries an op before what is built on it."""
    bad_copy = next((c for c in checks if c.id.startswith(_ROUND_TRIP)), None)
    grouped: dict[str, list[Check]] = {}
    for check in sorted(checks, key=lambda check: check.cause is None):
        grouped.setdefault(_cause(bad_copy if bad_copy and check.cause else check), []).append(
            check
        )
    return [Finding(*each) for each in grouped.items()]


def _coverage(run: Run) -> str:
    """What a verdict on another implementation leaves out."""
    declined = {c.requirement for c in run.checks if c.not_offered}
    judged = {c.requirement for c in run.checks if c.status != "unsupported"}
    gaps = [f"{n} (in part)" if n in judged else n for n in REQUIREMENTS if n in declined]
    return f"leaves out {', '.join(gaps)}" if gaps else "covers every requirement"


def _caveats(run: Run) -> Iterator[str]:
    variables = run.environment.get("variables")
    if run.objections:
        yield f"NOT AS SPECIFIED: it departs from its manifest: {'; '.join(run.objections)}."
    if run.stopped:
        yield f"ENDED EARLY: {run.stopped}."
    if run.not_run:
        narrowed = " (-k narrowed the run)" if run.selection else ""
        yield f"PARTIAL: {counted(len(run.not_run), 'check')} did not run{narrowed}."
    if unmet := [check.id for check in runs.unmet(run)]:
        yield listed("REQUIRED AND LEFT OUT", unmet)
    if excused := sum(c.status == "missing" and not c.failed for c in run.checks):
        yield f"MISSING TYPES: an optional type is refused in {counted(excused, 'check')}."
    if run.device.emulated:
        yield "EMULATED: the device is emulated, so this says nothing about any hardware."
    if run.device.on_host:
        yield "ON THE HOST: a real runtime that computed on the CPU, without the hardware."
    if isinstance(variables, dict) and "GREENFIT_FORCE_CPU" in variables:
        yield "CPU FORCED: GREENFIT_FORCE_CPU was set, so no accelerator was looked for."
    if run.suite.modified:
        yield "MODIFIED SUITE: the run was made from a checkout with uncommitted changes."
    if run.subject != runs.REFERENCE_SUBJECT:
        yield f"FOREIGN SUBJECT: this judges {run.subject}, not greenfit, and {_coverage(run)}."
    if run.profile == "quick" and run.covers in _LEFT_TO_FULL:
        yield f"QUICK PROFILE: {_LEFT_TO_FULL[run.covers]} were not tried."
    if any(map(runs.lacks_digests, run.checks)):
        yield "NO DIGESTS: bit identity across commits was not shown for this torch build."
    if any(each.evidence == runs.OWN_DIGESTS for each in run.capabilities):
        yield "OWN DIGESTS: bit identity was shown against the runner's own earlier digests."


def _left_out(run: Run) -> Iterator[str]:
    reasons = Counter(check.detail for check in run.checks if check.status == "unsupported")
    yield from (f"{counted(count, 'check')}: {reason}" for reason, count in reasons.most_common())
    if isinstance(calls := run.observed.get("not_judged"), list) and calls:
        place = " in the shadowed fit" if run.covers == "core" else ""
        yield f"Calls not judged{place}: {', '.join(map(str, calls))}"


def _missing(op: runs.MissingOp) -> str:
    types = f" in {', '.join(op.types)}" if op.types else ""
    return f"{op.name}{types} ({counted(op.checks, 'check')})"


def of(run: Run) -> RunView:
    counts = Counter(check.status for check in run.checks).most_common()
    missed = {
        title: [c for c in run.checks if c.status in kind] for title, kind in _SECTIONS.items()
    }
    warned = missed.pop("Advisories")
    imprecise = sorted((c for c in warned if c.rule.has_two_limits), key=lambda c: -(c.share or 0))
    missed["Imprecise results"] = imprecise
    missed["Advisories"] = [check for check in warned if not check.rule.has_two_limits]
    passed = [c for c in run.checks if c.status == "pass" and c.share and not c.rule.is_count]
    return RunView(
        verdict=run.verdict,
        covers=f"the {run.covers} suite ({_SUITES[run.covers]})",
        device=describe_device(run.device),
        tally=", ".join(f"{count} {status}" for status, count in counts) or "no checks",
        caveats=list(_caveats(run)),
        findings={heading: by_cause(checks) for heading, checks in missed.items() if checks},
        closest=sorted(passed, key=lambda check: -(check.share or 0)),
        left_out=list(_left_out(run)),
        missing=list(map(_missing, run.missing_ops)),
        scorecard=scorecard.table(run),
    )
