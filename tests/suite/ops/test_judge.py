"""No op's limit is vacuous, and no call is passed over in silence."""

import math

import pytest
import torch

from greenproof.numerics import tf32
from greenproof.ops import rules, shadow
from greenproof.capture.call import Call
from greenproof.limits.schema import base_name
from greenproof.ops.judge import HOST, judge
from greenproof.records import manifest, specification
from greenproof.sweeps.core import axes
from greenproof.sweeps.core.axes import Recipe
from greenproof.sweeps.draws import Draw
from greenproof.sweeps.execution import build_call
from greenproof.sweeps.core.table import ROWS


@pytest.mark.parametrize(
    "row",
    [row for row in ROWS if base_name(row.op) not in rules.UNINITIALISED],
    ids=lambda r: r.name,
)
def test_each_op_is_refused_with_12_bits_or_one_wrong_element(row):
    case = Recipe(row.builds[0], row.sizes.typical[0])
    call = build_call(row, case, Draw(case.shape, "normal", torch.Generator().manual_seed(1)))
    call = call.map(torch.Tensor.contiguous, HOST)
    first, *rest = call.map(torch.clone, HOST).run_oracle()
    wrong = first.contiguous().clone()
    wrong.view(-1)[-1] = (
        ~wrong.view(-1)[-1] if wrong.dtype == torch.bool else wrong.view(-1)[-1] + 1
    )
    assert not judge(call, [wrong, *rest]).measurement.within
    if first.is_floating_point() and first.any() and base_name(row.op) in rules.RULES:
        assert not judge(call, [first * (1 + 2**-13), *rest]).measurement.within


def test_integers_are_compared_as_integers():
    call = Call(torch.ops.aten.clone.default, (torch.tensor([3, 2**61 + 1]),))
    assert judge(call, [call.args[0].clone()]).measurement.within
    found = judge(call, [torch.tensor([3, 2**61])]).measurement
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
        x.erf(), x.angle(), torch.tensor([math.inf]).exp()

    assert shadow.shadow(work, HOST).not_judged == {
        ("angle", "no formula for aten::angle"),
        ("exp", "an input was not finite"),
    }
    for product in (
        lambda: torch.addmm(x, x, x, beta=0.3, alpha=-70),
        lambda: torch.mm(x, x, out=x.new_zeros(4, 4)),
    ):
        seen = shadow.shadow(product, HOST)
        assert (seen.not_judged, 0 < seen.closest.measurement.share <= 1) == (set(), True)


def test_a_comparison_may_take_a_subnormal_for_zero_and_nothing_larger():
    call = Call(torch.ops.aten.eq.Tensor, (torch.zeros(2), torch.tensor([1e-45, 2e-38])))
    flushed, wrong = torch.tensor([True, False]), torch.tensor([True, True])
    assert judge(call, [flushed]).measurement.within
    assert not judge(call, [flushed], may_flush=False).measurement.within
    assert not judge(call, [wrong]).measurement.within
