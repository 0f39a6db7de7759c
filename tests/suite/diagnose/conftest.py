from functools import partial

import pytest

from greenproof.limits.schema import tensors_in


@pytest.fixture
def scaled(replaced):
    def kernel(factor, op, *args, **kwargs):
        tensors_in(result := op(*args, **kwargs))[0].mul_(factor)
        return result

    return lambda name, factor: replaced(name, partial(kernel, factor))
