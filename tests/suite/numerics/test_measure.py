"""Comparisons must see what they claim to, NaN included."""

import math

import pytest
import torch

from greenproof.numerics import measure


@pytest.mark.parametrize(
    ("actual", "expected", "allowed", "within"),
    [
        ([1.0], [1.5], 0.5, True),
        ([1.0], [1.0], 0, True),
        ([1.0], [1.5], 0.4, False),
        ([1.0], [1.5], 0, False),
        ([math.nan], [1.0], 1e300, False),
        ([math.inf], [1.0], 1e300, False),
        ([1.0], [math.nan], 1, False),
        ([1.0], [2.0], math.nan, False),
        ([1.0], [2.0], math.inf, False),
        ([1.0, 1.0], [1.0], 1, False),
    ],
)
def test_compare(actual, expected, allowed, within):
    found = measure.compare("x", torch.tensor(actual), torch.tensor(expected), allowed)
    assert found.within is within


def test_same_bits_tells_the_zeros_apart():
    assert not measure.same_bits(torch.tensor(0.0), torch.tensor(-0.0))
    assert measure.same_bits(torch.tensor(math.nan), torch.tensor(math.nan))


@pytest.mark.parametrize("allowed", [-0.0, -1.0])
def test_a_negative_allowance_allows_nothing(allowed):
    assert not measure.compare("x", torch.ones(1), torch.zeros(1), allowed).within
