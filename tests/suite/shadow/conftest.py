import pytest
import torch

from greenproof.records import shadows
from greenproof.shadow import Shadow

PLANTING = """
import numpy, torch

aten = torch.library.Library("aten", "IMPL")

def plant(op):
    def kernel(x):
        right = torch.from_numpy(getattr(numpy, op)(x.detach().numpy()))
        return right * 1.01 if x.dtype == torch.float32 else right
    aten.impl(op, kernel, "CPU")
"""


@pytest.fixture
def shadowed():
    def run(work, **options):
        torch.compiler.reset()
        with Shadow("cpu", **options) as seen:
            work()
        return seen

    return run


@pytest.fixture
def write_planting(shell):
    """Writes the module with which a program plants a fault in the host's kernels."""
    return lambda code="": shell.write("planting.py", PLANTING + code)


@pytest.fixture
def gaps_of():
    x = torch.linspace(-1, 1, 16).view(4, 4)

    def gaps_of(work, **options):
        with Shadow("cpu", **options) as seen:
            x + 1
            work()
        return {gap.name for gap in shadows.gaps(seen.result)}, seen

    return gaps_of
