"""Liger's Triton kernels, under the interpreter, with no tolerance given."""

import importlib

import numpy as np
import pytest
import torch
from torch.nn import functional as f

from greenproof.testing import assert_correct

pytestmark = pytest.mark.compiled
ROWS, COLUMNS = 12, 200
LABELS = torch.arange(ROWS) * 7


def rotated(q, k, cos, sin):
    halves = (torch.cat([-x[..., 8:], x[..., :8]], -1) for x in (q, k))
    return [x * cos[:, None] + half * sin[:, None] for x, half in zip((q, k), halves, strict=True)]


def cases(dtype):
    """By name: the module, its function, the reference and the inputs."""

    def normal(*shape):
        return torch.randn(shape or (ROWS, COLUMNS)).to(dtype).requires_grad_()

    def distribution():
        return torch.randn(ROWS, COLUMNS).softmax(-1).to(dtype)

    x, angles = normal(), torch.randn(1, 5, 8).repeat(1, 1, 2)
    weight, bias = normal(COLUMNS), normal(COLUMNS)
    return {
        "rms_norm": (
            lambda op, x, w: op.LigerRMSNormFunction.apply(x, w, 1e-6),
            lambda x, w: f.rms_norm(x, [COLUMNS], w, 1e-6),
            (x, weight),
        ),
        "layer_norm": (
            lambda op, x, w, b: op.LigerLayerNormFunction.apply(x, w, b, 1e-6),
            lambda x, w, b: f.layer_norm(x, [COLUMNS], w, b, 1e-6),
            (x, weight, bias),
        ),
        "group_norm": (
            lambda op, x, w, b: op.LigerGroupNormFunction.apply(x, w, b, 4, 2, 1e-6),
            lambda x, w, b: f.group_norm(x, 2, w, b, 1e-6),
            (normal(48, 4, 50), normal(4), normal(4)),  # enough rows to show how they are summed
        ),
        "swiglu": (
            lambda op, a, b: op.LigerSiLUMulFunction.apply(a, b),
            lambda a, b: f.silu(a) * b,
            (x, normal()),
        ),
        "softmax": (
            lambda op, x: op.LigerSoftmaxFunction.apply(x),
            lambda x: x.softmax(-1),
            (x,),
        ),
        "rope": (
            lambda op, q, k, *turn: op.LigerRopeFunction.apply(q.clone(), k.clone(), *turn),
            rotated,
            (
                normal(2, 4, 5, 16),
                normal(2, 2, 5, 16),
                angles.cos().to(dtype),
                angles.sin().to(dtype),
            ),
        ),
        "cross_entropy": (
            lambda op, x: op.LigerCrossEntropyFunction.apply(x.clone(), LABELS, None)[0],
            lambda x: f.cross_entropy(x, LABELS),
            (x,),
        ),
        "kl_div": (
            lambda op, x, p: op.LigerKLDivLossFunction.apply(x, p, "none"),
            lambda x, p: (p * (p.log() - x)).float(),
            (x, distribution()),
        ),
        "tvd": (
            lambda op, p, q: op.LigerTVDLossFunction.apply(p, q, None, "batchmean"),
            lambda p, q: (p - q).float().abs().sum() / (2 * ROWS),
            (distribution().requires_grad_(), distribution()),
        ),
        "fused_add_rms_norm": (
            lambda op, x, r, w: op.LigerFusedAddRMSNormFunction.apply(x, r, w, 1e-6),
            lambda x, r, w: (f.rms_norm(x + r, [COLUMNS], w, 1e-6), x + r),
            (x, normal(), weight),
        ),
    }


@pytest.fixture
def kernel_of(monkeypatch):
    """The interpreter lacks libdevice, and leaves a float argument as a Python number."""
    from triton import language
    from triton.runtime import interpreter

    def converted(value, convert=interpreter._implicit_cvt):
        if not isinstance(value, float):
            return convert(value)
        handle = interpreter.TensorHandle(np.array([value], np.float32), language.float32)
        return language.tensor(handle, language.float32)

    monkeypatch.setattr(interpreter, "_implicit_cvt", converted)

    def kernel_of(name, call):
        module = importlib.import_module(f"liger_kernel.ops.{name}")
        monkeypatch.setattr(module, "rsqrt", lambda x: language.rsqrt(x), raising=False)
        return lambda *inputs: call(module, *inputs)

    return kernel_of


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", cases(torch.float32))
def test_a_kernel_passes_until_one_lane_of_its_stores_is_off(kernel_of, monkeypatch, name, dtype):
    torch.manual_seed(0)
    call, reference, inputs = cases(dtype)[name]
    kernel = kernel_of(name, call)
    if (name, dtype) == ("group_norm", torch.float16):  # its parameters' gradients are summed so
        with pytest.raises(AssertionError, match="allow='16-bit accumulation'"):
            assert_correct(kernel, reference, *inputs)
        return
    assert_correct(kernel, reference, *inputs)

    from triton.runtime.interpreter import InterpreterBuilder

    store = InterpreterBuilder.create_masked_store

    def store_too_little(builder, pointers, values, mask, *rest):
        """The last element that a store writes is 10% short."""
        values, lanes = values.clone(), np.flatnonzero(mask.data)
        if values.data.dtype.kind == "f":
            values.data.flat[lanes[-1:]] *= 0.9
        return store(builder, pointers, values, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", store_too_little)
    with pytest.raises(AssertionError, match=r"is wrong|is imprecise"):
        assert_correct(kernel, reference, *inputs)
