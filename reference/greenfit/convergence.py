"""The one-off and final Cholesky solves, which iterate until their error is known to be small.

docs/tolerances.md derives the estimates. They are kept on the host, so this is not for a step.
"""

import math
from collections.abc import Iterator
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from greenfit import normal_equations, split_products
from greenfit.blocks import row_blocks
from greenfit.normal_equations import NORM_FLOOR, Readout, Rows
from greenfit.precision import full_precision
from greenfit.split_products import Doubles, on_host

TOLERANCE = 1e-4  # of each target's weights, relative and in the 2-norm

_PLAIN_REFINEMENTS = 3
_CAREFUL_REFINEMENTS = 8
_SLOPE_ROUNDINGS = 4  # of a sum in runs; 1.5 to 3 are usual
_SPLIT_GAIN = 2.0**-18  # the size of the last digit, whose products alone round
_LARGEST_CONDITION = 6000  # in 1/u; past it, even two factors miss the smallest eigenvalue
_WIDENED_AT_ONCE = 2**21  # elements of Φ


def _norms(columns: Doubles) -> Doubles:
    norms: Doubles = np.sqrt(np.square(columns).sum(axis=0))
    return norms


def _inverse(lower: Tensor) -> Tensor:
    identity = torch.eye(len(lower), dtype=lower.dtype, device=lower.device)
    inverse: Tensor = torch.linalg.solve_triangular(lower, identity, upper=False)
    return inverse


class _Problem:
    """A is ΦᵀΦ + λI. Products with Φ are taken at `place`, and A is factorised beside `gram`."""

    def __init__(self, rows: Rows, l2: float, place: torch.device, method: str) -> None:
        self.given, self.l2, self.place, self.is_hybrid = rows, l2, place, method == "hybrid"
        self.dtype = torch.float64 if method == "device64" else torch.float32
        self.rows = 0
        squares: list[Tensor] = []

        def counted() -> Iterator[tuple[Tensor, Tensor]]:
            for phi, y in self.blocks():
                self.rows += len(phi)
                squares.append((y * y).sum(0))
                yield phi, y

        self.gram, self.right = map(self.beside_factor, normal_equations.gram_and_right(counted()))
        self.factor = normal_equations.factorise(self.gram, l2)

        diagonal, kind = on_host(self.gram.diagonal()), torch.finfo(self.dtype)
        self.mean_square = max(float(np.sqrt(diagonal).mean()), NORM_FLOOR) ** 2
        self.ridge = l2 * self.mean_square
        self.trace = float(diagonal.sum()) + self.ridge
        self.unit, self.underflow = kind.eps / 2, kind.tiny * self.rows * len(diagonal)
        self.gram_roundoff = self.unit * (1 + math.sqrt(self.rows / len(diagonal)))
        self.gram_error = self.gram_roundoff * self.trace + self.underflow
        y_squares, self.right_on_host = on_host(reduce(torch.add, squares)), on_host(self.right)
        self.y_size = np.sqrt(y_squares / self.rows + kind.tiny)
        # For weights that cancel to nothing: a share of what one row of noise would give.
        self.least_allowed = TOLERANCE * self.y_size / np.sqrt(self.trace)
        self.is_zero = (y_squares == 0) & ~self.right_on_host.any(axis=0)
        self.least_eigenvalue, self.is_sharp = self.ridge, False  # a lower bound

    def blocks(self) -> Iterator[tuple[Tensor, Tensor]]:
        for phi, y in self.given():
            size = len(phi) if phi.dtype == self.dtype else _WIDENED_AT_ONCE // phi.shape[1] + 1
            for part in zip(row_blocks(phi, size), row_blocks(y, size), strict=True):
                yield part[0].to(self.dtype), part[1].to(self.dtype)

    def beside_factor(self, tensor: Tensor) -> Tensor:
        return tensor.cpu().double() if self.is_hybrid else tensor

    def beside_phi(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype).to(self.place)

    def allowed(self, weights: Doubles) -> Doubles:
        return np.where(self.is_zero, math.inf, TOLERANCE * _norms(weights))

    def accurate_slope(self, weights: Doubles) -> Doubles:
        if self.dtype == torch.float32:
            return split_products.slope(self.blocks(), weights)
        return on_host(normal_equations.slope(self.blocks(), torch.tensor(weights).to(self.place)))

    def slope_error(self, weights: Doubles) -> Doubles:
        """Of Φᵀr in plain products. The size of r follows from the normal equations."""
        explained = (weights * (self.right_on_host + self.ridge * weights)).sum(axis=0) / self.rows
        square = np.maximum(self.y_size**2 - explained, 0) + (self.y_size / 8) ** 2
        error: Doubles = _SLOPE_ROUNDINGS * self.unit * np.sqrt(self.trace * square)
        return error

    def sharpen(self) -> None:
        """The ridge bounds the smallest eigenvalue for free. The factor may bound it better."""
        if not self.is_sharp:
            inverse_trace = np.square(on_host(_inverse(self.factor.lower))).sum()
            self.least_eigenvalue = max(self.ridge, 1 / inverse_trace - self.gram_error)
            self.is_sharp = True

    def is_within(self, error: Doubles, weights: Doubles) -> bool:
        """`error` is yet to be multiplied by A⁻¹."""
        allowed = self.allowed(weights)
        if not (error <= self.least_eigenvalue * allowed).all():
            self.sharpen()
        return bool((error <= self.least_eigenvalue * allowed).all())


def _by_plain_refinement(problem: _Problem) -> tuple[Tensor, bool]:
    """After a correction d, the error is A⁻¹Ed for the Gram's error E, plus the slope's noise."""
    factor = problem.factor
    weights = factor.solve(problem.right)
    if problem.dtype == torch.float64:  # mostly as good already as float32 can hold
        found = on_host(weights)
        if problem.is_within(problem.gram_error * _norms(found) * TOLERANCE * 2**24, found):
            return weights, True
    for _ in range(_PLAIN_REFINEMENTS):
        rounded = problem.beside_phi(weights)
        slope = problem.beside_factor(normal_equations.slope(problem.blocks(), rounded))
        weights = problem.beside_factor(rounded)
        correction = factor.correction(weights, slope, problem.l2)
        found, change = on_host(weights := weights - correction), _norms(on_host(correction))
        noise = problem.slope_error(found) + problem.underflow
        if not problem.is_within(noise, found):
            break
        # The noise is only estimated. Where it matters, a small correction must bear that out.
        is_quiet = (change <= problem.allowed(found)).all() or problem.is_within(4 * noise, found)
        if is_quiet and problem.is_within(problem.gram_error * change + noise, found):
            return weights, True
    return weights, False


def _inverse_root(problem: _Problem) -> tuple[Tensor, float] | None:
    """W with WWᵀ ≈ A⁻¹, as good as QR's, by shifted CholeskyQR2; and the error per correction.

    A shift makes the first factor exist. Φ times its inverse is then conditioned well enough for a
    second Gram, which restores what the shift and the first one's rounding lost.
    """
    shift = 4 * problem.gram_error / problem.mean_square
    shifted = normal_equations.factorise(problem.gram, problem.l2 + shift)
    first = problem.beside_phi(_inverse(shifted.lower).T)
    products = (phi @ first for phi, _ in problem.blocks())
    gram = problem.beside_factor(reduce(torch.add, (each.T @ each for each in products)))
    first = problem.beside_factor(first)
    lower, info = torch.linalg.cholesky_ex(gram + (problem.ridge * first).T @ first)
    if shifted.info.cpu() or info.cpu():
        return None
    root = first @ (second := _inverse(lower).T)
    problem.least_eigenvalue = max(problem.ridge, 1 / np.square(on_host(root)).sum())
    if not problem.unit * problem.trace < _LARGEST_CONDITION * problem.least_eigenvalue:
        return None
    return root, 2 + problem.gram_roundoff * float(np.square(on_host(second)).sum())


def _by_careful_refinement(problem: _Problem, start: Tensor | None) -> Tensor | None:
    """`start` is where plain refinement stopped, if the first factor exists."""
    gain_of_digits = 2 * _SPLIT_GAIN if problem.dtype == torch.float32 else 1
    if start is not None and 4 * problem.gram_error < problem.least_eigenvalue:
        root, gain = _inverse(problem.factor.lower).T, problem.gram_error / problem.least_eigenvalue
    elif found := _inverse_root(problem):
        (root, gain), start = found, None
    else:
        return None

    def times_inverse(columns: Doubles) -> Doubles:
        scale = np.where(norms := _norms(columns), norms, 1)  # lest float32 underflow
        scaled = torch.from_numpy(columns / scale).to(root.dtype).to(root.device)
        product: Doubles = on_host(root @ (root.T @ scaled)) * scale
        return product

    weights = times_inverse(problem.right_on_host) if start is None else on_host(start)
    for _ in range(_CAREFUL_REFINEMENTS):
        slope = problem.accurate_slope(weights) + problem.ridge * weights
        weights = weights - (correction := times_inverse(slope))
        noise = gain_of_digits * problem.slope_error(weights) / problem.least_eigenvalue
        error = gain * _norms(correction) + noise
        if not np.isfinite(error).all():
            break
        if (error <= np.maximum(problem.allowed(weights), problem.least_allowed)).all():
            return torch.from_numpy(weights)
    return None


def _converged(problem: _Problem) -> Tensor | None:
    if not (math.isfinite(problem.trace) and np.isfinite(problem.y_size).all()):
        return None
    weights, is_done = (None, False) if problem.factor.info.cpu() else _by_plain_refinement(problem)
    return weights if is_done else _by_careful_refinement(problem, weights)


def solve(rows: Rows, l2: float, place: torch.device, method: str) -> Readout:
    """The flag is set only if the weights are within `TOLERANCE`."""
    with full_precision(place), np.errstate(all="ignore"):
        weights = _converged(problem := _Problem(rows, l2, place, method))
    if weights is None:
        weights = torch.full(problem.right.shape, math.nan, device="cpu")
    weights = weights.float().to(place)
    return Readout(weights, weights.sum().abs() < math.inf)
