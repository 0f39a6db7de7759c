"""Tries each optional feature of a device, and tells an absent one from a broken one.

Only a refusal that says "not implemented", and says so every time, counts as absence. A feature
that fails in any other way counts as present, so that the conformance checks meet its fault.

The trials call methods and not operators, since Python replaces an operator's `TypeError`, and with
it the device's words, by its own.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

from greenfit.devices.refusals import is_refusal
from greenfit.devices.switches import without_autocast
from greenfit.devices.vendor import NO_AUTOCAST, Vendor, describe

Outcome = Literal["works", "host-fallback", "narrowed", "absent", "wrong", "error"]

_REFUSALS_NEEDED = 3
# Every operand and result is a short binary fraction, so reduced products are exact as well.
_TOLERANCE = 1e-5
# As runtimes name a feature when they refuse it.
_OTHER_NAMES = {
    "float64": "float64|fp64|f64|double",
    "cholesky64": "float64|fp64|f64|double",
    "float16": "float16|fp16|f16|half",
    "bfloat16": "bfloat16|bf16",
    "float8": r"(float8|fp8)\w*",
    "complex": r"c?complex\w*|cfloat|c64",
    "fused_adamw": "_fused_adamw_?|aspect fp64",  # its kernel may take doubles
}


class Probe(NamedTuple):
    outcome: Outcome
    evidence: str


def _identity(device: torch.device, scale: float, dtype: torch.dtype = torch.float32) -> Tensor:
    return (scale * torch.eye(8, dtype=dtype, device="cpu")).to(device)


def _expect(what: str, result: Tensor, scale: float) -> Probe:
    """Whether `result` is `scale` times the identity."""
    found, expected = result.cpu().double(), _identity(torch.device("cpu"), scale, torch.float64)
    if found.shape != expected.shape:
        return Probe("wrong", f"{what} has shape {list(found.shape)}, expected [8, 8]")
    if not (error := float((found - expected).abs().max())) <= _TOLERANCE * scale:
        return Probe("wrong", f"{what} is off by {error:.2g}, and should be {scale:g}·I")
    return Probe("works", f"{what} is {scale:g}·I")


def _float64(device: torch.device) -> Probe:
    fine = torch.full((8,), 1.5 + 2.0**-40, dtype=torch.float64, device="cpu")
    found = fine.to(device).sub(1).cpu().tolist()
    if found == [0.5 + 2.0**-40] * 8:
        return Probe("works", "(1.5 + 2^-40) − 1 is exact")
    if found == [0.5] * 8:
        return Probe("narrowed", "float64 is accepted, and computed as float32")
    return Probe("wrong", f"(1.5 + 2^-40) − 1 gives {found}")


def _product(dtype: torch.dtype, device: torch.device) -> Probe:
    return _expect("2·I times 3·I", _identity(device, 2, dtype).mm(_identity(device, 3, dtype)), 6)


def _float8(device: torch.device) -> Probe:
    return _expect(
        "3·I, cast and cast back,", _identity(device, 3).to(torch.float8_e4m3fn).float(), 3
    )


def _fused_adamw(device: torch.device) -> Probe:
    if device.type not in _get_fused_kernels_supported_devices():
        return Probe("absent", f"torch has no fused optimizer for {device.type}")
    parameter, gradient, mean, square = ([_identity(device, scale)] for scale in (1, 1, 0, 0))
    step = torch.ones((), dtype=torch.float32, device="cpu").to(device)
    torch._fused_adamw_(
        *(parameter, gradient, mean, square, [], [step]),
        lr=0.5,
        beta1=0.5,
        beta2=0.75,
        weight_decay=0.0,
        eps=1e-8,
        amsgrad=False,
        maximize=False,
    )
    return _expect("I after one step of 0.5", parameter[0], 0.5)


def _solution(solve: Callable[[Tensor, Tensor], Tensor], x: float, device: torch.device) -> Probe:
    return _expect(
        "the solution for 2·I and 12·I", solve(_identity(device, 2), _identity(device, 12)), x
    )


def _cholesky(device: torch.device) -> Probe:
    factor, info = torch.linalg.cholesky_ex(_identity(device, 4))
    if status := int(info.cpu()):
        return Probe("wrong", f"4·I is refused, with info {status}")
    return _expect("the factor of 4·I", factor, 2)


def _cholesky64(device: torch.device) -> Probe:
    root = math.sqrt(3)
    matrix = _identity(device, 3, torch.float64)
    factor = torch.linalg.cholesky_ex(matrix).L
    matrix.mm(matrix).cpu()  # only to see whether it is refused
    found = _expect("the factor of 3·I, in float64,", factor, root)
    inverse = torch.linalg.solve_triangular(
        factor, _identity(device, 1, torch.float64), upper=False
    )
    if found.outcome == "works" and abs(float(inverse.cpu()[0, 0]) * root - 1) > 2.0**-46:
        return Probe("narrowed", "a float64 Cholesky solve has float32's accuracy")
    return found


LINEAR_ALGEBRA: dict[str, Callable[[torch.device], Probe]] = {
    "cholesky_ex": _cholesky,
    "solve_triangular": partial(_solution, partial(torch.linalg.solve_triangular, upper=False), 6),
    "cholesky_solve": partial(_solution, lambda a, b: torch.cholesky_solve(b, a), 3),
    "lstsq": partial(_solution, lambda a, b: torch.linalg.lstsq(a, b).solution, 6),
}
TRIALS: dict[str, Callable[[torch.device], Probe]] = {
    "float64": _float64,
    "float16": partial(_product, torch.float16),
    "bfloat16": partial(_product, torch.bfloat16),
    "float8": _float8,
    "fused_adamw": _fused_adamw,
    **LINEAR_ALGEBRA,
    "cholesky64": _cholesky64,
}


def autocast(vendor: Vendor, half: torch.dtype | None, device: torch.device) -> Probe:
    """The trial of autocast to the preferred 16-bit type."""
    if reason := dict(vendor.quirks(device)).get(NO_AUTOCAST):
        return Probe("absent", reason)
    if not half or not torch.amp.is_autocast_available(device.type):
        return Probe("absent", f"torch has no autocast for {device.type}")
    try:
        context = torch.autocast(device.type, half)
    except (AssertionError, RuntimeError) as error:  # torch's refusals; no kernel has run yet
        return Probe("absent", describe(error))
    with context:
        result = functional.linear(_identity(device, 2), _identity(device, 3))
    if result.dtype != half:
        return Probe("absent", f"under autocast, a linear layer gives {result.dtype}")
    return _expect("2·I times 3·I", result, 6)


def _attempt(
    feature: str, trial: Callable[[torch.device], Probe], vendor: Vendor, device: torch.device
) -> Probe:
    try:
        with without_autocast(device), vendor.watch_fallbacks(device) as fallbacks:
            found = trial(device)
    except Exception as error:
        names = _OTHER_NAMES.get(feature, f"(linalg[_.])?{feature}")
        return Probe("absent" if is_refusal(error, of=names) else "error", describe(error))
    if found.outcome == "works" and (on_host := fallbacks - {"_local_scalar_dense"}):
        return Probe("host-fallback", f"{', '.join(sorted(on_host))} ran on the host")
    return found


def probe(
    feature: str, trial: Callable[[torch.device], Probe], vendor: Vendor, device: torch.device
) -> Probe:
    first = _attempt(feature, trial, vendor, device)
    if first.outcome not in ("absent", "narrowed"):
        return first
    outcome: Outcome = "error" if first.outcome == "absent" else "wrong"
    if feature in vendor.guaranteed:
        return Probe(outcome, f"{vendor.label} is known to have it, and yet: {first.evidence}")
    for _ in range(_REFUSALS_NEEDED - 1):
        if (again := _attempt(feature, trial, vendor, device)).outcome != first.outcome:
            return Probe(outcome, f"first {first.evidence}; and then {again.evidence}")
    return first
