"""A budget with `chunk`, and the advice to use it. `test_cuts.py` tests each rule."""

import gc
import json
import re
import shlex
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten
from support.inference_cases import CASES, last_logits, logits_of, loss_of_each_token, normal
from support.memory import MIB, active, bits, is_pending, peak_of, ready
from support.planning import between_stages, fitting
from support.processes import ROOT, command, pyarray

import pyarray as pa
from pyarray._base.text import format_bytes, parse_bytes

chunking = partial(fitting, chunk=True)


def values(tree):
    mx.eval(tree)
    return [np.array(array) for _, array in tree_flatten(tree)]


def assert_close(tree, expected):
    for found, wanted in zip(values(tree), expected, strict=True):
        np.testing.assert_allclose(found, wanted, 0, 1e-4 * np.abs(wanted).max())


def spread(x):
    """Integers, by way of a square matrix of them: 4 MiB for 1,024."""
    return (x[:, None] * x % 1009).max(1) + x


def two_spreads():
    first = spread(mx.arange(1024))
    return spread(first), first


@pytest.mark.parametrize("case", CASES)
def test_it_takes_an_eighth_of_what_fit_can_reach_with_the_same_values(case):
    build = case()
    expected, result = values(build()), build()
    with chunking(pa.estimate(result, fit=True).bytes / 8) as recording:
        mx.eval(result)
    assert recording.report.peak.fitted.cuts and recording.report.peak.fitted.work <= 2
    assert_close(result, expected)


@pytest.mark.parametrize("case", CASES)
def test_the_lowest_estimate_is_met_and_a_fifth_less_is_refused(case):
    result = case()()
    gc.collect()  # A budget would, and a few pages of garbage are more than a fifth of the least.
    lowest = pa.estimate(result, chunk=True).bytes
    with pytest.raises(pa.MemoryBudgetError, match="not started"), chunking(0.8 * lowest):
        mx.eval(result)
    with chunking(lowest):
        mx.eval(result)


def test_nothing_is_cut_where_fit_is_enough():
    build = loss_of_each_token()
    expected, result = bits(ready(build())), build()
    room = pa.estimate(result, fit=True).bytes
    assert room < pa.estimate(result).bytes
    with chunking(room) as recording:
        mx.eval(result)
    assert recording.report.peak.fitted.cuts == [] and bits(result) == expected


def test_fit_alone_never_cuts_and_names_a_budget_for_chunk():
    result, _ = two_spreads()
    with pytest.raises(pa.MemoryBudgetError) as caught, fitting(MIB):
        mx.eval(result)
    enough = re.search(r"With `chunk`.* it would fit (.+)\.", str(caught.value))[1]
    with chunking(parse_bytes(enough) - active()):
        mx.eval(result)


def test_the_pieces_are_as_large_as_the_budget_allows():
    logits = logits_of(1, 1024)
    for times in (1.5, 3, 7, 20):
        result = logits().max(-1)
        with chunking(16 * MIB / times) as recording:
            mx.eval(result)
        (cut,) = recording.report.peak.fitted.cuts
        assert times < cut.pieces <= 1.5 * times


@pytest.mark.parametrize("batch", [1, 2, 9])
def test_a_slice_moves_above_the_product_and_saves_its_arithmetic(batch):
    result = logits_of(batch, 256)()[:, -1]
    with chunking(batch * 3 * MIB) as recording:
        mx.eval(result)
    peak = recording.report.peak
    assert peak.fitted.work < 0.1 and [cut.sliced for cut in peak.fitted.cuts] == [True]
    assert f"Matmul float32 {batch}x256x4096 to the slice that is used" in repr(peak)


def test_random_numbers_stay_the_same():
    def build():
        mx.random.seed(3)
        noise = mx.random.randint(0, 1 << 20, (1024,))
        dropped = (noise[:, None] ^ noise) * mx.random.bernoulli(0.5, (1024, 1))
        return dropped.max(1), mx.random.uniform(shape=(4,))

    expected = bits(ready(build()))
    with chunking(MIB):
        assert bits(ready(build())) == expected


def test_a_sum_of_floats_is_never_added_in_another_order():
    x = normal(2048)
    at_once, by_rows = (x[:, None] * x).sum(), (x[:, None] * x).sum(1).sum()
    assert pa.estimate(at_once, chunk=True).bytes > 16 * MIB
    assert pa.estimate(by_rows, chunk=True).bytes < MIB


def gradient_of_maximum(x):
    return mx.vjp(lambda y: y.max(1), [x], [mx.ones(len(x))])[1][0]


@pytest.mark.parametrize(
    ("use", "is_whole"),
    [
        (gradient_of_maximum, True),
        (mx.compile(lambda x: (x == x.max(1, keepdims=True)) * 2), True),
        (lambda x: x >= mx.sort(x, 1)[:, -5:-4], True),
        (mx.compile(lambda x: mx.exp(x - x.max(1, keepdims=True))), False),
        (lambda x: x > 0, False),
    ],
)
def test_floats_that_are_compared_with_one_of_their_own_are_computed_once(use, is_whole):
    """With an optimized BLAS, two pieces of a product can differ in their last bits."""
    result = use(normal(1024, 8) @ normal(8, 1024)).sum(1)
    assert (pa.estimate(result, chunk=True).bytes >= 4 * MIB) == is_whole


def test_a_node_that_python_holds_is_made_whole_and_a_refusal_says_so():
    def build():
        x = mx.arange(1024)
        matrix = (x[:, None, None] * x[:, None] % mx.array([7, 11, 13])).sum(-1)
        return matrix.max(1), matrix

    expected, (result, matrix) = bits(ready(build())), build()
    with chunking(6 * MIB):
        mx.eval(result)
    assert not is_pending(matrix) and bits([result, matrix]) == expected
    result, matrix = build()
    with pytest.raises(pa.MemoryBudgetError, match="`del` `matrix` before"), chunking(MIB):
        mx.eval(result)
    assert is_pending(matrix)  # Unless it is read again, the budget would leave it out.
    del matrix
    with chunking(MIB):
        assert bits(result) == expected[:1]


def test_a_held_result_of_a_split_is_evaluated_with_its_sibling():
    x = mx.arange(1024)
    used, unread = mx.split((x[:, None, None] * x[:, None] % mx.array([7, 11, 13])).sum(-1), 2)
    result = used.max(1)
    del used
    with chunking(6 * MIB):
        mx.eval(result)
    assert not is_pending(unread)


@pytest.mark.native
def test_a_refusal_changes_nothing_and_names_a_budget_that_works():
    result, first = two_spreads()
    before, plain = active(), pa.estimate(result).bytes
    with pytest.raises(pa.MemoryBudgetError, match="not started") as caught, chunking(MIB / 64):
        mx.eval(result)
    assert active() == before and pa.estimate(result).bytes == plain and is_pending(first)
    with chunking(parse_bytes(re.search('budget of "(.+)"', str(caught.value))[1]) - before):
        mx.eval(result)


@pytest.mark.parametrize("read", [np.array, mx.async_eval, memoryview, mx.array.tolist])
def test_every_way_to_evaluate_is_cut(read):
    expected, result = bits(two_spreads()[0]), two_spreads()[0]
    with chunking(MIB):
        read(result)
    assert bits(result) == expected


@pytest.mark.parametrize("resumes_in_budget", [False, True])
@pytest.mark.native
def test_an_interrupt_between_stages_leaves_a_graph_that_is_right(resumes_in_budget):
    def interrupt():
        raise KeyboardInterrupt

    expected, (result, first) = bits(two_spreads()), two_spreads()
    with chunking(MIB):
        with (
            pytest.raises(KeyboardInterrupt),
            between_stages(interrupt, after=first, before=result),
        ):
            mx.eval(result)
        assert is_pending(result)
        mx.eval(result if resumes_in_budget else None)
    assert bits([result, first]) == expected


def test_the_pieces_are_cut_again_if_more_is_active_than_was_modelled():
    def allocate():
        surprise.append(mx.array(np.zeros(2 * MIB, np.uint8)))

    def results():
        """The first stage leaves little, since no piece fits beside it."""
        first = mx.arange(5 * MIB // 4).max()
        return spread(mx.arange(2048) + first % 7), first

    expected, (result, first), surprise = bits(results()), results(), []
    with chunking(6 * MIB), between_stages(allocate, after=first, before=result):
        mx.eval(result)
    assert surprise and bits([result, first]) == expected


@pytest.mark.native
def test_two_threads_cut_at_once_in_one_budget():
    expected, meeting = bits(two_spreads()[0]), threading.Barrier(2)

    def work(_):
        results = [two_spreads()[0] for _ in range(4)]
        with pa.budget(limit, chunk=True):
            meeting.wait(30)
            return [bits(result) for result in results]

    limit = active() + MIB
    mx.reset_peak_memory()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, range(2))) == [[expected] * 4] * 2
    assert mx.get_peak_memory() <= limit


def test_a_cached_plan_is_not_used_for_another_slice_dtype_or_reduction():
    def build(start, dtype, reduce):
        x = ready(mx.arange(1024).astype(dtype))
        return reduce((x[:, None] - x * x)[start : start + 512])

    for case in [(0, mx.int32, mx.sum), (300, mx.int32, mx.sum), (300, mx.float32, mx.max)]:
        expected = bits(build(*case))
        with chunking(MIB):
            assert bits(build(*case)) == expected
    of_floats = build(300, mx.float32, mx.sum)
    assert pa.estimate(of_floats, chunk=True).bytes > 2 * MIB


def test_lazy_weights_count_as_resident_and_hide_no_saving():
    model = nn.Sequential(nn.Embedding(1 << 18, 256), nn.Linear(256, 4096), nn.Linear(4096, 1))
    result = model(mx.arange(1024))
    lowest = pa.estimate(result, resident=model, chunk=True)
    assert lowest.resident_bytes > 256 * MIB and lowest.bytes - lowest.resident_bytes < 4 * MIB


@pytest.mark.native
def test_the_report_says_what_was_cut_along_which_axis_and_from_which_line():
    model, states = ready(nn.Sequential(nn.Linear(8, 4096), nn.Linear(4096, 1))), normal(1, 512, 8)
    with chunking(3 * MIB) as recording:
        mx.eval(model(states))
    peak = recording.report.peak
    (cut,) = peak.fitted.cuts
    assert (cut.operation, cut.shape, cut.axes) == ("AddMM", (1, 512, 4096), (1,))
    assert cut.bytes == 8 * MIB and cut.module.endswith("layers[0]") and "test_chunk" in cut.site
    for shown in (repr(peak), peak._repr_html_()):
        assert f"1x512x4096 into {cut.pieces} pieces along axis 1" in shown
    assert peak.explained > 0.9


def test_the_advised_budget_is_met_and_one_a_fifth_lower_is_not():
    def program():
        kept = []
        for length in (100, 700, 300):
            kept.append(ready(logits_of(1, length)().max(-1)))
            kept.append(ready(spread(mx.arange(2 * length))))

    before, plain = active(), peak_of(program)
    assert plain.advice.startswith(
        f'pyarray run --chunk --budget "{format_bytes(plain.chunk_bytes)}"'
    )
    assert "or tile" not in plain.advice
    with chunking(plain.chunk_bytes - before) as recording:
        program()
    assert recording.report.peak.chunk_bytes is None
    with pytest.raises(pa.MemoryBudgetError), chunking(0.8 * (plain.chunk_bytes - before)):
        program()


def test_slicing_first_is_advised_before_the_command():
    build = last_logits()
    first, second = peak_of(lambda: mx.eval(build().argmax())).advice.split(". Or ")
    assert first.startswith("slice first") and "--chunk" in second and "less arithmetic" in second


def test_a_result_that_is_a_slice_does_not_count_as_the_whole_that_it_keeps():
    def program():
        return ready(build()).tolist()

    build, before = last_logits(), active()
    lowest = peak_of(program).chunk_bytes - before
    assert lowest < MIB
    with chunking(lowest):
        program()


def test_there_is_no_advice_to_chunk_where_fit_does_as_well():
    def program():
        mx.eval(sum(mx.arange(MIB // 4) for _ in range(40)))

    peak = peak_of(program)
    assert peak.fit_bytes and peak.chunk_bytes is None and "--chunk" not in peak.advice


SCRIPT = """
import mlx.core as mx
x = mx.arange(2048)
print([(x[:, None] * x % 1009).argmax(1).sum().item() for _ in range(2)])
"""


def test_the_advised_command_gives_the_same_output_and_a_recording_says_so(tmp_path):
    (tmp_path / "nearest.py").write_text(SCRIPT)
    plain = pyarray("run", "nearest.py", cwd=tmp_path)
    advised = re.search(r'pyarray (run --chunk --budget "(.+?)")', plain.stderr)
    cut = pyarray(*shlex.split(advised[1]), "--json", "-o", "run.jsonl", "nearest.py", cwd=tmp_path)
    peak = json.loads(cut.stderr)["peak"]
    assert cut.stdout == plain.stdout and peak["bytes"] <= parse_bytes(advised[2]) < MIB
    assert [each["site"] for each in peak["fitted"]["cuts"]] == ["nearest.py:4"]
    assert json.loads(command("show", "--json", tmp_path / "run.jsonl").stdout)["peak"] == peak


def test_a_recording_of_a_run_that_was_cut_opens_whole():
    shown = command("show", ROOT / "tests/samples/recording-2-stacks-cut.jsonl").stdout
    assert "2048x2048 into 6 pieces along axis 0, at nearest.py:4" in shown
    assert "pyarray run --chunk --budget" in shown
