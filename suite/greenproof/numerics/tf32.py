"""TF32: its rounding, torch's switches for it, and a vendor's switch for the like."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from greenfit.devices import Vendor
from greenfit.devices.switches import vendor_full_precision
from greenfit.devices.vendor import overridden
from greenproof.limits.budgets import TF32_U

MANTISSA_BITS = 10
BFLOAT16_CUT = 2.0**-7

_BACKENDS: Any = torch.backends
HAS_NEW_INTERFACE = hasattr(_BACKENDS, "fp32_precision")


def keep_mantissa_bits(x: Tensor, bits: int = MANTISSA_BITS) -> Tensor:
    """Float32 rounded to nearest with `bits` stored bits; other types as they are."""
    if x.dtype != torch.float32:
        return x
    dropped = 23 - bits
    rounded = (x.view(torch.int32) + (1 << dropped - 1)) >> dropped << dropped
    return torch.where(x.isnan(), x, rounded.view(torch.float32))


def is_allowed() -> bool:
    """What cuBLAS would be told now."""
    if HAS_NEW_INTERFACE:
        return bool(_BACKENDS.cuda.matmul.fp32_precision == "tf32")
    return bool(_BACKENDS.cuda.matmul.allow_tf32)


_open_blocks: Counter[str] = Counter()  # of `full_precision`, for each vendor that has one


def watch(vendor: Vendor) -> None:
    """Follow a vendor's switch by its use, since not every description can read it."""
    switch = vendor.full_precision
    if getattr(switch, "__func__", None) is Vendor.full_precision or vendor.name in _open_blocks:
        return

    @contextmanager
    def counted() -> Iterator[None]:
        with switch():
            _open_blocks[vendor.name] += 1
            try:
                yield
            finally:
                _open_blocks[vendor.name] -= 1

    _open_blocks[vendor.name] = 0
    vars(vendor)["full_precision"] = counted


def is_reduced(vendor: Vendor) -> bool:
    """Whether torch's switch or the vendor's would let a float32 product lose bits now."""
    if (reduced := vendor.reduced_precision()) is None:
        reduced = _open_blocks.get(vendor.name) == 0
    return reduced or is_allowed()


def _mode(switches: Any, kind: str) -> str:
    return str(getattr(getattr(switches, kind, None), "fp32_precision", "none"))


def operand_roundoff(vendor: Vendor, kind: str) -> float:
    """How far the switches let a float32 "matmul", "conv" or "rnn" cut its operands now."""
    if vendor.device_type == "cuda" and kind != "matmul":
        is_on = _mode(_BACKENDS.cudnn, kind) == "tf32"
        return TF32_U * (is_on if HAS_NEW_INTERFACE else _BACKENDS.cudnn.allow_tf32)
    if vendor.device_type in ("cpu", "xpu"):
        is_on = vendor.device_type == "xpu" and getattr(_BACKENDS.mkldnn, "allow_tf32", False)
        roundoffs = {"tf32": TF32_U, "bf16": BFLOAT16_CUT}
        return roundoffs.get(_mode(_BACKENDS.mkldnn, kind), TF32_U * bool(is_on))
    if vendor.device_type == "xla" and is_reduced(vendor):
        return BFLOAT16_CUT
    return TF32_U * is_reduced(vendor)


def set_up_code() -> list[str]:
    """Lines that give a fresh process these switches, where they are not torch's defaults."""
    if not HAS_NEW_INTERFACE:
        is_on = {"cuda.matmul": is_allowed(), "cudnn": _BACKENDS.cudnn.allow_tf32}
        changed = {name: on for name, on in is_on.items() if on != (name == "cudnn")}
        return [f"torch.backends.{name}.allow_tf32 = {on}" for name, on in changed.items()]
    kinds = {"cuda": ["matmul"], "cudnn": ["conv", "rnn"], "mkldnn": ["matmul", "conv", "rnn"]}
    return [
        f"torch.backends.{backend}.{kind}.fp32_precision = {mode!r}"
        for backend in kinds
        for kind in kinds[backend]
        if (mode := _mode(getattr(_BACKENDS, backend), kind))
        != ("tf32" if backend == "cudnn" else "none")
    ]


def _new_switches() -> dict[str, Any]:
    if not HAS_NEW_INTERFACE:
        return {}
    return {"all": _BACKENDS, "cuda": _BACKENDS.cuda.matmul, "mkldnn": _BACKENDS.mkldnn.matmul}


def flags() -> dict[str, object]:
    """Every switch as a caller would read it. A read that raises is a state like any other."""
    state: dict[str, object] = {
        f"{name}.fp32_precision": switch.fp32_precision for name, switch in _new_switches().items()
    }
    for name, read in (
        ("allow_tf32", lambda: _BACKENDS.cuda.matmul.allow_tf32),
        ("float32_matmul_precision", torch.get_float32_matmul_precision),
    ):
        try:
            state[name] = read()
        except RuntimeError:
            state[name] = "raises"
    return state


def reset() -> None:
    """Torch's defaults."""
    torch.set_float32_matmul_precision("highest")
    for switch in _new_switches().values():
        switch.fp32_precision = "none"


@contextmanager
def switched_off(vendor: Vendor) -> Iterator[None]:
    """cuDNN's switch too, which is on by default, and the vendor's own."""
    cudnn = _BACKENDS.cudnn
    with ExitStack() as stack:
        stack.enter_context(vendor_full_precision(vendor))
        for switch in (cudnn.conv, cudnn.rnn) if HAS_NEW_INTERFACE else ():
            stack.enter_context(overridden(switch, "fp32_precision", "ieee"))
        if not HAS_NEW_INTERFACE:
            stack.enter_context(overridden(cudnn, "allow_tf32", False))
        yield


INTERFACES = ("default", "allow_tf32", "set_float32_matmul_precision", "fp32_precision")


@contextmanager
def switched_on_through(interface: str) -> Iterator[None]:
    """TF32 as a caller might have left it. Ends with torch's defaults."""
    reset()
    if interface == "allow_tf32":
        _BACKENDS.cuda.matmul.allow_tf32 = True
    elif interface == "set_float32_matmul_precision":
        torch.set_float32_matmul_precision("high")
    elif interface == "fp32_precision":
        _BACKENDS.cuda.matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        reset()
