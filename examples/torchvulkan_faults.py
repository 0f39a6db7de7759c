"""Shows, with torch and torchvulkan alone, each kind of fault that docs/suites.md lists for it."""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor

importlib.import_module("torchvulkan")


def strided_out(device: str) -> Tensor:
    buffer = torch.zeros(4).to(device)
    torch.ones(2, out=buffer[::2])
    return buffer


def in_place_comparison(device: str) -> Tensor:
    return torch.tensor([1.0, 2.0]).to(device).eq_(2)


def float64_functions(device: str) -> Tensor:
    return torch.tensor([6.0], dtype=torch.float64).to(device).exp()


def float16_functions(device: str) -> Tensor:
    return torch.tensor([5e-4]).half().to(device).tanh()


def inverse_trigonometry(device: str) -> Tensor:
    return torch.tensor([0.5]).to(device).asin()


def promotion(device: str) -> Tensor:
    return torch.tensor([0, 1]).to(device).clamp(min=0.5)


def long_reduction(device: str) -> Tensor:
    return torch.arange(2.0**17).to(device).argmax()


def no_axes(device: str) -> Tensor:
    return torch.ones(()).to(device).flip(0)


FAULTS: list[Callable[[str], Tensor]] = [
    *(strided_out, in_place_comparison, float64_functions, float16_functions),
    *(inverse_trigonometry, promotion, long_reduction, no_axes),
]

if __name__ == "__main__":
    for fault in FAULTS:
        try:
            found = str(fault("vulkan").cpu().tolist())
        except (IndexError, RuntimeError) as error:
            found = repr(error)
        print(f"{fault.__name__}: {found}; on the CPU, {fault('cpu').tolist()}")
