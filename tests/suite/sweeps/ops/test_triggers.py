"""Faults that need a size, a repetition, a type or a layout, each planted in several ops."""

import pytest
import torch

from greenproof.capture.dispatch import Watcher, proceed
from greenproof.diagnose.missing import Missing
from greenproof.limits.schema import tensors_in
from greenproof.sweeps.ops import repeated
from greenproof.sweeps.ops.axes import Cases
from greenproof.sweeps.ops.table import ENTRIES


class Spoiling(Watcher):
    def __init__(self, name, is_met, spoil=lambda y: y.zero_()):
        super().__init__()
        self.name, self.is_met, self.spoil = name, is_met, spoil

    def handle(self, call):
        result = proceed(call)
        if call.name == self.name and not call.outs and self.is_met(call):
            first = self.spoil(tensors_in(result)[0])
            return (first, *result[1:]) if isinstance(result, tuple) else first
        return result


@pytest.fixture
def is_caught(recorder):
    def is_caught(entry, type_name, *fault):
        with Spoiling(*fault):
            found = Cases(ENTRIES[entry], type_name, 0, full=False, lacking=set()).sweep(recorder)
        return (found.worst.judgement.status, found.worst.op) == ("wrong", fault[0])

    return is_caught


@pytest.mark.parametrize(
    ("error", "is_missing"),
    [
        (RuntimeError("Invalid scaling configuration"), True),
        (RuntimeError("an illegal memory access was encountered"), False),
        (KeyError("scale"), False),
    ],
)
def test_only_a_refusal_excuses_an_op_that_a_device_need_not_claim(recorder, error, is_missing):
    def fail(_):
        raise error

    with Spoiling("_grouped_mm", bool, fail):
        cases = Cases(ENTRIES["_grouped_mm"], "bfloat16", 0, full=False, lacking=set())
        assert isinstance(cases.sweep(recorder).error, Missing) == is_missing


@pytest.mark.parametrize("name", ["addmm", "bmm", "mm"])
def test_real_sizes_in_16_bits(is_caught, name):
    assert is_caught(name, "bfloat16", name, lambda call: min(call.args[-1].shape[-2:]) >= 512)


@pytest.mark.parametrize(("name", "shape"), [("sum", (2**21,)), ("_softmax", (1100, 1000))])
def test_one_wrong_call_among_many(recorder, monkeypatch, name, shape):
    def lose_a_part(y):
        y.view(-1)[y.numel() // 3] += 1
        return y

    monkeypatch.setitem(repeated.SHAPES, name, shape)
    monkeypatch.setattr(repeated, "CALLS", 20)
    numbers = iter(range(1000))
    with Spoiling(name, lambda call: next(numbers) == 12, lose_a_part):
        found = repeated.sweep(name, "float32", recorder, 0).worst
    assert (found.judgement.status, found.repeats > 1) == ("wrong", True)


@pytest.mark.parametrize("name", ["atan2", "atanh", "erf", "log1p", "log2", "special_i1"])
def test_an_integer_result_for_an_integer_input(is_caught, name):
    assert is_caught(name, "int64", name, lambda call: True, lambda y: y.long())


@pytest.mark.parametrize(
    ("entry", "argument", "value"),
    [("add.Tensor", "alpha", 0), ("addcmul", "value", -1), ("leaky_relu", "negative_slope", 1)],
)
def test_special_values_of_arguments(is_caught, entry, argument, value):
    def is_met(call):
        return call.named[argument] == value

    assert is_caught(entry, "float16", entry.partition(".")[0], is_met, lambda y: y.add_(1))


@pytest.mark.parametrize(
    ("entry", "name", "least_channels"),
    [("conv2d+tiles", "convolution", 16), ("avg_pool2d", "avg_pool2d", 1), ("silu", "silu", 1)],
)
def test_a_batch_that_is_a_slice_of_channels(is_caught, entry, name, least_channels):
    def is_met(call):
        x = call.args[0]
        is_a_slice = x.ndim == 4 and len(x) > 1 and x[0].is_contiguous()
        return is_a_slice and x.stride(0) > x[0].numel() and x.shape[1] >= least_channels

    assert is_caught(entry, "float32", name, is_met)


def test_whatever_gives_a_float_for_an_integer_is_tried_on_integers():
    def promotes(entry):
        cases = Cases(entry, "int64", 0, full=False, lacking=set())
        case = cases.plainest(entry.shapes.usual[0], learns=False)
        return case and any(y.is_floating_point() for y in tensors_in(case.call.run()))

    pointwise = (e for e in ENTRIES.values() if torch.Tag.pointwise in e.op.tags)
    untried = [e for e in pointwise if "int64" not in e.types and "optional" not in e.traits]
    found = []
    for entry in untried:
        try:
            found += [entry.name] * bool(promotes(entry))
        except NotImplementedError:
            continue
    assert found == ["sinc"]  # whose zeros leave nothing to judge


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entry", "name", "factor"),
    [
        *((name, name, 1.02) for name in ("mm", "addmm", "bmm", "gelu", "silu", "_softmax")),
        *((name, name, 0.97) for name in ("native_layer_norm", "sum", "mean", "convolution")),
        ("embedding", "embedding_dense_backward", 1.05),
        ("scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu", 1.03),
    ],
)
def test_common_ops_that_are_a_few_percent_off_in_bfloat16(is_caught, entry, name, factor):
    assert is_caught(entry, "bfloat16", name, lambda call: True, lambda y: y.mul_(factor))


@pytest.mark.parametrize("values", ["small integers", "sparse", "near zero", "wide", "edges"])
def test_a_long_product_is_not_zero(values):
    cases = Cases(ENTRIES["prod"], "float32", 0, full=False, lacking=set())
    assert cases.plainest((2**17 + 3,), learns=False, values=values).call.run()[0]


def test_the_tensors_of_a_list_get_their_gradients_apart_in_each_layout():
    cases = Cases(ENTRIES["cat"], "float32", 0, full=False, lacking=set())
    for which in "first", "others":
        gradients = "gradients", cases.axes["gradients"].index(which)
        assert cases._is_wanted(gradients, ("layout", cases.axes["layout"].index("transposed")))
