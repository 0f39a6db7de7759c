"""Shows, with torch alone, each fault of its CPU kernels that docs/findings.md lists.

Each function returns what torch gives and what is right. Those in CRASHES may end the process, and
run only when named: python tools/torch_cpu_faults.py [NAME]...
"""

import sys
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten
Pair = tuple[Tensor, Tensor]


def strided_out() -> Pair:
    x = torch.arange(6.0).view(2, 3)
    return aten._softmax(x, 1, False, out=torch.zeros(3, 2).T), x.softmax(1)


def reduced_out() -> Pair:
    x = torch.full((4,), 0.5)
    return aten.binary_cross_entropy(x, x, None, 2, out=torch.zeros(())), -4 * x[0].log()


def shared_out() -> Pair:
    x, (q, r) = torch.full((1, 1), 3.0), torch.zeros(2, 1, 1)
    return torch.linalg.qr(x, out=(q, r))[1], torch.linalg.qr(x)[1]


def long_logsumexp() -> Pair:
    x = torch.zeros(70_000)
    return x.half().logsumexp(0), x.logsumexp(0).half()


def long_pool() -> Pair:
    x = torch.full((1, 16, 16, 16), 64.0)
    return functional.adaptive_avg_pool3d(x.half(), (1, 1, 2)), x[:, :1, :1, :2].half()


def one_pass() -> Pair:
    x = (torch.randn(131_075) + 14_000).requires_grad_()
    gradient = torch.full_like(x, 1.4)
    [found] = torch.autograd.grad(functional.layer_norm(x, x.shape), x, gradient)
    return (found.abs().max() > 0.1).int(), torch.tensor(0)  # it is 0, as the outputs sum to 0


def rank_one() -> Pair:
    q = torch.linalg.qr(torch.full((17, 17), 1 + 1j)).Q
    return q.isnan().sum(), torch.tensor(0)


def conjugated_out() -> Pair:
    factors, right = torch.linalg.lu_factor(torch.eye(2) + 0j), torch.full((2, 2), 1j)
    base = torch.zeros_like(right)
    torch.linalg.lu_solve(*factors, right, left=False, out=base[:])
    return base.imag, right.imag


def alpha_zero() -> Pair:
    c, a, b = (torch.ones(1, *shape).bfloat16() for shape in ((64, 64), (64, 8), (8, 64)))
    return torch.baddbmm(c, a, b, beta=2, alpha=0), 2 * c


def spilled_nan() -> Pair:
    a, b = torch.ones(17, 33).bfloat16(), torch.ones(33, 31).bfloat16()
    a[1, 0] = torch.nan
    return (a @ b)[0], a[0] @ b


def wide_filter() -> Pair:
    x, weight = torch.randn(1, 4, 28, 43).bfloat16(), torch.randn(5, 4, 16, 16).bfloat16()
    return torch.conv2d(x, weight), torch.conv2d(x.float(), weight.float()).bfloat16()


def lost_step() -> Pair:
    x = torch.ones(16, dtype=torch.bfloat16, requires_grad=True)
    x.sum().backward()
    torch.optim.SGD([x], lr=0.5, fused=True).step()
    return x.detach(), torch.full((16,), 0.5).bfloat16()


def lost_depth() -> Pair:
    x = torch.full((1, 2, 2, 1, 1), -torch.inf)
    layouts = x.to(memory_format=torch.channels_last_3d), x
    found, right = (aten.max_pool3d_with_indices(each, [1, 1, 1])[1] for each in layouts)
    return found, right


def short_constant() -> Pair:
    one = torch.ones(1, dtype=torch.float64)
    return aten.hardsigmoid_backward(one, 0 * one), one / 6


def long_linspace() -> Pair:
    return torch.linspace(0, 1, 2**17 + 3, dtype=torch.half).isfinite().all(), torch.tensor(True)


def long_log_softmax() -> Pair:
    x = torch.zeros(2**16)
    return x.half().log_softmax(0), x.log_softmax(0).half()


def broadcast() -> Pair:
    x = torch.tensor([1.0, 0.0, 0.0])[:1].expand(3)
    return x.median(0).values, x[0]


def empty() -> Pair:
    y = torch.addmv(torch.ones(()), torch.ones(0, 3), torch.ones(3), beta=0.5)
    return torch.tensor(y.ndim), torch.tensor(1)


def gradient_layout() -> Pair:
    x, gradient = torch.randn(2, 1, 4, 3, 3)
    y = functional.instance_norm(x.requires_grad_())
    layouts = gradient.to(memory_format=torch.channels_last), gradient
    found, right = (torch.autograd.grad(y, x, each, retain_graph=True)[0] for each in layouts)
    return found, right


def strided_statistics() -> Pair:
    x, variance = torch.randn(5, 2, requires_grad=True), torch.tensor([1.0, 9.0, 4.0])[::2]
    found, right = (
        torch.autograd.grad(functional.batch_norm(x, torch.zeros(2), each), x, torch.ones(5, 2))[0]
        for each in (variance, variance.contiguous())
    )
    return found, right


def frozen_input() -> None:
    x = torch.randn(2, 6, 11, 4).to(memory_format=torch.channels_last)
    functional.group_norm(x, 1, torch.ones(6, requires_grad=True)).sum().backward()


def narrow() -> None:
    """On a CPU with AMX, the kernels read and write outside their tensors."""
    x, weight = torch.ones(2, 6, 5, 1).bfloat16(), torch.ones(2, 3, 1, 3).bfloat16()
    for _ in range(100):
        torch.full((10_000,), 1e20)
        if functional.conv2d(x, weight, None, (1, 3), (0, 1), groups=2).ne(3).any():
            sys.exit("narrow is WRONG")


def narrow_index() -> None:
    """The kernel takes the index and the source to be as wide as the target."""
    index = torch.tensor([[0], [1]]).expand(2, 87)
    if torch.zeros(2, 130).scatter_add_(0, index, torch.ones(2, 87))[:, 87:].any():
        sys.exit("narrow_index is WRONG")


def padded_patches() -> None:
    """On a CPU with float16 arithmetic, the kernel writes outside its tensors."""
    for _ in range(20):
        torch.conv2d(torch.ones(1, 3, 32, 32).half(), torch.ones(5, 3, 16, 16).half(), None, 16, 3)


def sliced() -> None:
    for length in (130, 4099) * 10:
        x = torch.randn(2, 2 * length, dtype=torch.complex64)[:, 1::2]
        torch.fft.fftn(x), torch.fft.fftn(x.to(torch.complex128))


FAULTS: list[Callable[[], Pair]] = [
    *(strided_out, reduced_out, alpha_zero, short_constant, long_linspace, long_log_softmax),
    *(conjugated_out, spilled_nan, wide_filter, lost_step, lost_depth),
    *(broadcast, empty, gradient_layout, strided_statistics, long_logsumexp, rank_one),
    *(long_pool, one_pass, shared_out),
]
CRASHES = {
    each.__name__: each for each in (frozen_input, narrow, narrow_index, padded_patches, sliced)
}

if __name__ == "__main__":
    torch.manual_seed(0)
    for name in sys.argv[1:]:
        CRASHES[name]()
    for fault in FAULTS:
        found, right = fault()
        roundoff = 8 * torch.finfo(right.dtype).eps if right.is_floating_point() else 0
        is_right = (
            found.double() - right.double()
        ).abs().max() <= roundoff * right.double().abs().max()
        print(fault.__name__, "is right in this torch" if is_right else "is WRONG")
