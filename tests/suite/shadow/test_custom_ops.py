"""A custom op is judged by its formula, and a mistake in that is never a pass."""

import ctypes

import pytest
import torch
from torch.nn import functional

from greenproof.shadow import NoLimit, Shadow, formula

X = torch.linspace(-1, 1, 16).view(4, 4)


def shadowed(work, **options):
    with Shadow("cpu", **options) as seen:
        X.exp()
        work()
    return seen


def custom_op(name, kernel):
    return torch.library.custom_op(name, kernel, mutates_args=(), schema="(Tensor x) -> Tensor")


def refuse(x):
    raise NoLimit("too hard")


@pytest.mark.parametrize(
    ("name", "named", "mathematics", "error"),
    [
        ("raises", "raises", lambda x: torch.sigmod(x), "its formula raised AttributeError"),
        ("named", "nmaed", lambda x: x, "there is none.*the nearest is own::named"),
        ("counts", "counts", lambda x: (x, x), "gives 2 of its 1 outputs"),
    ],
)
def test_a_mistake_in_a_formula_cannot_be_accepted(name, named, mathematics, error):
    op = custom_op(f"own::{name}", torch.zeros_like)
    formula(f"own::{named}")(mathematics)
    seen = shadowed(lambda: op(X), allow_unjudged=[f"own::{name}", f"own::{named}"])
    with pytest.raises(AssertionError, match=error):
        seen.check()


def test_a_formula_may_come_before_its_op_and_may_decline():
    formula("own::later")(refuse)
    shadowed(lambda: custom_op("own::later", torch.exp)(X), allow_unjudged="own::later").check()


def test_a_pointer_inside_a_custom_op_is_judged_with_it():
    def attention(x):
        y, right = torch.empty_like(x), functional.scaled_dot_product_attention(x, x, x)
        ctypes.memmove(y.data_ptr(), right.data_ptr(), y.nbytes)
        return y

    op = custom_op("own::attention", attention)
    formula("own::attention")(lambda x: functional.scaled_dot_product_attention(x, x, x))
    shadowed(lambda: op(X[None, None]) + 1).check()


def test_a_formula_that_torch_would_bypass_is_an_error():
    library = torch.library.Library("bypassed", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 3)
    formula("bypassed::twice")(lambda x: x * 2)
    with pytest.raises(AssertionError, match="its formula cannot apply"):
        shadowed(lambda: torch.ops.bypassed.twice(X)).check()


@torch.library.custom_op("own::linear", mutates_args=())
def linear(x: torch.Tensor, weight: torch.Tensor, gain: float) -> torch.Tensor:
    return (x.float() @ weight.float().T * gain).to(x.dtype)


@torch.library.custom_op("own::linear_into", mutates_args=["out"])
def linear_into(
    x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, gain: float
) -> torch.Tensor:
    out.copy_(x.float() @ weight.float().T * gain)
    return x.neg()


@formula(linear_into)
def _(x, weight, out, gain):
    out.copy_(x @ weight.T)
    return x.neg()


@torch.library.custom_op("own::linear_in_place", mutates_args=["out"])
def linear_in_place(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, gain: float) -> None:
    out.copy_(x.float() @ weight.float().T * gain)


@torch.library.custom_op("own::gate", mutates_args=())
def gate(x: torch.Tensor, weight: torch.Tensor, gain: float, terms: int) -> torch.Tensor:
    return (x[:, :terms].float() @ weight[:, :terms].float().T * gain).sigmoid().to(x.dtype)


formula(linear)(lambda x, weight, gain: x @ weight.T)
formula(linear_in_place)(lambda x, weight, out, gain: out.copy_(x @ weight.T))
formula(gate)(lambda x, weight, gain, terms: (x @ weight.T).sigmoid())


@pytest.mark.parametrize(
    "op",
    [
        linear,
        lambda x, weight, gain: linear_into(x, weight, x.new_zeros(len(x), 16), gain),
        lambda x, weight, gain: linear_in_place(x, weight, x.new_zeros(len(x), 16), gain),
    ],
    ids=["returned", "written", "written alone"],
)
@pytest.mark.parametrize(
    ("dtype", "terms", "gain"),
    [
        (torch.bfloat16, 128256, 0.5),
        (torch.bfloat16, 28672, 1.05),
        (torch.bfloat16, 14336, 0.8),
        (torch.bfloat16, 4096, 0.9),
        (torch.float32, 14336, 1.01),
    ],
)
def test_a_long_sum_hides_no_factor(op, dtype, terms, gain):
    x, weight = torch.randn(4, terms).to(dtype), (torch.randn(16, terms) / 50).to(dtype)
    shadowed(lambda: op(x, weight, 1.0)).check()
    [wrong] = (e for e in shadowed(lambda: op(x, weight, gain)).result.ops if e.status == "wrong")
    assert wrong.name.startswith("own::linear")


@pytest.mark.parametrize(
    ("rows", "columns", "terms", "fault"),
    [
        (16, 32, 50257, lambda x, weight: gate(x, weight, 1.0, 50176)),
        (4, 16, 7168, lambda x, weight: gate(x, weight, 0.8, 7168)),
        (1, 1, 16384, lambda x, weight: linear(x, weight, 0.9)),
        (1, 8, 16384, lambda x, weight: linear(x, weight, 0.95)),
    ],
    ids=["missing tail", "inner factor", "one result", "few results"],
)
def test_16_bit_accumulation_excuses_no_notable_error(rows, columns, terms, fault):
    x = torch.randn(rows, terms).bfloat16()
    weight = (torch.randn(columns, terms) * 4 / terms**0.5).bfloat16()
    shadowed(lambda: (linear(x, weight, 1.0), gate(x, weight, 1.0, terms))).check()
    with pytest.raises(AssertionError, match="own::"):
        shadowed(lambda: fault(x, weight)).check()


def normalised(x, gain):
    return x.float() * x.float().square().mean(-1, keepdim=True).rsqrt() * gain


FLOAT8 = torch.float8_e4m3fn
MIXED_TYPES = {
    "float8_product": (FLOAT8, lambda x, gain: x.float() @ x.float().T * gain, torch.bfloat16),
    "quantising_norm": (torch.bfloat16, normalised, FLOAT8),
    "narrowing_product": (torch.float64, lambda x, gain: x @ x.T * gain, torch.float32),
    "widening_product": (
        torch.bfloat16,
        lambda x, gain: x.float() @ x.float().T * gain,
        torch.float32,
    ),
}


@pytest.mark.parametrize("has_last_cast", [True, False])
@pytest.mark.parametrize("name", MIXED_TYPES)
def test_a_long_sum_is_judged_whatever_its_types(name, has_last_cast):
    dtype, compute, result_type = MIXED_TYPES[name]

    @torch.library.custom_op(f"own::{name}_{has_last_cast}", mutates_args=())
    def op(x: torch.Tensor, gain: float) -> torch.Tensor:
        return compute(x, gain).to(result_type)

    formula(op)(lambda x, gain: compute(x, 1.0).to(dtype=result_type if has_last_cast else None))
    x = torch.randn(8, 4096).to(dtype)
    shadowed(lambda: op(x, 1.0)).check()
    assert "wrong" in {each.status for each in shadowed(lambda: op(x, 0.8)).result.ops}


def test_a_long_sum_may_be_written_to_float8():
    @torch.library.custom_op("own::quantise_into", mutates_args=["out"])
    def quantise_into(out: torch.Tensor, x: torch.Tensor, gain: float) -> None:
        out.copy_(normalised(x, gain))

    formula(quantise_into)(lambda out, x, gain: out.copy_(normalised(x, 1.0).to(FLOAT8)))
    x, out = torch.randn(8, 4096).bfloat16(), torch.zeros(8, 4096, dtype=FLOAT8)
    shadowed(lambda: quantise_into(out, x, 1.0)).check()
    with pytest.raises(AssertionError, match="Wrong"):
        shadowed(lambda: quantise_into(out, x, 0.8)).check()
