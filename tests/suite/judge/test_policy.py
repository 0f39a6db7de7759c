"""The core's policy refuses small faults, and passes over no call in silence."""

import math

import pytest
import torch

from greenproof.capture.call import HOST, Call
from greenproof.capture.recording import Recording
from greenproof.diagnose.search import search
from greenproof.judge import CORE, DEFAULT, KEEPS_SUBNORMALS, judge
from greenproof.limits.formulas.products import linear_backward
from greenproof.limits.registry import Trait, has, has_formula
from greenproof.numerics import tf32
from greenproof.records import manifest, specification
from greenproof.sweeps.core import axes
from greenproof.sweeps.core.axes import Recipe
from greenproof.sweeps.core.building import build_call
from greenproof.sweeps.core.table import ROWS
from greenproof.sweeps.draws import Draw

aten = torch.ops.aten


def judged(call, outputs, policy=CORE):
    return judge(Recording(call, outputs), policy)


@pytest.mark.parametrize(
    "row",
    [row for row in ROWS if not has(row.op, Trait.ALLOCATES)],
    ids=lambda r: r.name,
)
def test_each_op_is_refused_with_12_bits_or_one_wrong_element(row):
    case = Recipe(row.builds[0], row.sizes.typical[0])
    call = build_call(row, case, Draw(case.shape, "normal", torch.Generator().manual_seed(1)))
    call = call.map(torch.Tensor.contiguous, HOST)
    is_whole = call.name == "linear_backward"
    first, *rest = linear_backward(*call.args) if is_whole else call.map(torch.clone, HOST).run()
    assert judged(call, [first, *rest]).status == "right"
    wrong = first.contiguous().clone()
    wrong.view(-1)[-1] = (
        ~wrong.view(-1)[-1] if wrong.dtype == torch.bool else wrong.view(-1)[-1] + 1
    )
    assert not judged(call, [wrong, *rest]).measurement.within
    if first.is_floating_point() and first.any():
        assert not judged(call, [first * (1 + 2**-13), *rest]).measurement.within


def test_integers_are_compared_as_integers():
    call = Call(torch.ops.aten.clone.default, (torch.tensor([3, 2**61 + 1]),))
    assert judged(call, [call.args[0].clone()]).measurement.within
    found = judged(call, [torch.tensor([3, 2**61])]).measurement
    assert (found.within, f"[1] is {2**61}, expected {2**61 + 1}" in found.detail) == (False, True)


def test_every_op_with_a_gradient_mask_is_swept_with_every_mask():
    masked = {row.name for row in ROWS if "output_mask" in str(row.op._schema)}
    listed = manifest.load(specification.VERSION).of_profile("quick")
    assert {name for name in masked if f"ops.accuracy[{name}-masks]" in listed} == masked != set()
    assert len({case.output_mask for case in axes.by_mask(ROWS[0], 0)}) == 7


def test_the_shadow_judges_a_call_or_says_why_not():
    x = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))

    def work():
        with tf32.switched_on_through("allow_tf32"):
            x @ x
        x.erf(), torch.geqrf(x), torch.tensor([math.inf]).exp()

    assert search(work, HOST).coverage.not_judged == {
        ("geqrf", "no formula for aten::geqrf"),
        ("exp", "an input was not finite"),
    }
    for product in (
        lambda: torch.addmm(x, x, x, beta=0.3, alpha=-70),
        lambda: torch.mm(x, x, out=x.new_zeros(4, 4)),
    ):
        seen = search(product, HOST)
        assert (seen.coverage.not_judged, 0 < seen.closest.measurement.share <= 1) == (set(), True)


def test_a_comparison_may_take_a_subnormal_for_zero_and_nothing_larger():
    call = Call(torch.ops.aten.eq.Tensor, (torch.zeros(2), torch.tensor([1e-45, 2e-38])))
    flushed, wrong = torch.tensor([True, False]), torch.tensor([True, True])
    assert judged(call, [flushed]).measurement.within
    sign = Call(aten.sgn.default, call.args[1:])
    found = (judged(sign, [torch.tensor([0.0, 1])], each) for each in (CORE, KEEPS_SUBNORMALS))
    assert [each.status for each in found] == ["right", "wrong"]
    assert not judged(call, [wrong]).measurement.within


def test_what_is_imprecise_elsewhere_is_wrong_in_the_core():
    call = Call(aten.exp.default, (torch.randn(99),))
    outputs = [call.run()[0] * (1 + 20 * 2.0**-24)]  # 10 to 20 ULP
    assert [judged(call, outputs, each).status for each in (DEFAULT, CORE)] == [
        "imprecise",
        "wrong",
    ]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_core_admits_a_split_sum_and_a_sigmoid_in_16_bit_steps(dtype):
    a, b, x = (torch.randn(64, 64).to(dtype) for _ in range(3))
    halves = a[:, :32] @ b[:32] + a[:, 32:] @ b[32:]
    for call, y in (
        (Call(aten.mm.default, (a, b)), halves),
        (Call(aten.silu.default, (x,)), x / (1 + (-x).exp())),
    ):
        assert [judged(call, [each]).status for each in (y, y * 1.25)] == ["right", "wrong"]


def test_only_requirement_1_7_refuses_a_flushed_result():
    call = Call(aten.mul.Tensor, (torch.full((3,), 2e-38), 0.25))
    found = [judged(call, [torch.zeros(3)], each).measurement for each in (CORE, KEEPS_SUBNORMALS)]
    assert [each.within for each in found] == [True, False]


def test_the_cores_limits_rest_on_no_decomposition_of_torchs():
    """Those change between releases, and the fingerprint must not."""
    rounding = (row.op for row in ROWS if not has(row.op, Trait.MOVES | Trait.SELECTS))
    without = {str(op).split(".")[1] for op in rounding if not has_formula(op)}
    assert {name for name in without if not name.startswith("_foreach_")} == {"all"}
