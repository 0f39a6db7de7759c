"""No corner of a reference leaves a kernel without a limit, or with that of another type."""

import pytest
import torch
from torch.nn import functional as f

from greenproof.testing import assert_correct, assert_result

AT_AN_EDGE = {
    "norm": lambda x: x.norm(dim=-1),
    "std": lambda x: x.std(-1),
    "normalize": f.normalize,
    "cosine": lambda x: f.cosine_similarity(x, x.flip(-1)),
    "sine": lambda x: (1 - x.cos().square()).sqrt(),
    "angle": lambda x: x.cos().acos() / 3,
    "power": lambda x: (x.exp() - 1).pow(0.75),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", AT_AN_EDGE)
def test_rows_of_padding_have_a_limit(failure, name, dtype):
    reference, x = AT_AN_EDGE[name], torch.rand(32, 64).add(0.5).to(dtype)
    x[20:] = 0
    assert_correct(reference, reference, x)
    (junk := reference(x))[25] = 5
    assert "is wrong" in (message := failure(assert_result, junk, reference, x))
    assert "inf%" not in message


def test_samples_that_are_nan_allow_nothing(failure):
    def root(x):
        return (x.exp() - 1).sqrt()

    x = torch.tensor([-1.0, 0.0, *range(1, 30)])
    assert_correct(root, root, x)
    assert "cannot be judged" in failure(
        assert_result, root(x).index_fill(0, x[2].long(), 5), root, x
    )


def variance(x):
    return (x * x).mean(-1) - x.mean(-1) ** 2


def test_a_step_in_float64_is_held_to_float64(failure):
    def reference(x):
        return variance(x.double()).float()

    x = torch.randn(64, 256)
    assert_correct(variance, reference, x)
    assert "is wrong" in failure(assert_correct, variance, reference, x + 300)
    widened = x.double().exp() * (1 + 1e-9)
    assert "is wrong" in failure(assert_result, widened, lambda x: x.double().exp(), x)


def test_a_float64_input_keeps_its_digits_wherever_it_stands(failure):
    weights, times = torch.randn(1000), 1.7e9 + 1000 * torch.arange(1000).double()
    early = weights * (times.float() - times[0].float())
    message = failure(assert_result, early, lambda w, t: w * (t - t[0]).float(), weights, times)
    assert "is wrong" in message


def test_an_infinity_is_right_only_where_rounding_reaches_the_end_of_the_type(failure):
    def midpoint(a, b):
        return ((a.float() + b.float()) / 2).half()

    a, b = torch.empty(2, 500).uniform_(33000, 45000).half()
    assert "is inf" in failure(assert_result, (a + b) / 2, midpoint, a, b)

    x = torch.linspace(3.69, 3.70, 500).half()  # whose results lie about 65,504
    assert_correct(lambda x: (3 * x).exp(), lambda x: (3 * x).exp(), x)


def test_minus_infinity_is_not_the_least_number(failure):
    x, least = torch.randn(200), torch.finfo().min
    masked = x.masked_fill(x > 0, -torch.inf)
    assert "is -inf" in failure(assert_result, masked, lambda x: x.masked_fill(x > 0, least), x)


def test_an_allowed_shortcut_excuses_no_gross_error(failure):
    x, w = torch.randn(1, 32, 10, 10).bfloat16(), torch.randn(4, 32, 3, 3).bfloat16()

    def drops_a_channel(x, w):
        return f.conv2d(x[:, :-1], w[:, :-1])

    assert "is wrong" in failure(assert_correct, drops_a_channel, f.conv2d, x, w, allow="winograd")


@pytest.mark.parametrize(("factor", "words"), [(1.4, "is wrong"), (0.9, "cannot be judged")])
def test_no_shortcut_excuses_a_factor_on_a_loss(failure, factor, words):
    def loss(x):
        return x.square().mean()

    x, allow = torch.randn(33, 129).bfloat16(), "16-bit accumulation"
    assert words in failure(assert_correct, lambda x: factor * loss(x), loss, x, allow=allow)


def test_a_shortcut_in_one_output_excuses_no_factor_in_another(failure):
    def kernel(factor):
        return lambda x: (sum(x), factor * x.square().mean())

    def reference(x):
        return x.sum(0), x.square().mean()

    x, allow = torch.randn(129, 33).bfloat16(), "16-bit accumulation"
    assert_correct(kernel(1), reference, x, allow=allow)
    assert "cannot be judged" in failure(assert_correct, kernel(0.9), reference, x, allow=allow)


def test_a_number_that_the_reference_reads_may_not_be_off_by_a_factor(failure, replaced):
    def normalised(x):
        return x / x.square().mean().item()

    x = torch.randn(33, 129).bfloat16()
    with replaced("mean", lambda op, x: op(x) * (0.9 if x.element_size() == 2 else 1)):
        assert "as with item" in failure(assert_correct, normalised, normalised, x)


def test_flushing_excuses_the_loss_of_subnormal_inputs_and_nothing_else(failure):
    def kernel(factor):
        return lambda x: factor * x.where(x.abs() >= 2**-14, 0)

    def reference(x):
        return 3 * x

    x = (torch.randn(33, 129) / 10_000).half()
    assert_correct(kernel(3), reference, x, allow="flushing")
    assert "flushing" in failure(assert_correct, kernel(3), reference, x)
    assert "is wrong" in failure(assert_correct, kernel(2.9), reference, x, allow="flushing")
    all_subnormal = x.clamp(-(2**-15), 2**-15)
    refusal = failure(assert_correct, kernel(0), reference, all_subnormal, allow="flushing")
    assert "cannot be judged" in refusal


def test_flushing_excuses_no_number_where_it_would_give_an_infinity(failure):
    x = torch.rand(33, 129).half().index_fill(1, torch.tensor(0), 2e-5)

    def kernel(x):
        return x.log().where(x > 2**-14, 0)

    assert "is wrong" in failure(assert_correct, kernel, torch.log, x, allow="flushing")
