"""The one-off and final Cholesky solves, which iterate until their error is known to be small.

Let A = ΦᵀΦ + λI, and let its factor be that of A + E, where ‖E‖ is about γu · trace A, with
γ = 1 + √(N/R). A's smallest eigenvalue is at least λ, and at least 1/‖L⁻¹‖²_F − 16‖E‖.

1. After a correction d, the error is A⁻¹(Ed + δ), where δ is the rounding of Φᵀr. A few plain
   refinements try to bring that within the tolerance; an easy problem takes one. Both terms are
   estimated and measured, and the larger figure counts, since equal terms round alike and defeat
   an estimate.
   - A⁻¹E is at least 16 times the ratio of the first two corrections, or at first of d to w.
   - δ is estimated as 4u ‖Φ‖_F rms(r), and measured by also summing each residual in two random
     parts, which round independently. Rounding r itself adds u√κ/2.
2. Otherwise Φᵀ(Φw − y) is taken from operands that are split into short digits (Ozaki's scheme), so
   that a correction measures the error. A last one, with the factor applied in float64, must agree.
3. If ‖E‖ is over a quarter of the smallest eigenvalue, or that fails, the factor is first replaced
   by one as good as QR's (shifted CholeskyQR2).

λ comes from the Gram's diagonal, whose rounding grows with N on categorical features. So the
columns' norms are also summed by a reduction, and if the difference δλ moves the weights by a tenth
of the tolerance, as measured by δλ·A⁻¹w, the solve is repeated with the better λ.

These are estimates and no proof: the tests hold them against float64, and against 60 digits. They
are kept on the host, so this is not for a step.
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
_CAREFUL_REFINEMENTS = 12
_SLOPE_ROUNDINGS = 4  # of a sum in runs, where they are independent; 1.5 to 3 are usual
_MEASURED_MARGIN = 1.5  # on the slope's measured noise, which holds that of two sums
_FEW_ANCHORS = 32  # noise in fewer dimensions is often small by chance, and needs more margin
_CONTRACTION_MARGIN = 16  # on the ratio of two corrections, as a measure of what the next leaves
_SPLIT_GAIN = 2.0**-20  # of split products over plain ones, whose roundings may all agree
_LARGEST_CONDITION = 6000  # in 1/u; past it, even two factors miss the smallest eigenvalue
_WIDENED_AT_ONCE = 2**21  # elements of Φ
_SQUARED_AT_ONCE = 2**18  # elements of Φ, which stay in the cache
_RIDGE_SHARE = 0.1  # of the tolerance, for the error of λ
_SAFE_SQUARES = 1e20  # targets past this, or its reciprocal, are rescaled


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
        # A running sum: a small tensor kept from each block would fragment the host's heap.
        squares: Tensor | None = None
        self._column_squares: Tensor | None = None

        def counted() -> Iterator[tuple[Tensor, Tensor]]:
            nonlocal squares
            for phi, y in self.blocks():
                self.rows += len(phi)
                of_block = (y * y).sum(0)
                squares = of_block if squares is None else squares + of_block
                self._add_column_squares(phi)
                yield phi, y

        products = normal_equations.gram_and_right(counted(), normal_equations.gram_in_strips)
        self.gram, self.right = map(self.beside_factor, products)
        self.factor = normal_equations.factorise(self.gram, l2)
        assert squares is not None
        self.y_squares, self.right_on_host = on_host(squares), on_host(self.right)

        self.diagonal, kind = on_host(self.gram.diagonal()), torch.finfo(self.dtype)
        anchors = len(self.diagonal)
        self.ridge = l2 * max(float(np.sqrt(self.diagonal).mean()), NORM_FLOOR) ** 2
        self.trace = self.diagonal.sum() + self.ridge
        self.unit, self.underflow = kind.eps / 2, kind.tiny * self.rows * anchors
        self.gram_roundoff = self.unit * (1 + math.sqrt(self.rows / anchors))
        self.gram_error = self.gram_roundoff * self.trace + self.underflow
        self.least_eigenvalue = np.float64(self.ridge)  # a lower bound

    def blocks(self) -> Iterator[tuple[Tensor, Tensor]]:
        for phi, y in self.given():
            size = len(phi) if phi.dtype == self.dtype else _WIDENED_AT_ONCE // phi.shape[1] + 1
            for part in zip(row_blocks(phi, size), row_blocks(y, size), strict=True):
                yield part[0].to(self.dtype), part[1].to(self.dtype)

    def _add_column_squares(self, phi: Tensor) -> None:
        """By a reduction, which sums in a tree where a product may keep one running sum."""
        if self.dtype == torch.float32:
            for part in row_blocks(phi, _SQUARED_AT_ONCE // phi.shape[1] + 1):
                squares, earlier = (part * part).sum(0), self._column_squares
                self._column_squares = squares if earlier is None else earlier + squares

    def correct_ridge(self, weights: Tensor) -> bool:
        """Whether λ had to change, as the rounding of the Gram's diagonal had moved the weights.

        Equal terms round alike, so categorical features bias that diagonal in proportion to N.
        """
        if self._column_squares is None or not self.ridge:
            return False
        mean_norm = float(np.sqrt(on_host(self._column_squares)).mean())
        ridge = self.l2 * max(mean_norm, NORM_FLOOR) ** 2
        if not (bias := abs(ridge - self.ridge)) > _RIDGE_SHARE * TOLERANCE * ridge:
            return False
        solved = self.factor.solve(weights.to(self.gram.dtype).to(self.gram.device))
        if (bias * _norms(on_host(solved)) <= _RIDGE_SHARE * self.allowed(on_host(weights))).all():
            return False
        self.l2 *= ridge / self.ridge
        self.ridge = self.least_eigenvalue = np.float64(ridge)
        self.factor = normal_equations.factorise(self.gram, self.l2)
        return True

    def beside_factor(self, tensor: Tensor) -> Tensor:
        return tensor.cpu().double() if self.is_hybrid else tensor

    def beside_phi(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype).to(self.place)

    def sharpen(self) -> None:
        """The ridge bounds the smallest eigenvalue for free. The factor may bound it better."""
        inverse_trace = np.square(on_host(_inverse(self.factor.lower))).sum()
        by_factor = 1 / inverse_trace - _CONTRACTION_MARGIN * self.gram_error
        self.least_eigenvalue = np.fmax(self.least_eigenvalue, by_factor)

    def allowed(self, weights: Doubles) -> Doubles:
        return np.where(self.y_squares == 0, math.inf, TOLERANCE * _norms(weights))

    def slope_noise(self, weights: Doubles) -> Doubles:
        """What the rounding of Φᵀr does to the weights. ‖r‖ follows from the normal equations."""
        explained = (weights * (self.right_on_host + self.ridge * weights)).sum(axis=0)
        squares = np.maximum(self.y_squares - explained, 0) + self.y_squares / 64
        rounding = _SLOPE_ROUNDINGS * self.unit * np.sqrt(self.trace * squares / self.rows)
        noise: Doubles = rounding / self.least_eigenvalue
        return noise


def _noise_floor(problem: _Problem, weights: Doubles, noise: Doubles) -> Doubles:
    """The error that no plain refinement removes. `noise` is the measured effect of the slope's."""
    size, least = _norms(weights), problem.least_eigenvalue
    of_slope = np.maximum(problem.slope_noise(weights), _MEASURED_MARGIN * noise)
    of_slope *= 1 + _FEW_ANCHORS / len(weights)
    of_residual = problem.unit / 2 * np.sqrt(problem.trace / least) * size
    floor: Doubles = np.hypot(of_slope, of_residual) + problem.underflow / least
    return floor


def _by_plain_refinement(problem: _Problem) -> tuple[Tensor, bool]:
    """With the first factor. Returns the weights, and whether they are within the tolerance."""
    factor, targets = problem.factor, len(problem.y_squares)
    weights = factor.solve(problem.right)
    # In float64, even the worst case is mostly finer than float32 can hold.
    is_float64 = problem.dtype == torch.float64
    if is_float64 and problem.unit * problem.rows * problem.trace < 2.0**-22 * problem.ridge:
        return weights, True
    changes: list[Doubles] = []
    for _ in range(_PLAIN_REFINEMENTS):
        rounded = problem.beside_phi(weights)
        both = problem.beside_factor(normal_equations.slope_and_noise(problem.blocks(), rounded))
        weights = problem.beside_factor(rounded)
        both = factor.correction(torch.cat([weights, 0 * weights], dim=1), both, problem.l2)
        found, sizes = on_host(weights := weights - both[:, :targets]), _norms(on_host(both))
        changes.append(sizes[:targets])
        effect, allowed = sizes[targets:], problem.allowed(found)
        floor = _noise_floor(problem, found, effect)
        if len(changes) == 1 and not (floor <= allowed).all():
            problem.sharpen()
            floor = _noise_floor(problem, found, effect)
        if not (floor <= allowed).all():
            break
        # Later corrections are mostly noise, and say nothing of the contraction.
        earlier, later = [_norms(found), *changes][:3][-2:]
        measured = _CONTRACTION_MARGIN * later / earlier
        contraction = np.fmax(problem.gram_error / problem.least_eigenvalue, measured)
        if (contraction * changes[-1] + floor <= allowed).all():
            return weights, True
    return weights, False


def _inverse_root(problem: _Problem) -> tuple[Tensor, float] | None:
    """W with WWᵀ ≈ A⁻¹, as good as QR's, by shifted CholeskyQR2; and the second Gram's error.

    A shift makes the first factor exist. Φ times its inverse is then conditioned well enough for a
    second Gram, which restores what the shift and the first one's rounding lost.
    """
    gram, anchors = problem.gram, len(problem.gram)
    diagonal = gram * torch.eye(anchors, dtype=gram.dtype, device=gram.device)
    for shift in 4 * problem.gram_roundoff, problem.unit * problem.rows:  # usual, and worst
        shifted = normal_equations.factorise(gram + anchors * shift * diagonal, problem.l2)
        if not shifted.info.cpu():
            break
    else:
        return None
    first = problem.beside_phi(_inverse(shifted.lower).T)
    products = (phi @ first for phi, _ in problem.blocks())
    gram = problem.beside_factor(reduce(torch.add, map(normal_equations.gram_in_strips, products)))
    first = problem.beside_factor(first)
    lower, info = torch.linalg.cholesky_ex(gram + (problem.ridge * first).T @ first)
    root = first @ (second := _inverse(lower).T)
    squares = np.square(on_host(root)).sum(axis=1)
    problem.least_eigenvalue = np.fmax(problem.ridge, 1 / squares.sum())
    # With the columns scaled alike, since Cholesky does not mind their scales.
    scaled = anchors * float(squares @ problem.diagonal)
    condition = min(scaled, problem.trace / problem.least_eigenvalue)
    if info.cpu() or not problem.unit * condition < _LARGEST_CONDITION:
        return None
    return root, problem.gram_roundoff * float(np.square(on_host(second)).sum())


def _careful_correction(
    problem: _Problem, root: Tensor, weights: Doubles, *, is_check: bool
) -> Doubles:
    """A check also avoids float32 in applying the root, and long sums in float64."""
    if problem.dtype == torch.float32:
        slope = split_products.slope(problem.blocks(), weights)
    else:
        placed = torch.from_numpy(weights).to(problem.place)
        product = normal_equations.product_in_runs if is_check else torch.matmul
        slope = on_host(normal_equations.slope(problem.blocks(), placed, product))
    return _times_inverse(
        root.cpu().double() if is_check else root, slope + problem.ridge * weights
    )


def _times_inverse(root: Tensor, columns: Doubles) -> Doubles:
    scale = np.where(norms := _norms(columns), norms, 1)  # lest float32 underflow
    scaled = torch.from_numpy(columns / scale).to(root.dtype).to(root.device)
    product: Doubles = on_host(root @ (root.T @ scaled)) * scale
    return product


def _by_careful_refinement(
    problem: _Problem, root: Tensor, perturbation: float, start: Tensor | None = None
) -> Tensor | None:
    """With a slope so exact that each correction measures the error. root·rootᵀ is about A⁻¹.

    A correction's own rounding can hide an error, so a finer one must agree that none is left.
    """
    # Weights that cancel to nothing are held to what one row of noise would give.
    least_allowed = TOLERANCE * np.sqrt(problem.y_squares / problem.rows / problem.trace)
    gain = _SPLIT_GAIN if problem.dtype == torch.float32 else 1
    weights = _times_inverse(root, problem.right_on_host) if start is None else on_host(start)
    for is_check in False, True:
        for _ in range(_CAREFUL_REFINEMENTS):
            correction = _careful_correction(problem, root, weights, is_check=is_check)
            measured, weights = weights, weights - correction
            error = (2 + perturbation) * _norms(correction) + gain * problem.slope_noise(weights)
            if not np.isfinite(error).all():
                return None
            if (error <= np.maximum(problem.allowed(weights), least_allowed)).all():
                break
        else:
            return None
    return torch.from_numpy(measured)


def _refined(problem: _Problem) -> Tensor | None:
    if not problem.factor.info.cpu():
        weights, is_done = _by_plain_refinement(problem)
        if is_done:
            return weights
        if (perturbation := problem.gram_error / problem.least_eigenvalue) < 1 / 4:
            root = _inverse(problem.factor.lower).T
            refined = _by_careful_refinement(problem, root, perturbation, weights)
            if refined is not None:
                return refined
    found = _inverse_root(problem)
    return _by_careful_refinement(problem, *found) if found else None


def _converged(problem: _Problem) -> Tensor | None:
    weights = _refined(problem)
    return _refined(problem) if weights is not None and problem.correct_ridge(weights) else weights


def _of_scaled_targets(problem: _Problem, method: str) -> Tensor | None:
    """For targets whose squares leave float32's range."""
    largest = reduce(np.maximum, (np.abs(on_host(y)).max(axis=0) for _, y in problem.given()))
    if not np.isfinite(largest).all():
        return None
    exponents = np.frexp(largest)[1].clip(-120, 120)
    factors = torch.from_numpy(np.ldexp(1.0, -exponents)).float().to(problem.place)
    rows, l2, place = problem.given, problem.l2, problem.place
    scaled = _Problem(lambda: ((phi, y * factors) for phi, y in rows()), l2, place, method)
    if (weights := _converged(scaled)) is None:
        return None
    return torch.from_numpy(np.ldexp(on_host(weights), exponents))


def _readout(problem: _Problem, method: str) -> Readout:
    weights = None
    is_safe = (np.abs(np.log(problem.y_squares)) < math.log(_SAFE_SQUARES)).all()
    if math.isfinite(problem.trace):
        weights = _converged(problem) if is_safe else _of_scaled_targets(problem, method)
    if weights is None or _underflows(weights):
        weights = torch.full(problem.right.shape, math.nan, device="cpu")
    weights = weights.float().to(problem.place)
    return Readout(weights, weights.sum().abs() < math.inf)


def _underflows(weights: Tensor) -> bool:
    """Whether float32 holds some target's weights only with too few digits."""
    found = on_host(weights)
    return bool((_norms(found - found.astype(np.float32)) > TOLERANCE / 2 * _norms(found)).any())


def solve(rows: Rows, l2: float, place: torch.device, method: str) -> Readout:
    """The flag is set only if the weights are within `TOLERANCE`."""
    with full_precision(place), np.errstate(all="ignore"):
        return _readout(_Problem(rows, l2, place, method), method)


def _is_within(problem: _Problem, weights: Tensor, tolerance: float) -> bool:
    """A float64 correction measures the error of float32 weights, up to its own rounding.

    That rounding is bounded column by column, as QR is accurate whatever the columns' scales.
    """
    if problem.factor.info.cpu():
        return False
    weights = problem.beside_phi(weights)
    slope = normal_equations.slope(problem.blocks(), weights)
    found, correction = map(
        on_host, (weights, problem.factor.correction(weights, slope, problem.l2))
    )
    root, norm = _inverse(problem.factor.lower), np.linalg.norm
    scales = np.sqrt(problem.diagonal + problem.ridge)[:, None]
    scaled_inverse = scales * on_host(root.T @ root)
    roundoff, width = _SLOPE_ROUNDINGS * problem.gram_roundoff, math.sqrt(len(found))
    if not roundoff * width * norm(scaled_inverse * scales.T) < 1 / 2:
        return False
    squares = problem.y_squares + (found * (on_host(slope) - problem.right_on_host)).sum(axis=0)
    residual = np.sqrt(np.abs(squares) + roundoff * problem.y_squares)
    of_products = 2 * width * _norms(scales * correction) + residual
    of_residual = norm(on_host(root)) * _norms(scales * found)
    error = _norms(correction) + roundoff * (norm(scaled_inverse) * of_products + of_residual)
    return bool((error <= tolerance * _norms(found - correction)).all())


def confirm(found: Readout, phi: Tensor, y: Tensor, l2: float, tolerance: float) -> Readout:
    """`found` itself if float64 shows it to be that accurate, and otherwise float64's own solution.

    Φ and y are on one device, which has float64. They may be wider than float32.
    """
    with full_precision(phi.device), np.errstate(all="ignore"):
        problem = _Problem(lambda: [(phi, y)], l2, phi.device, "device64")
        if _is_within(problem, found.weights.to(phi.device), tolerance):
            return found
        return Readout(*(each.to(found.weights.device) for each in _readout(problem, "device64")))
