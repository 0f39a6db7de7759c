"""Hundreds of calls at a real size, for a race between blocks that is seldom lost.

The operands hold −1, 0 and 1. So each sum is exact in any order, and a lost part of it shows.
"""

from dataclasses import replace

from greenproof.capture.recorder import Recorder
from greenproof.judge import DEFAULT
from greenproof.sweeps.ops.axes import Cases
from greenproof.sweeps.ops.table import ENTRIES
from greenproof.sweeps.runner import Sweep

CALLS = 1000
_LONG, _ROWS = (2**23 + 2**18,), (1024, 8448)

SHAPES = {
    **dict.fromkeys(("sum", "mean", "max", "linalg_vector_norm", "cumsum"), _LONG),
    **dict.fromkeys(("sum.dim_IntList", "_softmax", "native_layer_norm"), _ROWS),
    "dot": (1, *_LONG, 1),
    "mm": (32, 2**17, 32),  # which libraries split along the inner axis
    "native_batch_norm": (32, 16, 128, 128),
}


def sweep(name: str, type_name: str, recorder: Recorder, seed: int) -> Sweep:
    cases = Cases(ENTRIES[name], type_name, seed, full=True, lacking=set())
    case = cases.plainest(SHAPES[name], learns=False, values="signs")
    assert case
    return Sweep(recorder, DEFAULT).run([replace(case, repeats=CALLS, is_usual=True)])
