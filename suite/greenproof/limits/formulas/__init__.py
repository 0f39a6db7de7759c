"""Each op's formula and traits, in the file of its family.

A formula is written in other ops, and ends in primitives that know their own rounding. For an op
that has none here, torch's own decomposition serves.
"""

from greenproof.limits.formulas import (  # noqa: F401
    activations,
    attention,
    complex_numbers,
    convolution,
    distances,
    draws,
    elimination,
    embeddings,
    factorisations,
    linalg,
    losses,
    moves,
    normalisation,
    optimizers,
    pointwise,
    polynomials,
    products,
    quantised,
    ranges,
    recurrent,
    resampling,
    residuals,
    selections,
    softmax,
    sums,
)
