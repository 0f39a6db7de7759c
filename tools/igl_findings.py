"""Shows what greenproof finds in igl 0.14.1, with igl and torch alone. It needs no GPU.

python tools/igl_findings.py
"""

import torch
from igl.core.kernel import GreenKernel
from igl.core.solver import direct_solve_weights
from igl.device import CudaBackend


def kernel_at(operator: str, t: float, sigma: float) -> float:
    """G(t, σ), from a kernel of one anchor, one scale and one dimension."""
    kernel = GreenKernel(1, n_anchors=1, n_scales=1, operator=operator)
    with torch.no_grad():
        kernel.anchor_positions.zero_()
        kernel.log_sigma.copy_(torch.tensor(sigma).log())
        return float(kernel(torch.tensor([[t]])) / kernel.rank_importance.sigmoid())


def main() -> None:
    torch.manual_seed(0)
    phi, y = torch.rand(1024, 32), torch.randn(1024, 3)
    patterns = {direct_solve_weights(phi, y, l2=1e-3).numpy().tobytes() for _ in range(50)}
    print(f"1. Bit patterns in 50 equal solves on torch {torch.__version__}: {len(patterns)}")

    left, right = (kernel_at("soft_box", t, sigma=0.5) for t in (-2.1, 2.1))
    print(f"2. soft_box is even, yet G(-2.1) = {left:.4e} and G(2.1) = {right:.4e}")

    print(f"3. cauchy at t = σ is 0.5, yet at 0.007 it is {kernel_at('cauchy', 0.007, 0.007):.6f}")

    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    with CudaBackend().precision():
        pass
    print(f"4. fp32_precision was {before!r} before a fit, and is {matmul.fp32_precision!r} after")

    matmul.fp32_precision = "tf32"
    try:
        with CudaBackend().precision():
            print("5. A caller may set fp32_precision")
    except RuntimeError as error:
        print(f"5. A caller's fp32_precision = 'tf32' makes a fit raise: {error!s:.60}")


if __name__ == "__main__":
    main()
