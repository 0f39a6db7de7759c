"""A shadowed program's result, as `shadow` and `show` print it."""

from collections.abc import Iterator
from pathlib import Path

from greenproof.records import shadows
from greenproof.records.runs import UNBOUNDED
from greenproof.records.shadows import NonFinite, OpResult, Origin, Shadowed
from greenproof.support.errors import Exit
from greenproof.support.text import as_lines, counted, highlighted, printable

_MARGINS_SHOWN = 3
_NONFINITE_SHOWN = 3
_ENDINGS = {
    "running": "The program had not ended when this was stored.",
    "failed": "The program failed.",
    "crashed": "The program's process died, and its last calls may be missing here.",
    "interrupted": "The program was interrupted.",
}


def _place(origin: Origin) -> str:
    lines = ", through ".join(filter(None, (origin.source, origin.library)))
    parts = [origin.module and f"in {origin.module}", lines and f"at {lines}"]
    start = "the backward pass of a call" if origin.backward else "called"
    return " ".join(filter(None, [start, *parts])) if any(parts) else "called outside Python"


def _finding(number: int, op: OpResult, out: Path | None) -> Iterator[str]:
    assert op.worst
    worst, limit = op.worst, "legal" if op.status == "wrong" else "precise"
    size = (
        "" if worst.share == UNBOUNDED else f", by up to {worst.share:,.3g} times its {limit} limit"
    )
    count = op.wrong if op.status == "wrong" else op.imprecise
    yield f"  {number}. {op.name}: {count:,} of {counted(op.judged, 'judged call')}{size}"
    yield f"     {worst.detail}"
    if worst.arguments:
        yield f"     with {worst.arguments}"
    if worst.replayed_with:
        yield f"     seen when the call was run again on {worst.replayed_with} operands"
    if worst.where:
        yield f"     outside the limit: {worst.where}"
    yield f"     {_place(worst.origin)}"
    if op.reproducer and out:
        yield f"     reproducer: {out / op.reproducer.script}"
        yield f"       {op.reproducer.call}; wrong: {op.reproducer.where}"
    elif op.status == "wrong" and out:
        yield "     no reproducer showed it in a fresh process"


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
            f"The device is wrong: the true result is finite and fits {event.dtype}. Report it to "
            "the vendor, and until it is fixed run this op in another type or on the CPU."
        )
    return "This call could not be judged, so the cause is not known."


def _nonfinite(record: Shadowed) -> Iterator[str]:
    for number, event in enumerate(record.nonfinite[:_NONFINITE_SHOWN], start=1):
        yield f"  {number}. {event.op} made {event.made}: {event.call}"
        yield f"     {_place(event.origin)}"
        yield f"     {_explanation(event)}"
    if (more := len(record.nonfinite) - _NONFINITE_SHOWN) > 0:
        yield f"  and {more} more in {shadows.FILE}"


def _not_judged(record: Shadowed) -> Iterator[str]:
    for op in sorted(record.ops, key=lambda op: -op.skipped):
        for reason, count in op.reasons.items():
            yield f"  {op.name}, {count:,} of {counted(op.calls, 'call')}: {reason}"
    for region in record.compiled:
        yield f"  the compiled region {region}, whenever it ran: its fused kernels are not seen"
    for device, count in record.other_devices.items():
        yield f"  {counted(count, 'call')} on {device}, which was not watched"


def _verdict(record: Shadowed) -> str:
    wrong, imprecise = (len(record.having(status)) for status in ("wrong", "imprecise"))
    if wrong:
        return f"{counted(wrong, 'op').upper()} WRONG"
    if shadows.exit_code(record) == Exit.INCOMPLETE:
        return "INCOMPLETE"
    return "NO JUDGED OP IS WRONG" + (f", {imprecise} IMPRECISE" if imprecise else "")


def render(record: Shadowed, out: Path | None) -> str:
    """`out` is the folder in which the record is stored, if it is."""

    def by_share(ops: list[OpResult]) -> list[tuple[float, OpResult]]:
        shares = [(op.worst.share, op) for op in ops if op.worst]
        return sorted(shares, key=lambda each: -each[0])

    def findings(status: shadows.Status) -> list[str]:
        ranked = enumerate(by_share(record.having(status)), start=1)
        return [line for number, (_, op) in ranked for line in _finding(number, op, out)]

    closest = by_share(record.having("right"))[:_MARGINS_SHOWN]
    # What matters most comes last, where the eye lands.
    sections = {
        "Closest to a limit (share of it used)": [f"  {s:4.0%}  {op.name}" for s, op in closest],
        "Not judged": list(_not_judged(record)),
        "Imprecise: a legal result, but outside the precise limit": findings("imprecise"),
        "NaN or infinity from finite inputs, earliest first": list(_nonfinite(record)),
        "Wrong": findings("wrong"),
    }
    lines = [line for title, body in sections.items() if body for line in ("", title, *body)]
    judged, repeats, skipped, in_part = map(
        record.total, ("judged", "repeats", "skipped", "in_part")
    )
    calls, ops = counted(record.total("calls"), "call"), counted(len(record.ops), "op")
    partly, place = (
        f" ({in_part:,} on a part)" if in_part else "",
        f"; results in {out}" if out else "",
    )
    tally = [
        f"{calls} of {ops} in {record.seconds:.0f} s: {judged:,} judged{partly}, "
        f"{counted(repeats, 'repeat')} of those, {skipped:,} skipped{place}"
    ]
    if record.ending != "finished":
        tally.append(_ENDINGS[record.ending])
    if not judged:
        others = " or ".join(f"--device {name}" for name in record.other_devices)
        tally.append(f"Nothing was judged.{f' To watch what it used: {others}' if others else ''}")
    if record.device.emulated:
        tally.append("This device is emulated, so the result says nothing about hardware.")
    verdict = highlighted(_verdict(record), good=not shadows.exit_code(record))
    device = printable(f"{record.device.name} [{record.device.target}]")
    return f"{as_lines(lines)}\n\nVerdict: {verdict} on {device}\n{as_lines(tally)}"
