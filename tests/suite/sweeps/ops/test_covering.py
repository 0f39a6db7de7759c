from itertools import combinations
from random import Random

import pytest

from greenproof.sweeps.ops.covering import Covering


def rows_of(axes, seed, is_valid=lambda row: True, is_wanted=lambda a, b: True, rare=()):
    rows, covering = [], Covering(axes, is_wanted, set(rare), Random(seed))
    covering.run(lambda row: is_valid(row) and not rows.append(row))
    return rows, covering


def pairs_in(rows):
    return {pair for row in rows for pair in combinations(sorted(row.items()), 2)}


@pytest.mark.parametrize("seed", range(20))
def test_every_pair_is_met_in_few_cases(seed):
    random = Random(seed)
    axes = {name: random.randint(1, 9) for name in "abcdefg"[: random.randint(2, 7)]}
    rows, _ = rows_of(axes, seed)
    assert len(pairs_in(rows)) == sum(a * b for a, b in combinations(axes.values(), 2))
    *_, second, first = sorted(axes.values())
    assert len(rows) <= 2 * first * second
    assert rows == rows_of(axes, seed)[0]


@pytest.mark.parametrize("seed", range(20))
def test_a_value_that_is_never_valid_costs_no_other_pair(seed):
    rows, covering = rows_of({"a": 5, "b": 4, "c": 3}, seed, lambda row: row["c"] != 1)
    assert (covering.impossible, len(pairs_in(rows))) == ([("c", 1)], 5 * 4 + 5 * 2 + 4 * 2)


@pytest.mark.parametrize("seed", range(20))
def test_a_rare_value_stands_in_for_no_other(seed):
    rows, _ = rows_of({"a": 3, "b": 6}, seed, is_wanted=lambda a, b: False, rare=[("a", 2)])
    assert [row["a"] for row in rows].count(2) == 1
    assert {row["b"] for row in rows if row["a"] != 2} == set(range(6))
