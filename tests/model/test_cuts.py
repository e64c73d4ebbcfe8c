"""Each rule for cutting gives the uncut result, on random shapes and with tiny pieces."""

import os

import mlx.core as mx
import numpy as np
import pytest
from support.cut_cases import (
    RULES,
    Draw,
    large,
)
from support.planning import cut_and_evaluated

SEEDS = int(os.environ.get("RANDOM_CUTS", "24"))


def in_tiles(draw, result):
    return large(result)


def a_slice_of(draw, result):
    return large(result)[tuple(draw.part(length) for length in result.shape)]


def reduced(draw, result):
    """The tiles can lie along the axes that are reduced. Weights make each place count."""
    weighted = large(result * draw.whole_numbers(result.shape, result.dtype))
    function = mx.max if mx.issubdtype(result.dtype, mx.floating) else mx.sum
    return function(weighted, [k for k in range(result.ndim) if draw.random() < 0.8] or None)


def compare(build, use, seed):
    def result():
        draw = Draw(seed)
        made = build(draw)
        return use(draw, made), max(8, made.nbytes // draw.randint(2, 9)), draw.is_exact

    expected, (found, pieces_of, is_exact) = np.array(result()[0]), result()
    regions = cut_and_evaluated(found, pieces_of)
    tolerance = 0 if is_exact else 2e-5 * max(1, np.abs(expected).max())
    np.testing.assert_allclose(np.array(found), expected, 0, tolerance, err_msg=f"{seed=}")
    return regions


@pytest.mark.parametrize("build", RULES.values(), ids=RULES)
def test_a_rule_gives_the_uncut_result(build):
    """With one region for what is large before the operation and after it, the rule was used."""
    uses = (in_tiles, a_slice_of, reduced)
    regions = [compare(build, use, seed) for use in uses for seed in range(SEEDS)]
    assert regions.count(1) >= len(regions) / 6, regions


def test_an_operation_with_no_rule_is_computed_whole():
    def build(draw):
        x = draw.ints([30, 4])
        return x.at[mx.array([1, 1, 29])].add(1)

    assert {compare(build, in_tiles, seed) for seed in range(4)} == {2}
