"""What one step of a computation may err by, in unit roundoffs u. One ULP is at most 2u."""

import math
from functools import cache

import torch

U = 2.0**-24
TF32_U = 2.0**-10  # admits truncation as well as rounding
TINY = 2.0**-126  # below this, float32 may be flushed to zero
EXACT_INTEGERS = 2.0**24

ARITHMETIC = 4  # a scalar's conversion, a product and a sum, with one to spare
ELEMENTARY = 8  # 4 ULP: exp, log, cos, sqrt, division
PRODUCT = 16  # two operands cut to 22 bits, inside a matrix product
SIGMOID = 2 * ELEMENTARY  # an exponential and a division
ELIMINATION = PRODUCT + ELEMENTARY  # a product and a division or root
SPECIAL = 64  # 32 ULP, for Bessel, gamma and like functions, which are built from several others
COMPLEX_FUNCTION = 4 * ELEMENTARY  # of up to four real ones, as in exp(a)·(cos b + i sin b)
SHORT_ACCUMULATOR = 2.0**-13  # the share of a sum that Hopper's and Ada's float8 units may cut off
FAST_MATH = 8  # times a function's budget, for a fast version of it
INTERMEDIATES = 2  # further roundings to a 16-bit type, of a split sum's parts or inside a sigmoid
DRAW = 4  # times its type's epsilon, for a random draw that is scaled and shifted
RANDOM_SUM = 4  # times √n: seven standard deviations of n independent roundings
GROSS = 0.25  # a relative error that is no longer a loss of digits
WIDEST_ANGLE = 100 * math.pi  # up to which a fast sine may be right only for a nearby argument

# For the tests inside the worst-case bound:
LONGEST_CHAIN = 2**16  # of additions that may all err one way, whatever their terms
FEW_TERMS = 8  # whose roundings to 16 bits count as random, in a longer sum too
MEAN_TRUNCATION = 0.72  # 1 / (2 ln 2): what a cut takes off on average, over a binade
SHARED_ROUNDINGS = 1.5  # of a 16-bit type, by which all of a result may be too large or small
NEGLIGIBLE_IN_FLOAT32 = 2.0**-16  # a relative error that needs no explanation
SAMPLES = 32
MANY_SAMPLES = 128  # of a whole function, where they could show that it is off by a factor
TYPICAL_SUM = 2  # times √n, for the roundings of a sum inside a whole function
MAGNIFICATION = 4  # of a function's sampled errors, so that samples meet every jump that it may
FALSE_ALARM_OF_A_TEST = 1e-8  # the chance that right roundings fail one test of one output


@cache
def unit_roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2
