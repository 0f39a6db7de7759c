"""The one runner, on a recorder and operands that stand in for a faulty device's."""

import pytest
import torch

from greenfit.devices import vendor_of
from greenproof.capture.call import HOST, Call
from greenproof.capture.dispatch import Watcher, proceed
from greenproof.capture.recorder import Recorder
from greenproof.judge import CORE, DEFAULT, UNSETTLED
from greenproof.sweeps.case import Case
from greenproof.sweeps.core import building
from greenproof.sweeps.core.axes import Recipe
from greenproof.sweeps.core.table import ROWS
from greenproof.sweeps.draws import Draw
from greenproof.sweeps.placement import Placement
from greenproof.sweeps.runner import Sweep

[NEG] = (row for row in ROWS if row.name == "neg")


class Faulty(Watcher):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.calls = fault, 0

    def handle(self, call):
        result = proceed(call)
        if call.name == "neg":
            self.calls += 1
            self.fault(self.calls, call.args[0], result)
        return result


def test_a_gross_miss_that_no_replay_settles_is_an_error():
    class Stalled(Recorder):
        def of(self, before, outputs, side_effect=None):
            return super().of(before, [0 * y for y in outputs], side_effect)

        def replay(self, before):
            raise RuntimeError("out of memory")

    draw, x = Draw((4096,), "normal", torch.Generator()), torch.rand(4096).bfloat16()
    case = Case(Placement(Call(torch.ops.aten.sum.default, (x,)), draw, ["contiguous"]), draw)
    sweep = Sweep(Stalled(HOST, vendor_of(HOST)), DEFAULT).run([case])
    assert (sweep.error.op, UNSETTLED in str(sweep.error)) == ("sum", True)


def crash_first(number, x, y):
    if number == 1:
        raise RuntimeError("launch failure")
    y.add_(1)


@pytest.mark.parametrize(
    ("recipe", "fault", "detail"),
    [
        ({}, lambda n, x, y: x.add_(1), "changed an input"),
        ({"repeats": 9}, lambda n, x, y: y.add_(n == 5), "call 5)"),
        ({"form": "inplace"}, lambda n, x, y: x.resize_(7), "has shape [7]"),
        (
            {"form": "inplace", "layouts": ("offset",)},
            lambda n, x, y: x._base[0].zero_(),
            "outside",
        ),
        ({}, crash_first, "expected"),
    ],
)
def test_a_fault_is_found_and_no_error_hides_it(recorder, recipe, fault, detail):
    cases = [*building.cases(NEG, [Recipe(NEG.builds[0], (5, 7), **recipe)] * 2, seed=0)]
    with torch.no_grad(), Faulty(fault):
        sweep = Sweep(recorder, CORE).run(cases)
    assert (sweep.worst.judgement.status, detail in sweep.worst.measurement.detail) == (
        "wrong",
        True,
    )
    assert (sweep.error is not None) == (fault is crash_first)
