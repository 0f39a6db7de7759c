"""What the judge makes of types, ties, missing outputs, overflow and NaN."""

import math

import pytest
import torch
from torch.nn import functional as f

from greenproof.capture.call import Call
from greenproof.capture.recording import Recording
from greenproof.judge import VACUOUS, judge

aten = torch.ops.aten


def test_the_type_of_a_result_is_the_ops_own(status):
    call = Call(aten.div.Tensor, (torch.arange(5), 2))
    assert status(call, torch.arange(5) / 2) == "right"
    assert status(call, (torch.arange(5) / 2).half()) == "wrong"


def test_an_exact_op_may_take_a_subnormal_for_zero_and_nothing_larger(status):
    x = torch.tensor([1e-45, 2e-38])
    for op in aten.sign.default, aten.logical_not.default:
        flushed, zeroed = op(x * torch.tensor([0, 1])), op(x * 0)
        assert [status(Call(op, (x,)), y) for y in (flushed, zeroed)] == ["imprecise", "wrong"]


def test_a_reduction_that_promotes_integers_may_round(status):
    call = Call(aten.logsumexp.default, (torch.arange(7), [0]))
    near = torch.arange(7.0).logsumexp(0).nextafter(torch.tensor(9.0))
    assert [status(call, y) for y in (near, near * 1.0001)] == ["right", "wrong"]


@pytest.mark.parametrize("op", [aten.atan2.default, aten.pow.Tensor_Tensor])
def test_a_tiny_operand_may_be_rounded_to_zero_where_the_result_jumps(op):
    x, tiny = torch.linspace(1, 2, 64).view(16, 4).half(), torch.tensor(1e-8)
    x[0] = 0
    operands = (tiny, -x + 0) if op is aten.atan2.default else (x, tiny)
    found = judge(Recording(Call(op, operands), [op(*(each.half() for each in operands))]))
    assert found.measurement.within


def test_an_exponent_may_be_rounded_to_zero(status):
    base = torch.tensor([0.0, 2, 3, 4], dtype=torch.float16)
    calls = [Call(aten.pow.Tensor_Tensor, (base, torch.tensor(each))) for each in (-1e-9, -1e-4)]
    assert [status(call, torch.ones_like(base)) for call in calls] == ["right", "wrong"]


@pytest.mark.parametrize("reduction", [0, 1, 2])
def test_the_labels_of_a_margin_loss_end_at_the_first_negative_one(status, reduction):
    x, labels = torch.linspace(-1, 1, 8).view(2, 4), torch.tensor([[1, 2, -1, 0], [3, -1, -1, -1]])
    call = Call(aten.multilabel_margin_loss_forward.default, (x, labels, reduction))
    loss, is_a_label = call.run()
    assert [status(call, loss * n, is_a_label) for n in (1, 1.01)] == ["right", "wrong"]


def test_integers_are_exact(status):
    call = Call(aten.add.Tensor, (torch.tensor([2**61 + 1]), 2))
    assert [status(call, torch.tensor([2**61 + n])) for n in (3, 2)] == ["right", "wrong"]


X = torch.tensor([1.0, 3.0, 3.0, 2.0])


@pytest.mark.parametrize(
    ("call", "outputs", "expected"),
    [
        (Call(aten.argmax.default, (X,)), [2], "right"),
        (Call(aten.argmax.default, (X,)), [3], "wrong"),
        (Call(aten.argmax.default, (X,)), [7], "wrong"),
        (Call(aten.gt.Scalar, (X, 3 - 1e-9)), [[False, True, True, False]], "right"),
        (Call(aten.gt.Scalar, (X, 3.0)), [[False, True, True, False]], "wrong"),
        (Call(aten.max.dim, (X, 0)), [3.0, 2], "right"),
        (Call(aten.max.dim, (X, 0)), [2.0, 3], "wrong"),
        (Call(aten.topk.default, (X, 2)), [[3.0, 3.0], [2, 1]], "right"),
        (Call(aten.topk.default, (X, 2)), [[3.0, 3.0], [1, 1]], "wrong"),
        (Call(aten.topk.default, (X, 3)), [[2.0, 3.0, 3.0], [3, 2, 1]], "wrong"),
        (Call(aten.topk.default, (X, 3, 0, True, False)), [[2.0, 3.0, 3.0], [3, 2, 1]], "right"),
        (Call(aten.sort.default, (X,)), [[1.0, 2, 3, 3], [0, 3, 2, 1]], "right"),
        (Call(aten.sort.stable, (X,), {"stable": True}), [[1.0, 2, 3, 3], [0, 3, 2, 1]], "wrong"),
        (Call(aten.scatter.src, (X, 0, torch.tensor([0, 0]), X + 4)), [[5.0, 3, 3, 2]], "right"),
        (Call(aten.scatter.src, (X, 0, torch.tensor([0, 0]), X + 4)), [[5.0, 3, 3, 0]], "wrong"),
    ],
)
def test_a_tie_may_fall_either_way(status, call, outputs, expected):
    assert status(call, *map(torch.tensor, outputs)) == expected


def test_a_pool_may_pick_an_equal_element_only_from_its_own_window(status):
    call = Call(aten.max_pool2d_with_indices.default, (torch.zeros(1, 2, 6), [2, 2]))
    values = torch.zeros(1, 1, 3)
    found = [status(call, values, torch.tensor([[[first, 2, 4]]])) for first in (7, 5)]
    assert found == ["right", "wrong"]


def test_a_limit_as_large_as_the_result_judges_nothing():
    x = torch.tensor([1e4, 1e-3, -1e4])
    found = judge(Recording(Call(aten.sum.default, (x,)), [x.sum()]))
    assert (found.status, found.reason) == ("unjudged", VACUOUS)


def test_overflow_is_right_where_the_type_ends_and_wrong_before(status):
    x = torch.tensor([300.0, 200.0]).half()
    call, inf = Call(aten.mul.Tensor, (x, x)), math.inf
    outputs = [inf, 4e4], [inf, inf], [-inf, 4e4], [6e4, 4e4], [65504, 4e4]
    found = [status(call, torch.tensor(y).half()) for y in outputs]
    assert found == ["right", "wrong", "wrong", "wrong", "imprecise"]


def test_a_mask_excuses_no_nan(status):
    x = torch.tensor([[0.5, -math.inf, 1.0]])
    assert status(Call(aten._softmax.default, (x, 1, False)), x * math.nan) == "wrong"


def test_one_nan_excuses_no_other_and_a_sum_must_carry_it(status):
    x = torch.ones(3, 3).index_fill(0, torch.tensor(0), math.nan)
    assert status(Call(aten._softmax.default, (x, 1, False)), x * math.nan) == "wrong"
    assert status(Call(aten.sum.default, (x,)), torch.tensor(6.0)) == "wrong"
    assert status(Call(aten.relu.default, (x,)), x.nan_to_num()) == "imprecise"


def test_a_gradient_that_was_asked_for_must_be_there(calls_of, status):
    *_, (call, recorded) = calls_of(f.conv1d, torch.randn(1, 2, 5), torch.randn(2, 2, 3))
    assert [status(call, *recorded), status(call, recorded[0], None, None)] == ["right", "wrong"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_overflow_inside_an_op_excuses_only_the_outputs_that_it_reaches(status, dtype):
    x = torch.tensor([[3e30, 1.0], [3.0, 4.0]], dtype=dtype)
    call = Call(aten.linalg_vector_norm.default, (x, 2, [1]))
    outputs = [3e30, 5], [math.inf, 5], [math.inf, 6], [3e30, math.nan]
    found = [status(call, torch.tensor(y, dtype=dtype)) for y in outputs]
    assert found == ["right", "imprecise", "wrong", "wrong"]


def test_any_most_frequent_value_is_a_mode(status):
    call = Call(aten.mode.default, (torch.tensor([1, 1, 2, 2, 3]),))
    found = [status(call, *torch.tensor(pair)) for pair in ([1, 1], [2, 2], [3, 4], [2, 0])]
    assert found == ["right", "right", "wrong", "wrong"]


def test_a_later_output_may_not_choose_a_coarser_type_and_so_a_wider_limit(calls_of, status):
    x, weight = torch.randn(4, 8), torch.randn(8)
    *_, (call, outputs) = calls_of(lambda x, w: f.layer_norm(x, [8], w, w), x, weight)[:2]
    assert status(call, *outputs) == "right"
    assert status(call, outputs[0], outputs[1].half(), outputs[2]) == "wrong"


def test_a_list_must_have_an_output_for_each_tensor(status):
    call = Call(aten._foreach_exp.default, ([torch.ones(2), torch.ones(3)],))
    assert [status(call, *call.run()[:count]) for count in (2, 1)] == ["right", "wrong"]


def test_a_side_effect_is_wrong_unless_nothing_is_known_of_the_op():
    calls = (Call(op.default, (torch.eye(2),)) for op in (aten.exp, aten.linalg_matrix_exp))
    found = [
        judge(Recording(call, call.run(), side_effect="changed its input 0")) for call in calls
    ]
    assert [each.status for each in found] == ["wrong", "unjudged"]


def test_a_scalar_is_rounded_to_the_type_of_a_comparison_in_place(status):
    x, other = torch.tensor([3 * 2.0**-24, 1, 1]).half(), torch.tensor(3.44 * 2**-24).bfloat16()
    outputs = torch.tensor([[0, 1, 1], [1, 1, 1], [1, 1, 0]]).half()
    found = [status(Call(aten.ne_.Tensor, (x, other)), y) for y in outputs]
    assert found == ["right", "right", "wrong"]


def test_a_fast_function_may_lose_a_tiny_result_and_no_other(status):
    calls = (Call(aten.erf.default, (torch.tensor(x).bfloat16(),)) for x in (1e-14, 1e-3))
    assert [status(call, torch.zeros(()).bfloat16()) for call in calls] == ["imprecise", "wrong"]


MASKED = torch.linspace(-2, 2, 24).view(4, 6).index_fill(1, torch.tensor([4, 5]), -math.inf)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (Call(aten._log_softmax.default, (MASKED, -1, False)), "wrong"),
        (Call(aten.logsumexp.default, (MASKED, [0])), "wrong"),
        (Call(aten.add.Tensor, (torch.ones(6), MASKED)), "wrong"),
        (Call(aten.mul.Tensor, (MASKED, 0.125)), "wrong"),
        (Call(aten.addmm.default, (MASKED, torch.ones(4, 3), torch.ones(3, 6))), "wrong"),
        (Call(aten.mul.Tensor, (MASKED, torch.tensor([1, 1, 1, 1, 1e-40, 1e-40]))), "right"),
        (Call(aten.log.default, (MASKED.exp(),)), "imprecise"),
        (Call(aten.div.Scalar_mode, (MASKED, 0.3), {"rounding_mode": "floor"}), "right"),
        (Call(aten.sum.dim_IntList, (MASKED, [0])), "right"),  # as a compensated sum gives it
    ],
    ids=str,
)
def test_nan_stands_for_an_infinity_only_where_reordering_makes_it(status, call, expected):
    [y] = call.run()
    assert (status(call, y), status(call, y.masked_fill(y.isinf(), math.nan))) == (
        "right",
        expected,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sinc_has_a_limit_at_zero(status, dtype):
    call = Call(torch.ops.aten.sinc.default, (x := torch.arange(-2, 3, 0.25, dtype=dtype),))
    assert [status(call, x.sinc().masked_fill(x == 0, y)) for y in (1, 0)] == ["right", "wrong"]
