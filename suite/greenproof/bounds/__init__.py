"""Derives an error limit for any op, by running error analysis.

The op's formula runs in float64 on `Ball`s, which carry a value and a bound on its error. A formula
is written in other ops, and ends in primitives that know their own rounding: moves, pointwise
functions and sums. Where none is registered, torch's own decomposition serves.
docs/tolerances.md explains the two limits that result.
"""

from greenproof.bounds import (  # noqa: F401 (each registers its ops)
    attention,
    convolution,
    formulas,
    linalg,
    moves,
    normalisation,
    optimizers,
    pointwise,
    polynomials,
    recurrent,
    sums,
)
from greenproof.bounds.ball import NoLimit, formula

__all__ = ["NoLimit", "formula"]
