"""Random graphs under `fit` and `chunk`: the same values, and within the budget or refused."""

import os
import random

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from support.memory import active, bits, ready
from support.random_graphs import OPERATIONS, build, other_stream

import pyarray as pa

SEEDS = range(int(os.environ.get("RANDOM_GRAPHS", "40")))


def settled():
    mx.synchronize(other_stream())
    return active()


def plain_bits(seed):
    results, held = build(seed)
    mx.eval(results)
    return bits([results, held])


def peak_within(limit, results, **options):
    mx.reset_peak_memory()
    with pa.budget(limit, fit=True, **options):
        mx.eval(results)
    return mx.get_peak_memory()


@pytest.mark.parametrize("seed", SEEDS)
def test_the_lowest_estimate_is_met_with_the_same_bits(seed):
    expected = plain_bits(seed)
    results, held = build(seed)
    before, lowest = settled(), pa.estimate(results, fit=True)
    limit = before + lowest.bytes
    assert peak_within(limit, results) <= limit
    assert 1 <= lowest.work <= 2
    assert bits([results, held]) == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_any_budget_is_met_or_refused_with_nothing_done(seed):
    expected = plain_bits(seed := 1000 + seed)
    results, held = build(seed)
    before = settled()
    plain, lowest = pa.estimate(results).bytes, pa.estimate(results, fit=True).bytes
    room = int(random.Random(seed).uniform(0.5 * lowest, 1.2 * plain))
    try:
        assert peak_within(before + room, results) <= before + room
    except pa.MemoryBudgetError:
        assert room < lowest
        assert settled() == before and pa.estimate(results).bytes == plain
    assert bits([results, held]) == expected


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_with_chunk_the_lowest_estimate_is_met_and_values_move_little(seed, monkeypatch):
    def values(tree):
        return [np.array(array) for _, array in tree_flatten(tree)]

    jumps = {"argmax", "where", "divmod", "float16", "quantize"}  # They would amplify rounding.
    smooth = [each for each in OPERATIONS if jumps.isdisjoint(each.__code__.co_names)]
    monkeypatch.setitem(globals(), "OPERATIONS", smooth)
    monkeypatch.setitem(globals(), "SIDE", 192)  # Large enough to be cut.
    expected, (results, held) = values(ready(build(seed))), build(seed)
    before, lowest = settled(), pa.estimate(results, chunk=True)
    assert lowest.bytes <= pa.estimate(results, fit=True).bytes and lowest.work <= 2
    assert peak_within(before + lowest.bytes, results, chunk=True) <= before + lowest.bytes
    for found, wanted in zip(values([results, held]), expected, strict=True):
        np.testing.assert_allclose(found, wanted, 0, 2e-4 * np.abs(wanted).max())
