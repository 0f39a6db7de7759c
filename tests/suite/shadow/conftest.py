import pytest
import torch

from greenproof.shadow import Shadow


@pytest.fixture
def shadowed():
    def run(work, **options):
        torch.compiler.reset()
        with Shadow("cpu", **options) as seen:
            work()
        return seen

    return run
