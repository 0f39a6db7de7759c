"""A shadowed program's result, as `shadow` and `show` print it."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from greenproof.records import shadows
from greenproof.records.runs import UNBOUNDED
from greenproof.records.shadows import Gap, NonFinite, OpResult, Origin, Shadowed
from greenproof.support.errors import Exit
from greenproof.support.statuses import TF32, CallStatus
from greenproof.support.text import as_lines, counted, highlighted, listed, printable

_MARGINS_SHOWN = 3
_NONFINITE_SHOWN = 3
_PROCESSES_SHOWN = 8
_TF32_ADVICE = [
    "  TF32 or a like mode is switched on, so float32 products keep about 3 digits and differ from",
    "  the CPU's. To switch it off on CUDA, set torch.backends.cuda.matmul.allow_tf32 and",
    "  torch.backends.cudnn.allow_tf32 to False.",
]
_ENDINGS = {
    "running": "The program had not ended when this was stored.",
    "failed": "The program failed.",
    "crashed": "The program's process died, and its last calls may be missing here.",
    "interrupted": "The program was interrupted.",
}


def place(origin: Origin) -> str:
    lines = ", through ".join(filter(None, (origin.source, origin.library)))
    parts = [origin.module and f"in {origin.module}", lines and f"at {lines}"]
    start = "the backward pass of a call" if origin.backward else "called"
    words = " ".join(filter(None, [start, *parts])) if any(parts) else "called outside Python"
    if not origin.process:
        return words
    return f"in {origin.process}, {words}" if any(parts) else f"in {origin.process}"


def _relative_error(op: OpResult) -> float:
    """A fault that has no size, such as a wrong shape, is as bad as any."""
    return (op.worst and op.worst.relative_error) or 1


def _finding(number: int, op: OpResult, record: Shadowed, out: Path | None) -> Iterator[str]:
    assert op.worst
    worst, limit = op.worst, "legal" if op.status == "wrong" else "precise"
    sizes = [f"{100 * error:.2g}%"] if (error := _relative_error(op)) < 0.995 else []
    sizes += [f"{worst.share:,.3g} times its {limit} limit"] * (worst.share != UNBOUNDED)
    size = f", by up to {', or '.join(sizes)}" if sizes else ""
    count = op.wrong if op.status == "wrong" else op.imprecise
    yield f"  {number}. {op.name}: {count:,} of {counted(op.judged, 'judged call')}{size}"
    yield f"     {worst.detail}"
    if worst.arguments:
        yield f"     with {worst.arguments}"
    if worst.replayed_with:
        yield f"     seen when the call was run again on {worst.replayed_with} operands"
    if worst.where:
        yield f"     outside the limit: {worst.where}"
    yield f"     {place(worst.origin)}"
    if op.reproducer and out:
        yield f"     reproducer: {out / op.reproducer.script}"
        yield f"       {op.reproducer.call}; wrong: {op.reproducer.where}"
    elif op.status == "wrong" and out and not worst.is_collective:
        remedy = "; with --keep-calls, one gets the program's values" * (not record.keep_calls)
        yield f"     no reproducer showed it in a fresh process{remedy}"


def _how_infinity_became_nan(op: str) -> str:
    if "softmax" in op or "attention" in op:
        return (
            "a softmax is undefined for a row that is fully masked (all −∞) or holds +∞. Leave "
            "one position of each row unmasked, or mask with the type's lowest finite number."
        )
    if op == "mul":
        return "0 × ∞ is undefined. Apply a mask with masked_fill or where, and not by multiplying."
    return (
        "an operand held an infinity, and ∞ − ∞, 0 × ∞ and ∞ / ∞ are undefined. Unless an earlier "
        "entry made that infinity, it came from a mask or from the data."
    )


def _explanation(event: NonFinite) -> str:
    wider = "bfloat16 or float32" if event.dtype == "float16" else "a wider type"
    remedy = f"Run this module in {wider}, or scale its inputs down."
    if event.cause == "overflow":
        sizes = f"the true result reaches {event.true_size:.3g}" if event.true_size else "a result"
        return (
            f"{event.dtype} overflowed, and the device is right: {sizes}, and the type ends at "
            f"{event.type_maximum:.5g}. {remedy}"
        )
    if event.cause == "intermediate":
        return f"The true result fits {event.dtype}, but a step on the way to it does not. {remedy}"
    if event.cause == "undefined":
        tiny = " In float16, an eps of 1e-8 is zero." if event.dtype == "float16" else ""
        return (
            "The device is right: float64 gives no finite result for these inputs either, as in "
            f"0/0, log(0) or exp(1000). Look at where they come from.{tiny}"
        )
    if event.cause == "device":
        return (
            f"The device is wrong: {event.dtype} can hold the true result. Report it to the "
            "vendor, and until it is fixed run this op in another type or on the CPU."
        )
    if event.cause == "infinity":
        return f"The device is right: {_how_infinity_became_nan(event.op)}"
    if event.cause == "data":
        return (
            "An operand already held it, and no judged op had made it. Look at the input "
            "data, the loaded weights, the constants, and what was computed on other devices."
        )
    return "This call could not be judged, so the cause is not known."


def _nonfinite(record: Shadowed) -> Iterator[str]:
    for number, event in enumerate(record.nonfinite[:_NONFINITE_SHOWN], start=1):
        verb = "was given" if event.cause == "data" else "made"
        yield f"  {number}. {event.op} {verb} {event.made}: {event.call}"
        yield f"     {place(event.origin)}"
        yield f"     {_explanation(event)}"
    if (more := len(record.nonfinite) - _NONFINITE_SHOWN) > 0:
        yield f"  and {more} more in {shadows.FILE}"


def _gaps(gaps: list[Gap]) -> Iterator[str]:
    for gap in gaps:
        yield f"  {gap.name}: {gap.reason}"
        if gap.origin:
            yield f"     {place(gap.origin)}"


def _open_gaps(record: Shadowed) -> Iterator[str]:
    yield from _gaps(gaps := shadows.open_gaps(record))
    if names := dict.fromkeys(gap.name for gap in gaps):
        options = shlex.join(word for name in names for word in ("--allow-unjudged", name))
        yield f"  To accept {'this' if len(gaps) == 1 else 'these'}: {options}"


def tally(record: Shadowed) -> str:
    judged, repeats, skipped, in_part = map(
        record.total, ("judged", "repeats", "skipped", "in_part")
    )
    calls, ops = counted(record.total("calls"), "call"), counted(len(record.ops), "op")
    partly = f" ({in_part:,} on a part)" if in_part else ""
    return (
        f"{calls} of {ops} in {record.seconds:.0f} s: {judged:,} judged{partly}, "
        f"{counted(repeats, 'repeat')} of those, {skipped:,} skipped"
    )


def caveats(record: Shadowed) -> Iterator[str]:
    """As a run's, for the places that show both."""
    if record.ending != "finished":
        yield f"ENDED EARLY: {_ENDINGS[record.ending]}"
    names = {gap.name: gap.name in record.allow_unjudged for gap in shadows.gaps(record)}
    for label, is_accepted in ("NOT JUDGED", False), ("ACCEPTED WITHOUT BEING JUDGED", True):
        if some := [name for name in names if names[name] == is_accepted]:
            yield f"{listed(label, some, _PROCESSES_SHOWN)}."
    if (record.rank or record.part_of) and not record.processes:
        rank = record.rank
        which = f"rank {rank.index} of {rank.world_size}" if rank else "a child process"
        yield f"ONE PROCESS: this is {which}, without the others."
    if record.errors:
        yield f"{listed('ERRORS IN FORMULAS', record.errors)}."
    if record.nonfinite:
        yield f"NOT FINITE: the run had {record.nonfinite[0].made}, in {record.nonfinite[0].op}."
    if record.keep_calls:
        yield "PROGRAM'S TENSORS: its kept calls and reproducers may hold weights and data."
    if record.device.evidence != "hardware":
        label = record.device.evidence.replace("real runtime, no hardware", "on the host")
        yield f"{label.upper()}: the result does not vouch for any hardware."


def _footer(record: Shadowed, out: Path | None) -> Iterator[str]:
    yield tally(record) + (f"; results in {out}" if out else "")
    if record.total("repeats") and not record.every_call:
        yield "Repeats were only counted. --all judges them, as a fault on certain values needs."
    if record.processes:
        yield f"{listed('With the results of', record.processes, _PROCESSES_SHOWN)}."
    for op in (op for op in record.ops if op.wrong_in):
        yield f"{listed(f'{op.name} is wrong in', op.wrong_in or [], _PROCESSES_SHOWN)}."
    names = dict.fromkeys(gap.name for gap in shadows.gaps(record))
    if refused := [name for name in names if name not in record.allow_unjudged]:
        yield f"{listed('Not judged', refused)}."
    if accepted := [name for name in names if name in record.allow_unjudged]:
        yield f"{listed('Accepted without being judged', accepted)}."
    if (on_host := record.other_devices.get(shadows.HOST)) and shadows.HOST not in names:
        yield f"{counted(on_host, 'call')} on cpu, which was not watched."
    if record.errors:
        yield "A formula has an error."
    if record.nonfinite:
        first = record.nonfinite[0]
        yield f"The run had {first.made}, first in {first.op}."
    if record.ending != "finished":
        yield _ENDINGS[record.ending]
    if not record.total("judged"):
        others = " or ".join(f"--device {name}" for name in record.other_devices)
        yield f"Nothing was judged.{f' To watch what it used: {others}' if others else ''}"
        if record.device.emulated:
            yield f'A program uses this device as torch.device("{record.device.type}").'
    kept, scripts = (sum(bool(getattr(op, n)) for op in record.ops) for n in ("kept", "reproducer"))
    if record.keep_calls and out and (kept or scripts):
        yield (
            f"{out} holds the program's own tensors, which may be weights and data, in "
            f"{counted(kept, 'kept call')} and {counted(scripts, 'reproducer')}."
        )
    if record.device.emulated:
        yield "This device is emulated, so the result says nothing about hardware."


def _verdict(record: Shadowed) -> str:
    wrong, imprecise = (len(record.having(status)) for status in ("wrong", "imprecise"))
    if wrong:
        return f"{counted(wrong, 'op').upper()} WRONG"
    if shadows.exit_code(record) == Exit.INCOMPLETE:
        return "INCOMPLETE"
    return "NO JUDGED OP IS WRONG" + (f", {imprecise} IMPRECISE" if imprecise else "")


def finding_lines(record: Shadowed, out: Path | None) -> list[str]:
    def by_share(status: CallStatus) -> list[tuple[float, OpResult]]:
        shares = [(op.worst.share, op) for op in record.having(status) if op.worst]
        return sorted(shares, key=lambda each: -each[0])

    def findings(status: CallStatus) -> list[str]:
        """The largest error first, since a share of a tight limit may be of no consequence."""
        ops = sorted((op for _, op in by_share(status)), key=_relative_error, reverse=True)
        lines = [
            line for number, op in enumerate(ops, 1) for line in _finding(number, op, record, out)
        ]
        return lines + _TF32_ADVICE * any(op.worst and op.worst.shortcut == TF32 for op in ops)

    # Margins under an incomplete verdict would read like a pass.
    is_incomplete = shadows.exit_code(record) == Exit.INCOMPLETE
    closest = [] if is_incomplete else by_share("right")[:_MARGINS_SHOWN]
    accepted = [gap for gap in shadows.gaps(record) if gap.name in record.allow_unjudged]
    sections = {
        "Not judged": list(_open_gaps(record)),
        "Errors in formulas": [f"  {error}" for error in record.errors],
        "Accepted without being judged": list(_gaps(accepted)),
        "Closest to a limit (share of it used)": [f"  {s:4.0%}  {op.name}" for s, op in closest],
        "Imprecise: a legal result, but outside the precise limit": findings("imprecise"),
        "NaN or infinity, earliest first": list(_nonfinite(record)),
        "Wrong": findings("wrong"),
    }
    return [line for title, body in sections.items() if body for line in ("", title, *body)]


def render(record: Shadowed, out: Path | None) -> str:
    """`out` is the folder in which the record is stored, if it is."""
    lines = finding_lines(record, out)
    verdict = highlighted(_verdict(record), good=not shadows.exit_code(record))
    device = printable(f"{record.device.name} [{record.device.target}]")
    rank = f", rank {record.rank.index} of {record.rank.world_size}" if record.rank else ""
    footer = as_lines(_footer(record, out))
    return f"{as_lines(lines)}\n\nVerdict: {verdict} on {device}{rank}\n{footer}"
