"""Shows, with torch and torchvulkan alone, each kind of fault that docs/findings.md lists."""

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


def promotion_of_a_product(device: str) -> Tensor:
    large = torch.tensor([2**40]).to(device)
    return torch.zeros(1).to(device).addcmul(large, large)


def unsigned_quotient(device: str) -> Tensor:
    return torch.tensor([200], dtype=torch.uint8).to(device).div(-2, rounding_mode="trunc")


def negative_zero(device: str) -> Tensor:
    return torch.tensor([-0.0]).to(device).pow(torch.tensor([-1.0]).to(device))


def large_divisor(device: str) -> Tensor:
    return torch.tensor([6e4]).half().to(device).div(65539)


def strided_info(device: str) -> Tensor:
    a, info = torch.eye(2).repeat(3, 1, 1).to(device), torch.ones(6).int().to(device)
    torch.linalg.cholesky_ex(a, check_errors=True, out=(torch.empty_like(a), info[::2]))
    return info


def long_iteration(device: str) -> Tensor:
    a = torch.randn(129, 129, generator=torch.Generator().manual_seed(0))
    spectrum: Tensor = torch.linalg.eigvalsh((a + a.T).to(device))
    return spectrum.cpu().square().sum() / (a + a.T).square().sum()


def long_reduction(device: str) -> Tensor:
    return torch.arange(2.0**17).to(device).argmax()


def no_axes(device: str) -> Tensor:
    return torch.ones(()).to(device).flip(0)


FAULTS: list[Callable[[str], Tensor]] = [
    *(strided_out, in_place_comparison, float64_functions, float16_functions),
    *(inverse_trigonometry, promotion, promotion_of_a_product),
    *(unsigned_quotient, negative_zero, large_divisor, strided_info, long_iteration),
    *(long_reduction, no_axes),
]

if __name__ == "__main__":
    for fault in FAULTS:
        try:
            found = str(fault("vulkan").cpu().tolist())
        except (IndexError, RuntimeError) as error:
            found = repr(error)
        print(f"{fault.__name__}: {found}; on the CPU, {fault('cpu').tolist()}")
