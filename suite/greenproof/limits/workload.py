"""The limits of the workload's kernel, solvers and fits, and of its transfers."""

import math

from torch import Tensor

from greenproof.limits.budgets import ARITHMETIC, ELEMENTARY, PRODUCT, RANDOM_SUM, U

SOLVE = 4
USABLE_WEIGHTS = 2.0**-5  # relative error of the weights that any solver may report as good
CONVERGED_WEIGHTS = 1e-4  # that of greenfit's one-off solves, which it documents
FLOAT32_REACH, FLOAT64_REACH = 1e8, 1e13  # conditions up to which those may not refuse
STEP = 6  # times the spread of the perturbed oracle
STEP_SAMPLES = 16
STEP_NOISE = 2 * PRODUCT * U  # a product, and √256 roundings of the widest layer's sum
LOST_PROGRESS = 0.25  # of the oracle's gain in a free run
CLEAR_GAIN = 0.05  # of the untrained loss; a problem with less is drawn again

READS_PER_EPOCH = 1
UPLOADS_PER_EPOCH = 1


def kernel_budget(latent_dim: int, scales: int) -> int:
    """Each input of a factor is off by a product and an exponential; sums run over d and K."""
    return PRODUCT + ELEMENTARY + latent_dim + scales


def kernel_value(sensitivity: Tensor, budget: int) -> Tensor:
    return U * budget * sensitivity


def kernel_gradient(sensitivity: Tensor, magnitude: Tensor, terms: int, budget: int) -> Tensor:
    """The upstream gradient has random signs, so roundings in the sum are independent."""
    return U * (budget * sensitivity + RANDOM_SUM * math.sqrt(terms) * magnitude)


def gram_perturbation(rows: int, anchors: int, condition: float) -> float:
    """The share of its error that one refinement leaves. Cholesky may fail as this nears 1."""
    return U * condition * (1 + math.sqrt(rows / anchors))


def may_refuse_in_a_step(rows: int, anchors: int, condition: float, l2: float) -> bool:
    """Whether one refinement may correct the weights by more than a step accepts."""
    accepted = min(max(USABLE_WEIGHTS / 4 * l2 / (U * anchors), USABLE_WEIGHTS), 0.5)
    return gram_perturbation(rows, anchors, condition) >= accepted


def float64_weights(rows: int, anchors: int, condition: float) -> float:
    """Relative: the rounding to float32, and a Gram's error in float64, the oracle's included."""
    return SOLVE * (U + 2 * 2.0**-29 * gram_perturbation(rows, anchors, condition))


def readout(
    *,
    rows: int,
    anchors: int,
    condition: float,
    fit: Tensor,
    residual: Tensor,
    penalty: Tensor,
    refined: bool = True,
) -> Tensor:
    """Allowed ‖[Φ; √λ·I](ŵ − w)‖ per target, after one refinement or without it.

    `fit` is ‖Φ‖_F·‖w‖ + ‖y‖, `residual` is ‖y − Φw‖, and `penalty` is √λ·‖w‖.
    """
    root = math.sqrt(condition)
    rounded_residual = (1 + PRODUCT / SOLVE) * fit + root * (residual + penalty)
    rounded_ridge = (PRODUCT + math.sqrt(rows)) * penalty
    first_solve = (1 + math.sqrt(rows / anchors)) * root * fit
    left_over = gram_perturbation(rows, anchors, condition) * first_solve
    if not refined:
        left_over = left_over + SOLVE * first_solve
    return U * (SOLVE * (rounded_residual + rounded_ridge) + left_over)


def step(spread: float, norm: float) -> float:
    """Allowed error of a loss or a gradient, given how far rounding noise moves the oracle's."""
    return STEP * (spread + STEP_NOISE * norm)


def loss(anchors: int, l2: float) -> float:
    """Relative error of a loss or of predictions. The condition number is near anchors / l2."""
    return STEP_NOISE * math.sqrt(anchors / l2)


def adamw_budget(beta1: float, beta2: float) -> float:
    """Relative to the update. Kernels may form 1 − β and 1 − βᵗ in float32, which cancels."""
    return (
        3 * ELEMENTARY + 2 * ARITHMETIC + (1 + ELEMENTARY) * (1 / (1 - beta1) + 0.5 / (1 - beta2))
    )
