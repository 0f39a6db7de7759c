"""Formulas for ops that only CUDA, ROCm or MPS dispatch. Other ops compute their outputs here."""

import math
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

from greenfit.devices.rocm import Rocm
from greenproof.capture.call import Call
from greenproof.capture.recorder import Recorder
from greenproof.emulator import fused
from greenproof.limits import registry

aten = torch.ops.aten
UNUSED = torch.zeros(0)


@pytest.fixture
def check(status):
    def check(op, args, outputs, **kwargs):
        """Right as they are, and wrong with one of them off."""
        call = Call(op.default, tuple(args), kwargs)
        outputs = [y if y is None else y.detach() for y in outputs]
        recorded = (
            outputs + [None] * (len(op.default._schema.returns) - len(outputs)) + call.written
        )
        assert status(call, *recorded) == "right"
        for index, y in [*enumerate(outputs)][:: 1 + len(outputs) // 4]:
            if y is not None:
                assert (
                    status(call, *recorded[:index], y * 1.01, *recorded[index + 1 :]) == "wrong"
                ), index

    return check


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
def test_cudas_attention(check, kind):
    q, k, v = leaves((2, 2, 3, 8), (2, 2, 5, 8), (2, 2, 5, 8))
    bias = None if kind == "flash" else torch.randn(2, 2, 3, 5)
    seen = torch.ones(3, 5).tril(2 if kind == "flash" else 0).log()
    scores = q @ k.mT * 0.2 + seen + (0 if bias is None else bias)
    y, lse, by_y = scores.softmax(-1) @ v, scores.logsumexp(-1), torch.randn(2, 2, 3, 8)
    lse = {"flash": lse, "efficient": functional.pad(lse, (0, 29)), "cudnn": lse[..., None]}[kind]
    name, gradients = (
        f"_scaled_dot_product_{kind}_attention",
        torch.autograd.grad(y, (q, k, v), by_y),
    )
    options = [] if kind == "flash" else [bias, True]
    check(getattr(aten, name), [q, k, v, *options, 0.0, True], [y, lse], scale=0.2)
    saved = {
        "flash": [y, lse, UNUSED, UNUSED, 3, 5, 0.0, True, UNUSED, UNUSED],
        "efficient": [bias, y, lse, UNUSED, UNUSED, 0.0, [True, True, True, False], True],
        "cudnn": [y, lse, UNUSED, UNUSED, bias, UNUSED, UNUSED, 3, 5, 0.0, True],
    }
    check(getattr(aten, f"{name}_backward"), [by_y, q, k, v, *saved[kind]], gradients, scale=0.2)


@pytest.mark.parametrize(
    ("hip", "release", "in_base_2"),
    [("6.4", "2.8.0", "right"), ("7.0", "2.9.0", "wrong"), (None, "2.8.0", "wrong")],
)
def test_only_rocm_before_2_9_may_save_base_2(status, monkeypatch, hip, release, in_base_2):
    q, k, v = leaves(*[(2, 2, 5, 8)] * 3)
    scores, by_y = q @ k.mT * 8**-0.5, torch.randn(2, 2, 5, 8)
    y, lse = scores.softmax(-1) @ v, scores.logsumexp(-1).detach()
    gradients, y = torch.autograd.grad(y, (q, k, v), by_y), y.detach()
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(release))

    def statuses(saved):
        forward = Call(aten._scaled_dot_product_flash_attention.default, (q, k, v))
        rest = y, saved, UNUSED, UNUSED, 5, 5, 0.0, False, UNUSED, UNUSED
        op = aten._scaled_dot_product_flash_attention_backward.default
        return {
            status(forward, y, saved, *[None] * 7),
            status(Call(op, (by_y, q, k, v, *rest)), *gradients),
        }

    assert statuses(lse) == {"right"}
    assert statuses(lse / math.log(2)) == {in_base_2}
    assert statuses(lse * 1.2) == {"wrong"}


@pytest.mark.parametrize(
    ("architecture", "switch", "forward", "backward"),
    [
        ("gfx90a:sramecc+", None, False, True),
        ("gfx90a", "1", True, True),
        ("gfx90a", "0", False, False),
        ("gfx942", "1", False, False),
    ],
)
def test_mi200_takes_float16_gradients_through_bfloat16(
    status, monkeypatch, architecture, switch, forward, backward
):
    monkeypatch.setattr(Rocm, "_architecture", lambda *_: architecture)
    for name in (name for name in Rocm.numerics_variables if name.endswith("ALT_IMPL") and switch):
        monkeypatch.setenv(name, switch)
    (x, by_y), weight = torch.randn(2, 2, 2, 4, 4).half(), torch.randn(2, 2, 1, 1).half()
    geometry, wanted = ([1, 1], [0, 0], [1, 1], False, [0, 0], 1), [True, True, False]

    def is_legal(op, *args, factor=1):
        call = Call(op.default, args)
        cut = call.map(lambda t: t.bfloat16().float(), x.device)
        recorded = [y if y is None else (y * factor).half() for y in cut.run()]
        roundoff = Recorder(x.device, Rocm()).conventions(call).operand_roundoff
        return status(call, *recorded, operand_roundoff=roundoff) != "wrong"

    gradient = aten.convolution_backward, by_y, x, weight, None, *geometry, wanted
    assert is_legal(aten.convolution, x, weight, None, *geometry) == forward
    assert is_legal(*gradient) == backward
    assert not is_legal(*gradient, factor=1.05)


@pytest.mark.parametrize("library", ["cudnn", "miopen"])
def test_convolution_with_relu(check, library):
    x, weight, bias = leaves((2, 4, 6, 6), (6, 2, 3, 3), (6,))
    y, z = functional.conv2d(x, weight, bias, stride=2, groups=2), torch.randn(2, 6, 2, 2)
    rest = [bias, [2, 2], [0, 0], [1, 1], 2]
    check(getattr(aten, f"{library}_convolution_relu"), [x, weight, *rest], [y.relu()])
    fused_add = getattr(aten, f"{library}_convolution_add_relu")
    check(fused_add, [x, weight, z, 0.5, *rest], [(y + 0.5 * z).relu()])


@pytest.mark.parametrize("seed", range(12))
def test_mps_max_pool(check, seed):
    draw = random.Random(seed)
    kernel = [draw.randint(2, 3), draw.randint(2, 3)]
    stride, dilation = ([draw.randint(1, most) for _ in "hw"] for most in (3, 2))
    geometry = [kernel, stride if seed % 3 else [], [seed % 2], dilation, seed > 5]
    [x] = leaves((2, 3, 9, 8))
    y = aten.max_pool2d(x, *geometry)
    by_y = torch.randn_like(y)
    check(aten.max_pool2d, [x, *geometry], [y])
    check(aten.max_pool2d_backward, [by_y, x, *geometry], torch.autograd.grad(y, x, by_y))


def test_mps_max_pool_may_choose_any_equal_maximum(check):
    x = torch.randn(2, 3, 8, 8).relu().requires_grad_()
    y = functional.max_pool2d(x.flip(-1, -2), 2).flip(-1, -2)  # takes the last, and not the first
    by_y = torch.randn_like(y)
    check(aten.max_pool2d_backward, [by_y, x, [2, 2]], torch.autograd.grad(y, x, by_y))


def test_mps_attention(check):
    q, k, v = torch.randn(3, 1, 2, 5, 8)
    mask = torch.rand(5, 5) < 0.8
    y = functional.scaled_dot_product_attention(q, k, v, mask)
    check(aten._scaled_dot_product_attention_math_for_mps, [q, k, v, mask], [y])


def test_convolutions(check):
    x, weight, bias = leaves((2, 4, 6, 6), (6, 2, 3, 3), (6,))
    y = functional.conv2d(x, weight, bias, stride=2, padding=1, groups=2)
    geometry, by_y = [[1, 1], [2, 2], [1, 1], 2], torch.randn_like(y)
    check(aten._mps_convolution, [x, weight, bias, *geometry], [y])
    check(aten.cudnn_convolution, [x, weight, *geometry, *[False] * 3], [y - bias[:, None, None]])
    gradients = torch.autograd.grad(y, (x, weight, bias), by_y)
    check(aten.mps_convolution_backward, [x, by_y, weight, *geometry, [True] * 3], gradients)


def test_fused_rms_norm(check):
    x, weight = leaves((3, 16), (16,))
    rstd = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    y, by_y = x * rstd * weight, torch.randn(3, 16)
    check(aten._fused_rms_norm, [x, [16], weight, 1e-6], [y, rstd])
    gradients = torch.autograd.grad(y, (x, weight), by_y)
    check(aten._fused_rms_norm_backward, [by_y, x, [16], rstd, weight, [True, True]], gradients)


def test_fused_rms_norm_as_torch_2_8_declares_it(check, monkeypatch):
    library = torch.library.Library("torch_2_8", "DEF")
    arguments = "Tensor input, int normalized_shape_ndim, Tensor weight, float eps"
    library.define(f"_fused_rms_norm({arguments}) -> Tensor")
    known = registry._DEFINITIONS["_fused_rms_norm"]
    monkeypatch.setitem(registry._DEFINITIONS, "torch_2_8::_fused_rms_norm", known)
    x, weight = torch.randn(3, 2, 8), torch.randn(2, 8)
    y = functional.rms_norm(x, [2, 8], weight, 1e-6)
    check(torch.ops.torch_2_8._fused_rms_norm, [x, 2, weight, 1e-6], [y])


def test_cudnn_batch_norm(check):
    x, weight, bias = leaves((5, 3, 4), (3,), (3,))
    y, by_y = functional.batch_norm(x, None, None, weight, bias, True), torch.randn(5, 3, 4)
    check(aten.cudnn_batch_norm, [x, weight, bias, None, None, True, 0.1, 1e-5], [y])
    gradients = torch.autograd.grad(y, (x, weight, bias), by_y)
    check(aten.cudnn_batch_norm_backward, [x, by_y, weight, *[None] * 4, 1e-5, UNUSED], gradients)


def test_whole_lstm_layers(check):
    lstm = nn.LSTM(3, 4, num_layers=2, bidirectional=True, batch_first=True)
    (x, h, c), weights = leaves((3, 2, 3), (4, 3, 4), (4, 3, 4)), list(lstm.parameters())
    y, ends = lstm(x, (h, c))
    by_outputs = [torch.randn_like(each) for each in (y, *ends)]
    gradients = torch.autograd.grad((y, *ends), (x, h, c, *weights), by_outputs)
    cudnn, sizes = [x, weights, 4, UNUSED, h, c], [2, 4, 0, 2, True, 0.0, True, True, [], None]
    check(aten._cudnn_rnn, [*cudnn, *sizes], [y, *ends])
    check(aten._cudnn_rnn_backward, [*cudnn, y, *by_outputs, *sizes, UNUSED, [True] * 4], gradients)
    mps = [[h, c], weights, True, 2, 0.0, True, True, True]
    check(aten._lstm_mps, [x, *mps], [y, *ends])
    check(aten.lstm_mps_backward, [*by_outputs, UNUSED, UNUSED, x, UNUSED, *mps], gradients)


def test_the_gru_cell_and_its_emulation(check):
    cell, (x, old) = nn.GRUCell(3, 4), leaves((2, 3), (2, 4))
    gates, by_y = [x @ cell.weight_ih.T, old @ cell.weight_hh.T], torch.randn(2, 4)
    arguments = [*gates, old, cell.bias_ih, cell.bias_hh]
    y, saved = fused.RECURRENT["_thnn_fused_gru_cell"](*arguments)
    gradients = fused.RECURRENT["_thnn_fused_gru_cell_backward"](by_y, saved, True)
    check(aten._thnn_fused_gru_cell, arguments, [y, saved])
    check(aten._thnn_fused_gru_cell_backward, [by_y, saved, True], gradients)
    torch.testing.assert_close(y, cell(x, old))
    torch.testing.assert_close(gradients[4], torch.autograd.grad(y, cell.bias_hh, by_y)[0])
