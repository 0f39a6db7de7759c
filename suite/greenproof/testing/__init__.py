"""Tests a kernel against ordinary PyTorch, with no tolerance to choose.

    @pytest.mark.parametrize("draw", awkward_inputs("cuda"))
    def test_softmax(draw):
        assert_correct(my_softmax, lambda x: x.softmax(-1), draw(draw.rows, draw.columns))

docs/kernels.md is the manual.
"""

from greenproof.testing.assertions import assert_correct, assert_result
from greenproof.testing.inputs import Inputs, awkward_inputs

__all__ = ["Inputs", "assert_correct", "assert_result", "awkward_inputs"]
