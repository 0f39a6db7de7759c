"""The smallest relative fault that is called wrong, for each op that rounds: nox -s sensitivity.

Each op's plainest case runs on the CPU at a small and at a real size, forward and backward. Its
first output is then scaled up and down, in its replays too, and judged as the shadow would.
"""

import argparse
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product
from math import log, prod
from pathlib import Path
from typing import get_args

import torch

from greenfit.devices import vendor_of
from greenproof.capture.call import HOST, Call
from greenproof.capture.recorder import Recorder, RecordingMode
from greenproof.capture.recording import Recording
from greenproof.diagnose import replay
from greenproof.judge import DEFAULT, Judgement, expectation, judge
from greenproof.limits.schema import tensors_in
from greenproof.records import provenance, sensitivity
from greenproof.records.sensitivity import FAULTS, OpSensitivity, Sensitivity, Size
from greenproof.support import files
from greenproof.support.text import aligned, say
from greenproof.sweeps.draws import Shape
from greenproof.sweeps.ops.axes import Cases
from greenproof.sweeps.ops.entry import Entry
from greenproof.sweeps.ops.table import ENTRIES

_POLICY = DEFAULT.sampling(2**14)
_RECORDER = Recorder(HOST, vendor_of(HOST))
_REAL = 2**18  # elements, where an entry names no real size


def _shapes(entry: Entry, size: Size) -> list[Shape]:
    """The most fitting first, since an op may refuse some."""
    shapes = entry.shapes
    if size == "small":
        return [*shapes.usual]
    larger = [*shapes.full, *shapes.large]
    larger.sort(key=lambda shape: (min([1, *shape][-2:]) < 16, abs(log(prod(shape) / _REAL))))
    return [*shapes.real, *larger]


def _recordings(entry: Entry, type_name: str, size: Size) -> list[Recording]:
    cases = Cases(entry, type_name, 0, full=False, lacking=set())
    for shape in _shapes(entry, size):
        if case := cases.plainest(shape, learns=True):
            call = case.call_on(case.placement.upload(HOST), HOST)
            try:
                with RecordingMode(_RECORDER) as mode:
                    outputs = tensors_in(call.run())
                case.backward(call, outputs, HOST, mode)
            except (RuntimeError, ValueError):  # the host lacks this op or type
                return []
            return [*mode.recordings]
    return []


def _with_a_fault(recording: Recording, factor: float) -> Judgement:
    def judged(healthy: Recording) -> Judgement:
        first, *others = healthy.outputs
        scaled = first if first is None else (first.double() * factor).to(first.dtype)
        return judge(replace(healthy, outputs=[scaled, *others]), _POLICY)

    def again(call: Call) -> Judgement:
        return judged(_RECORDER.replay(call))

    if (found := judged(recording)).status == "wrong":
        return found
    return replay.worst(found, again, torch.Generator().manual_seed(0))[1]


def _reason(miss: Judgement) -> str:
    if miss.status == "imprecise":
        return f"It is called imprecise, as {miss.shortcut} would explain it"
    return "Rounding would explain it" if miss.status == "right" else f"Not judged: {miss.reason}"


def _smallest(recording: Recording, type_name: str, size: Size) -> OpSensitivity:
    found = OpSensitivity(recording.call.name, type_name, size)
    for fault in FAULTS[type_name]:
        tried = (_with_a_fault(recording, factor) for factor in (1 + fault, 1 - fault))
        if not (miss := next((each for each in tried if each.status != "wrong"), None)):
            return replace(found, smallest=fault)
        found = replace(found, reason=_reason(miss))
    return found


def _can_be_scaled(recording: Recording, type_name: str) -> bool:
    call, first = recording.call, next(iter(recording.outputs), None)
    if first is None or first.dtype != getattr(torch, type_name) or call.is_random:
        return False
    return bool(first.nan_to_num(0, 0, 0).any()) and not expectation.is_exact(call, [first])


def _of_each_op(type_name: str, size: Size, names: list[str]) -> Iterator[OpSensitivity]:
    """An op that another's backward pass calls is measured in its own entry, if it has one."""
    left_to_their_own, done = {entry.base_name for entry in ENTRIES.values()}, set[str]()
    for entry in ENTRIES.values():
        own_type = next((each for each in (type_name, "float8") if each in entry.types), None)
        if own_type and entry.base_name not in done and (not names or entry.base_name in names):
            for recording in _recordings(entry, own_type, size):
                name = recording.call.name
                is_due = name == entry.base_name or name not in left_to_their_own
                if is_due and name not in done and _can_be_scaled(recording, type_name):
                    done.add(name)
                    yield _smallest(recording, type_name, size)


def _measure(type_name: str, size: Size, names: list[str]) -> list[OpSensitivity]:
    torch.set_num_threads(1)
    return list(_of_each_op(type_name, size, names))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--sizes", nargs="+", choices=get_args(Size), default=get_args(Size))
    parser.add_argument("--ops", nargs="+", default=[], help="default: all")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--out", type=Path, help=f"the folder for {sensitivity.FILE}")
    arguments = parser.parse_args()
    parts = list(product(arguments.types, arguments.sizes))
    if arguments.out and (arguments.ops or len(set(parts)) < len(FAULTS) * len(get_args(Size))):
        parser.error("only a whole measurement is stored. Leave out --out, or the other options.")
    with ProcessPoolExecutor(arguments.jobs) as pool:
        running = [pool.submit(_measure, *part, arguments.ops) for part in parts]
        found = [op for each in running for op in each.result()]
    for each in found:
        if each.reason:
            smallest = sensitivity.percent(each.smallest)
            say(f"{each.op}, {each.type}, {each.size}: {smallest}. {each.reason}.")
    say("\n".join(aligned(sensitivity.summary(found))))
    if arguments.out:
        stored = Sensitivity(
            suite=provenance.suite(), torch=torch.__version__, date=provenance.now(), ops=found
        )
        files.write_atomically(arguments.out / sensitivity.FILE, files.to_json(stored))


if __name__ == "__main__":
    main()
