"""What is said about a run. The terminal, the Markdown report and the HTML page all render this."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from greenproof.records import runs, scorecard
from greenproof.records.findings import Finding, by_cause, size
from greenproof.records.runs import Check, Device, Run
from greenproof.records.specification import REQUIREMENTS
from greenproof.support.text import counted, listed

_LABELS: dict[runs.Evidence, str] = {
    "hardware": "",
    "unknown hardware": ", unknown hardware",
    "real runtime, no hardware": ", on the host",
    "emulated": ", EMULATED",
}
MISSING_HEADING = ["Checks blocked", "Op", "Types", "Schema"]
_SUITES = {
    "core": "the Cholesky workload",
    "ops": "each ATen op",
    "models": "LoRA and diffusion",
    "compiled": "torch.compile and Triton",
}
_UPSTREAM = "6.5"
_LEFT_TO_FULL = {
    "core": "large sizes and long repetition",
    "ops": "large sizes, vast outputs and a second device",
    "compiled": "float16 fusions and 16-bit models",
}


@dataclass(frozen=True)
class RunView:
    covers: str
    device: str
    tally: str
    caveats: list[str]  # each starts with a label in capitals and a colon
    findings: dict[str, list[Finding]]  # by heading, for the kinds of miss that the run has
    needed_and_missing: list[Finding]  # failures too, which `missing` shows
    closest: list[Check]  # passes, those that used most of their limit first
    left_out: list[str]
    missing: list[list[str]]  # a row for each op, under MISSING_HEADING
    scorecard: list[list[str]]  # a heading and rows, or nothing

    @property
    def failing(self) -> list[str]:
        """The causes of its failures, the worst first."""
        return [finding.title for finding in self.findings.get("Failures", [])]


def describe_device(device: Device) -> str:
    return f"{device.name} [{device.target}{_LABELS[device.evidence]}]"


def measurement(check: Check) -> str:
    """A numeric check's result in words, and nothing for any other."""
    if check.measured is None or check.limit is None:
        return ""
    if check.measured == runs.UNBOUNDED:
        return "the result is NaN or infinite, or differs where it must be exact"
    return f"measured {check.measured:.4g}, limit {check.limit:g}"


def explanation(check: Check) -> str:
    """All that is known of why it missed."""
    labelled = {
        "": check.detail,
        "Also wrong: ": ", ".join(check.also_wrong or ()),
        "And then: ": check.further_failure,
        "Possibly this known fault: ": check.hint,
        "The backend printed: ": check.output,
    }
    return " ".join(label + text for label, text in labelled.items() if text)


def rerun_command(run: Run, check: Check) -> str:
    seed = run.seed if check.seed is None else check.seed
    command = replace(run.settings, seed=seed).rerun_command(check.id)
    # A run does not record the folder, which would be a path of its machine.
    are_committed = any(each.evidence == runs.COMMITTED_DIGESTS for each in run.capabilities)
    return f"{command} --digests DIR" if check.rule.uses_digests and not are_committed else command


def state(check: Check | None) -> str:
    """A check's outcome in a few words, to set beside another."""
    if check is None:
        return "not run"
    if check.missing:
        return f"{check.status} {check.cause}"
    if check.status == "pass" and check.share is not None:
        return f"pass ({check.share:.0%} of its limit)"
    return f"{check.status} ({size(check)})" if check.exceeds and size(check) else check.status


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
    if run.shard:
        yield f"SHARD: this is {run.shard} of a run. `greenproof merge` gives the verdict of all."
    if run.merged_shards:
        yield f"MERGED: it was run in {counted(run.merged_shards, 'shard')}."
    if run.resumed_from:
        yield f"RESUMED: it was cut off, and went on from the checks of {run.resumed_from[:10]}."
    if unmet := [check.id for check in runs.unmet(run)]:
        yield listed("REQUIRED AND LEFT OUT", unmet)
    if isinstance(repeated := run.observed.get("repeated_alone"), list) and repeated:
        yield (
            f"REPEATED ALONE: {counted(len(repeated), 'check')} ran out of memory beside other "
            "workers, and got a second try. A run with --jobs 1 shows whether the device leaks."
        )
    if excused := sum(c.status == "missing" and not c.failed for c in run.checks):
        yield f"MISSING TYPES: an optional type is refused in {counted(excused, 'check')}."
    if any(c.status == "warn" and c.requirement == _UPSTREAM for c in run.checks):
        yield "UPSTREAM FAULTS: torch's own CPU kernels also fail the checks named aten.upstream."
    if run.device.emulated:
        yield "EMULATED: the device is emulated, so this says nothing about any hardware."
    if run.device.evidence == "real runtime, no hardware":
        yield "ON THE HOST: a real runtime that computed on the CPU, without the hardware."
    if run.device.evidence == "unknown hardware":
        yield "UNKNOWN HARDWARE: nobody has described the device, so it may be software."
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


def of(run: Run) -> RunView:
    counts = Counter(check.status for check in run.checks).most_common()
    warned = [check for check in run.checks if check.status == "warn"]
    missed = {
        "Failures": [check for check in run.checks if check.status in ("fail", "error")],
        "Waived failures": [check for check in run.checks if check.status == "waived"],
        "Imprecise results": [check for check in warned if check.rule.has_two_limits],
        "Advisories": [check for check in warned if not check.rule.has_two_limits],
    }
    passed = [c for c in run.checks if c.status == "pass" and c.share and not c.rule.is_count]
    return RunView(
        covers=f"the {run.covers} suite ({_SUITES[run.covers]})",
        device=describe_device(run.device),
        tally=", ".join(f"{count} {status}" for status, count in counts) or "no checks",
        caveats=list(_caveats(run)),
        findings={heading: by_cause(checks) for heading, checks in missed.items() if checks},
        needed_and_missing=by_cause([c for c in run.checks if c.status == "missing" and c.failed]),
        closest=sorted(passed, key=lambda check: -(check.share or 0)),
        left_out=list(_left_out(run)),
        missing=[
            [str(op.checks), op.name, ", ".join(op.types), "; ".join(op.schemas)]
            for op in run.missing_ops
        ],
        scorecard=scorecard.table(run),
    )
