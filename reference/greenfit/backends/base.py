"""The `Backend` protocol, and the behaviour that the branches share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass
from typing import ClassVar, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from greenfit import arguments, mixed
from greenfit.blocks import FEW_LAUNCHES, IN_CACHE, Blocking
from greenfit.devices import capabilities, vendor_of
from greenfit.devices.switches import matmul_precision, vendor_full_precision
from greenfit.errors import ArgumentError
from greenfit.solvers import SOLVERS, Readout, once


@dataclass(frozen=True)
class Choices:
    """What a backend settles on for one device."""

    loop_solver: str
    final_solver: str
    fused_optimizer: bool
    accumulator: torch.dtype
    blocking: Blocking = FEW_LAUNCHES
    compiled: bool = False
    replayed: bool = False  # from a graph, wherever that turns out to be possible

    def as_dict(self) -> dict[str, object]:
        return asdict(self) | {"accumulator": str(self.accumulator).removeprefix("torch.")}


def blocking_for(device: torch.device) -> Blocking:
    """Blocks that suit a CPU's cache would only add launches anywhere else."""
    return IN_CACHE if device.type == "cpu" else FEW_LAUNCHES


@runtime_checkable
class Backend(Protocol):
    """All that differs between devices. A backend is a policy, and holds no device."""

    @property
    def name(self) -> str: ...
    @property
    def kernel_path(self) -> str: ...
    def choices(self, device: torch.device) -> Choices: ...
    def solve(self, phi: Tensor, y: Tensor, l2: float, *, final: bool = False) -> Readout: ...
    def optimizer(self, parameters: list[nn.Parameter], lr: float) -> torch.optim.Optimizer: ...
    def snapshot(self, model: nn.Module) -> dict[str, Tensor]: ...
    def precision(self, device: torch.device) -> AbstractContextManager[None]: ...
    def encode(self, encoder: nn.Sequential, x: Tensor) -> Tensor: ...
    def backward(self, loss: Tensor, latents: Tensor, encoder: nn.Sequential) -> None: ...
    def end_step(self, device: torch.device) -> None: ...
    def read(self, values: Tensor) -> list[float]: ...


@dataclass(frozen=True, kw_only=True)
class BaseBackend(ABC):
    """`solver` overrides the loop's solver. `mixed` runs the encoder in a reduced type.

    `compile` runs each step through `torch.compile`, wholly in float32.
    """

    name: ClassVar[str]
    kernel_path: ClassVar[str] = "fast"

    solver: str | None = None
    mixed: str | None = None
    compile: bool = False

    def __post_init__(self) -> None:
        if self.solver is not None:
            arguments.require_choice("solver", self.solver, SOLVERS)
        if self.mixed is not None:
            arguments.require_choice("mixed", self.mixed, mixed.MODES)
        if self.compile and self.mixed is not None:
            raise ArgumentError("compile runs the whole step in float32; omit it or mixed")

    @abstractmethod
    def choices(self, device: torch.device) -> Choices: ...

    def solve(self, phi: Tensor, y: Tensor, l2: float, *, final: bool = False) -> Readout:
        choices = self.choices(phi.device)
        if final:
            return once(choices.final_solver, phi, y, l2)
        return SOLVERS[choices.loop_solver](phi, y, l2)

    def _final_solver(self, usual: str) -> str:
        """Whoever needs float64 in the loop needs it at the end."""
        return "device64" if self.solver == "device64" else usual

    def optimizer(self, parameters: list[nn.Parameter], lr: float) -> torch.optim.Optimizer:
        fused = self.choices(parameters[0].device).fused_optimizer
        return torch.optim.AdamW(parameters, lr=lr, fused=fused or None)

    def snapshot(self, model: nn.Module) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in model.state_dict().items()}

    @contextmanager
    def precision(self, device: torch.device) -> Iterator[None]:
        with matmul_precision(tf32=False), vendor_full_precision(vendor_of(device)):
            yield

    def encoder_dtype(self, device: torch.device) -> torch.dtype:
        """The type in which the encoder multiplies."""
        if self.mixed is None:
            return torch.float32
        can = capabilities(device)
        dtype = {
            "half": can.half,
            "float16": torch.float16 if can.float16 else None,
            "bfloat16": torch.bfloat16 if can.bfloat16 != "absent" else None,
            "float8": can.half if can.float8 else None,
        }[self.mixed]
        if dtype is None:
            raise ArgumentError(f"mixed={self.mixed!r} needs a type that {device} lacks; omit it")
        return dtype

    def encode(self, encoder: nn.Sequential, x: Tensor) -> Tensor:
        if self.mixed is None:
            latents: Tensor = encoder(x)
            return latents
        dtype, float8 = self.encoder_dtype(x.device), self.mixed == "float8"
        if capabilities(x.device).autocast and not float8:
            return mixed.autocast(encoder, x, dtype)
        return mixed.cast_by_hand(encoder, x, dtype, float8=float8)

    def backward(self, loss: Tensor, latents: Tensor, encoder: nn.Sequential) -> None:
        if self.encoder_dtype(loss.device) == torch.float16 and latents.requires_grad:
            mixed.scaled_backward(loss, latents, encoder)
        else:
            torch.autograd.backward(loss)

    def end_step(self, device: torch.device) -> None:
        vendor_of(device).end_step(device)

    def read(self, values: Tensor) -> list[float]:
        """The one host transfer of an epoch."""
        return values.cpu().tolist()
