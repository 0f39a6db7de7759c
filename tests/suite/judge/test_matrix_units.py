"""Real matrix units truncate, and that is healthy. They are simulated here."""

from pathlib import Path

import pytest
import torch

from greenproof.capture.call import Call
from greenproof.capture.recording import Recording
from greenproof.diagnose import replay
from greenproof.judge import judge
from greenproof.limits.arithmetic import Conventions
from greenproof.limits.budgets import TF32_U

from .matrix_units import BF16, F8, F32, UNITS, accumulators

aten = torch.ops.aten
KINDS = [(name, dtype) for name, units in UNITS.items() for dtype in units]


def status(name, dtype, a, b, factor=1):
    """After replays, as in the shadow."""

    def run(call):
        y = accumulators(UNITS[name][dtype], *call.args[:2]) * factor
        y = y.to(BF16 if dtype == F8 else dtype)
        return judge(Recording(call, [y], Conventions(TF32_U * (dtype == F32))))

    a, b, one = a.to(dtype), b.to(dtype), torch.ones(())
    scaled = Call(aten._scaled_mm.default, (a, b, one, one, None, None, BF16))
    real = run(scaled if dtype == F8 else Call(aten.mm.default, (a, b)))
    generator = torch.Generator().manual_seed(0)
    return real.status if real.status == "wrong" else replay.worst(real, run, generator)[1].status


@pytest.mark.parametrize("draw", [torch.randn, torch.rand, torch.ones])
@pytest.mark.parametrize(("name", "dtype"), KINDS)
def test_a_long_product_is_never_wrong(name, dtype, draw):
    assert status(name, dtype, draw(4, 2048) / 3, draw(2048, 4)) in ("right", "imprecise")


@pytest.mark.parametrize(("name", "dtype"), KINDS)
def test_but_one_that_is_3_percent_short_is(name, dtype):
    assert status(name, dtype, torch.rand(8, 1024), torch.rand(1024, 8), 0.97) == "wrong"


@pytest.mark.suites
@pytest.mark.parametrize("name", UNITS)
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "options", [("--suite", "ops", "-k", "products or _scaled_mm"), ("--suite", "models")]
)
def test_no_check_fails_on_them(shell, name, seed, options):
    shell.seconds, path = 3600, shell.python_path(Path(__file__).parent)
    words = "--device", "sim-cuda", "--import", "matrix_units", "--seed", seed, *options
    done = shell("run", *words, UNIT=name, PYTHONPATH=path)
    assert done.checks("pass")
    assert done.checks("fail") + done.checks("error") == []
