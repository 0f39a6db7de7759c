"""Products with the bits of real GPUs' matrix units, by the simulator `mmasim`.

As a plug-in, it gives them to the emulator: UNIT=h100 greenproof run --import matrix_units ...
"""

import os

import torch
from mmasim.amd.sim import MFMA
from mmasim.nv_ptx.sim import MMA, WGMMA

from greenproof.emulator import interceptors
from greenproof.numerics import tf32

F16, BF16, F32, F8 = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn
MOST_TERMS = 2**22  # of a product that the plug-in simulates, for time


def since_ampere(architecture):
    shapes = {F16: "k16.f32.f16.f16", BF16: "k16.f32.bf16.bf16", F32: "k8.f32.tf32.tf32"}
    return {dtype: MMA(architecture, f"m16n8{shape}.f32") for dtype, shape in shapes.items()}


UNITS = {
    "v100": {F16: MMA("Volta", "m8n8k4.f32.f16.f16.f32")},
    "a100": since_ampere("Ampere"),
    "h100": since_ampere("Hopper") | {F8: WGMMA("Hopper", "m64n8k32.f32.e4m3.e4m3")},
    "mi250": {F16: MFMA("CDNA2", "f32_16x16x16f16"), BF16: MFMA("CDNA2", "f32_16x16x16bf16_1k")},
    "mi300": {F16: MFMA("CDNA3", "f32_16x16x16_f16"), BF16: MFMA("CDNA3", "f32_16x16x16_bf16")},
}


def accumulators(unit, a, b):
    def in_whole_steps(x):
        return torch.cat([x, x.new_zeros(*x.shape[:-1], -x.shape[-1] % 32)], -1)

    rows, columns = in_whole_steps(a)[..., None, :], in_whole_steps(b.mT)[..., None, :, :]
    rows, columns = torch.broadcast_tensors(rows, columns)
    return unit.dpa(rows, columns, torch.zeros(rows.shape[:-1]))


def unit_for(a, b):
    is_small = 0 < a.numel() * b.shape[-1] <= MOST_TERMS
    is_used = a.dtype != F32 or tf32.is_allowed()
    return is_small and is_used and UNITS[os.environ["UNIT"]].get(a.dtype)


def product(op, a, b, **out):
    y = op(a, b, **out)
    return y.copy_(accumulators(unit, a, b)) if (unit := unit_for(a, b)) else y


def product_and_sum(op, c, a, b, *, beta=1, alpha=1, **out):
    start, y = beta * c.float() if beta else 0, op(c, a, b, beta=beta, alpha=alpha, **out)
    return y.copy_(alpha * accumulators(unit, a, b) + start) if (unit := unit_for(a, b)) else y


def scaled_product(op, a, b, scale_a, scale_b, bias=None, *options, **out):
    """With no promotion to float32, which is the most that a unit can lose."""
    y = op(a, b, scale_a, scale_b, bias, *options, **out)
    if (unit := unit_for(a, b)) and a.dtype == b.dtype:
        y.copy_(accumulators(unit, a, b) * scale_a * scale_b + (0 if bias is None else bias))
    return y


if "UNIT" in os.environ:
    interceptors.update(mm=product, bmm=product, _scaled_mm=scaled_product)
    interceptors.update(addmm=product_and_sum, baddbmm=product_and_sum)
