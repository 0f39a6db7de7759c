"""The smallest relative fault that is called wrong, for each op that rounds: nox -s sensitivity.

Each op's plainest case runs on the CPU at a small and at a large size, forward and backward. Its
float outputs are then scaled up and down, in its replays too, and judged as the shadow would.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from math import prod

import torch

from greenfit.devices import vendor_of
from greenproof.capture.call import HOST, Call
from greenproof.capture.recorder import Recorder, RecordingMode
from greenproof.capture.recording import Recording
from greenproof.diagnose import replay
from greenproof.judge import DEFAULT, Judgement, expectation, judge
from greenproof.limits.schema import tensors_in
from greenproof.support.text import aligned, say
from greenproof.sweeps.ops.axes import Cases
from greenproof.sweeps.ops.entry import Entry
from greenproof.sweeps.ops.table import ENTRIES

# The faults that are tried. The first is the aim for most ops, and the third that for all.
FAULTS = {
    "bfloat16": (0.02, 0.05, 0.1, 0.5),
    "float16": (0.003, 0.01, 0.02, 0.5),
    "float32": (0.0001, 0.0003, 0.001, 0.5),
}
_SIZES = "small", "large"
_POLICY = DEFAULT.sampling(2**14)
_RECORDER = Recorder(HOST, vendor_of(HOST))


def _recordings(entry: Entry, type_name: str, size: str) -> Iterator[Recording]:
    cases = Cases(entry, type_name, 0, full=False, lacking=set())
    shapes = list(cases.axes["shape"])
    largest_first = sorted(entry.shapes.large, key=lambda shape: (min(shape) < 16, -prod(shape)))
    choice = dict.fromkeys(cases.axes, 0) | {"gradients": min(1, len(cases.axes["gradients"]) - 1)}
    for shape in entry.shapes.usual if size == "small" else largest_first:
        if case := cases.build(choice | {"shape": shapes.index(shape)}):
            call = case.call_on(case.placement.upload(HOST), HOST)
            try:
                with RecordingMode(_RECORDER) as mode:
                    outputs = tensors_in(call.run())
                case.backward(call, outputs, HOST, mode)
            except RuntimeError:  # the host lacks this type
                return
            yield from mode.recordings
            return


def _is_caught(recording: Recording, factor: float) -> bool:
    def judged(healthy: Recording) -> Judgement:
        first, *others = healthy.outputs
        scaled = first if first is None else (first.double() * factor).to(first.dtype)
        return judge(replace(healthy, outputs=[scaled, *others]), _POLICY)

    def again(call: Call) -> Judgement:
        return judged(_RECORDER.replay(call))

    if (found := judged(recording)).status != "wrong":
        found = replay.worst(found, again, torch.Generator().manual_seed(0))[1]
    return found.status == "wrong"


def _can_be_scaled(recording: Recording, type_name: str) -> bool:
    call, first = recording.call, next(iter(recording.outputs), None)
    if first is None or first.dtype != getattr(torch, type_name) or call.is_random:
        return False
    return bool(first.nan_to_num(0, 0, 0).any()) and not expectation.is_exact(call, [first])


def smallest_faults(type_name: str, size: str, names: list[str]) -> dict[str, float]:
    """By op. 1 stands for one that misses them all."""
    found: dict[str, float] = {}
    for entry in ENTRIES.values():
        if type_name in entry.types and (not names or entry.base_name in names):
            for recording in _recordings(entry, type_name, size):
                if recording.call.name not in found and _can_be_scaled(recording, type_name):
                    caught = (
                        fault
                        for fault in FAULTS[type_name]
                        if _is_caught(recording, 1 + fault) and _is_caught(recording, 1 - fault)
                    )
                    found[recording.call.name] = next(caught, 1)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--sizes", nargs="+", choices=_SIZES, default=_SIZES)
    parser.add_argument("--ops", nargs="+", default=[], help="default: all")
    arguments = parser.parse_args()
    for type_name in arguments.types:
        for size in arguments.sizes:
            found = smallest_faults(type_name, size, arguments.ops)
            rows = []
            for fault in (*FAULTS[type_name], 1):
                names = sorted(name for name, smallest in found.items() if smallest == fault)
                listed = "" if fault == FAULTS[type_name][0] else " ".join(names)
                rows += [["none" if fault == 1 else f"{fault:.2%}", str(len(names)), listed]]
            say(f"{type_name}, {size}: {len(found)} ops, by the smallest fault that was caught")
            say("\n".join(f"  {line}" for line in aligned(rows, right=[0, 1])))


if __name__ == "__main__":
    main()
