"""Offloaded programs give the same bits within their budget, and read no more than they must."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support.memory import MIB, active, bits, is_pending
from support.processes import pyarray, run_code
from support.weights import (
    LAYERS,
    MATRIX,
    MODEL,
    SIDE,
    forward,
    load_layers,
    noise,
    offloading,
    same_within,
    save,
    save_layers,
    steps,
    tokens,
)

import pyarray as pa

HALF, QUARTER = MODEL // 2, MODEL // 4


def test_if_everything_fits_each_weight_is_read_once(model):
    assert same_within(2 * MODEL, lambda: steps(load_layers(model))).read == MODEL


@pytest.mark.parametrize("room", [QUARTER, HALF])
def test_each_step_reads_only_what_the_budget_cannot_keep(model, room):
    done = same_within(room, lambda: steps(load_layers(model), 6))
    assert MODEL + 5 * (MODEL - room) <= done.read <= MODEL + 5 * (MODEL - room + 3 * MATRIX)
    assert not done.spilled


def test_a_loop_of_many_evaluations_keeps_a_fixed_part_of_its_weights(model):
    def program():
        x, layers = tokens(), load_layers(model)
        for weight in layers * 10:
            mx.eval(x := forward([weight], x))
        return x

    assert same_within(HALF, program).read <= MODEL + 9 * (HALF + 3 * MATRIX)


def test_a_new_stage_takes_over_the_memory_at_its_second_step(model, tmp_path):
    other = save_layers(tmp_path / "other.safetensors", seed=50)

    def program():
        first, second = load_layers(model), load_layers(other)
        return steps(first, 8), steps(second, 8)

    assert same_within(MODEL + MATRIX, program).read <= 3 * MODEL


def test_growing_arrays_and_copies_from_numpy_push_weights_out(model):
    def program():
        layers, kept = load_layers(model), []
        for i in range(6):
            kept += [steps(layers, 1), mx.array(noise(SIDE, SIDE, seed=i)), mx.arange(SIDE * SIDE)]
            mx.eval(kept)
        return kept

    same_within(MODEL + 2 * MATRIX, program)


def test_a_long_list_pushes_weights_out_before_it_is_copied(model):
    def program():
        steps(layers := load_layers(model))
        return forward(layers, mx.array([[1.0] * SIDE] * (2 * SIDE))[:2])

    same_within(MODEL + MATRIX, program)


def merged(weight):
    a, b = mx.array(noise(4, SIDE)), mx.array(noise(SIDE, 4))
    return weight + (2 * b @ a).astype(weight.dtype)


def edited(weight):
    weight[3] = 1
    return weight


CHANGES = {
    "transposed": (lambda w: w.T, False),
    "reversed": (lambda w: w[::-1], False),
    "reshaped": (lambda w: w.reshape(4, -1, SIDE).reshape(SIDE, SIDE), False),
    "halves swapped": (lambda w: mx.concatenate(mx.split(w, 2)[::-1]), False),
    "contiguous": (mx.contiguous, False),
    "cast": (lambda w: w.astype(mx.float16).astype(mx.float32), True),
    "cast and transposed": (lambda w: (w * 2).T, True),
    "laid out again": (lambda w: mx.contiguous(w.T), True),
    "heads permuted": (lambda w: w.reshape(4, 2, -1, SIDE).swapaxes(1, 2).reshape(w.shape), True),
    "rows permuted": (lambda w: w[mx.arange(SIDE)[::-1]], True),
    "requantized": (lambda w: mx.dequantize(*mx.quantize(w)), True),
    "normalized": (lambda w: w / mx.linalg.norm(w, axis=1, keepdims=True), True),
    "merged": (merged, True),
    "edited": (edited, True),
}


@pytest.mark.parametrize("is_evaluated", [True, False])
@pytest.mark.parametrize("name", CHANGES)
def test_what_is_made_of_weights_is_a_weight_too(model, name, is_evaluated):
    change, is_computed = CHANGES[name]

    def program():
        layers = list(map(change, load_layers(model)))
        mx.eval(layers * is_evaluated)
        return steps(layers, 3)

    done = same_within(HALF, program)
    assert 0 < done.spilled <= MODEL if is_computed else not done.spilled


def test_quantizing_on_load_needs_room_for_neither_model(model):
    def program():
        layers, x = [mx.quantize(weight, bits=8) for weight in load_layers(model)], tokens()
        mx.eval(layers)
        for parts in layers * 2:
            x = mx.quantized_matmul(x, *parts, bits=8)
        return x

    assert same_within(3 * MATRIX, program).spilled


@pytest.mark.parametrize("is_held", [True, False])
@pytest.mark.parametrize("pick", [lambda all, i: all[i], lambda all, i: all[i : i + 1][0, :, :]])
def test_layers_that_lie_in_one_tensor_are_read_and_kept_one_by_one(tmp_path, pick, is_held):
    file = save(tmp_path / "stacked.safetensors", stacked=noise(LAYERS, SIDE, SIDE))

    def program():
        stacked, x = mx.load(file)["stacked"], tokens()
        if is_held:
            return steps([pick(stacked, i) for i in range(LAYERS)], 6)
        for _ in range(6):
            mx.eval(x := forward((pick(stacked, i) for i in range(LAYERS)), x))
        return x

    done = same_within(HALF, program)
    assert done.read <= MODEL + 5 * (HALF + 3 * MATRIX) and not done.spilled


def test_interleaved_parts_of_a_tensor_share_one_read(model):
    def program():
        x, halves = tokens(), [mx.split(weight, 2, axis=1) for weight in load_layers(model)]
        for left, right in halves:
            x = mx.concatenate([x @ left, x @ right], axis=1)
        return x

    assert same_within(QUARTER, program).read == MODEL


@pytest.mark.parametrize("dtype", [mx.int32, mx.uint16, mx.int64])
def test_only_the_rows_that_are_looked_up_are_read(tmp_path, dtype):
    file = save(tmp_path / "table.safetensors", table=noise(4096, SIDE))
    rows = [[5, 4000, 5], [6, 7, -1 if dtype != mx.uint16 else 0]]

    def program():
        table = mx.load(file)["table"]
        return table[mx.array(rows, dtype)], mx.take(table, mx.array([9], dtype), axis=0)

    assert same_within(MATRIX, program).read == 7 * 4 * SIDE


@pytest.mark.native
@pytest.mark.parametrize(
    ("look_up", "rows"),
    [
        (lambda tables: tables[mx.array([[-1], [2]]), mx.array([5, -3, 0])], 6),
        (lambda tables: tables[3, mx.array([7, 8])], 2),
        (lambda tables: tables[3][mx.array([7, 8])], 2),
        (lambda tables: tables[1:2][0, :, ::2][mx.array([7, 8])], 2),
    ],
)
def test_tables_that_lie_in_one_tensor_are_read_by_rows_too(tmp_path, look_up, rows):
    file = save(tmp_path / "tables.safetensors", tables=noise(4, 1024, SIDE))
    done = same_within(MATRIX, lambda: look_up(mx.load(file)["tables"]))
    assert done.read == pytest.approx(rows * 4 * SIDE, rel=0.01)


def dense_experts(experts, x, picks):
    return mx.gather_mm(x, experts["all"].swapaxes(-1, -2), rhs_indices=picks)


def quantized_experts(experts, x, picks):
    return mx.gather_qmm(x, *(experts[name] for name in "qsb"), rhs_indices=picks)


def cast_experts(experts, x, picks):
    return mx.gather_mm(x, experts["half"].swapaxes(-1, -2), rhs_indices=picks)


def fused_experts(experts, x, picks):
    gate, up = (part.swapaxes(-1, -2) for part in mx.split(experts["all"], 2, axis=1))
    return mx.concatenate([mx.gather_mm(x, part, rhs_indices=picks) for part in (gate, up)], -1)


@pytest.mark.parametrize(
    ("layer", "each"),
    [
        (dense_experts, MATRIX),
        (fused_experts, MATRIX),
        (cast_experts, MATRIX // 2),
        (quantized_experts, MATRIX // 8 + MATRIX // 32),
    ],
)
@pytest.mark.native
def test_only_the_experts_that_a_token_is_routed_to_are_read(tmp_path, layer, each):
    whole = mx.array(noise(32, SIDE, SIDE))
    parts = dict(zip("qsb", mx.quantize(whole), strict=True))
    file = save(tmp_path / "moe.safetensors", all=whole, half=whole.astype(mx.float16), **parts)

    def program():
        experts, x = mx.load(file), tokens(1)
        for _ in range(3):
            picks = mx.argpartition(x[0, :32], 2)[:2]
            mx.eval(x := layer(experts, x, picks).sum(0))
        return x

    assert same_within(5 * MATRIX, program).read == 3 * 2 * each


def test_experts_that_are_stacked_on_load_stay_in_their_file(model):
    def program():
        mx.eval(experts := {"all": mx.stack(load_layers(model))})
        return dense_experts(experts, tokens(1), mx.array([3, 9]))

    done = same_within(QUARTER, program)
    assert (done.read, done.spilled) == (2 * MATRIX, 0)


@pytest.mark.parametrize("shapeless", [False, True])
@pytest.mark.parametrize("is_captured", [False, True])
def test_it_holds_under_compile(model, is_captured, shapeless):
    def program():
        layers, x = load_layers(model), tokens()
        state = None if is_captured else layers
        step = mx.compile(lambda x: forward(layers, x), state, state, shapeless)
        for _ in range(3):
            mx.eval(x := step(x), layers)
        return x

    same_within(QUARTER, program)


@pytest.mark.parametrize("block", [forward, mx.checkpoint(forward)], ids=["plain", "checkpoint"])
@pytest.mark.parametrize("wrap", [lambda step: step, mx.compile], ids=["eager", "compiled"])
@pytest.mark.native
def test_it_holds_under_gradients_and_with_weights_as_arguments(model, block, wrap):
    def loss(x, layers):
        for start in (0, LAYERS // 2):  # Each block has more than the budget.
            x = block(layers[start : start + LAYERS // 2], x)
        return x.sum()

    def program():
        layers, x, gradient = load_layers(model), tokens(), wrap(mx.grad(loss))
        for _ in range(2):
            mx.eval(x := x - gradient(x, layers))
        return x

    same_within(QUARTER + MATRIX, program)


def test_a_weight_can_be_trained_and_used_inside_other_transforms(model):
    def program():
        first, *rest = load_layers(model)
        for _ in range(2):
            mx.eval(first := first - mx.grad(lambda w: forward([w, *rest]).sum())(first))
        return forward([first]), mx.vmap(lambda x: forward(rest, x))(tokens(4)[:, None])

    same_within(HALF, program)


def test_evaluating_inside_a_gradient_gives_the_same_bits(model):
    def loss(x, layers):
        mx.eval(x := forward(layers[:2], x))
        return forward(layers[2:], x).sum()

    same_within(HALF, lambda: mx.grad(loss)(tokens(), load_layers(model)))


def test_it_holds_under_async_eval(model):
    def program():
        layers, x = load_layers(model), tokens()
        mx.async_eval(layers)
        for _ in range(4):
            mx.async_eval(x := forward(layers, x))
        return x

    same_within(QUARTER, program)
    assert same_within(2 * MODEL, program).read == MODEL


def test_it_combines_with_chunk(model):
    def program():
        wide = mx.arange(8 * SIDE * 4, dtype=mx.float32)
        return (forward(load_layers(model))[0, :, None] * wide).max(axis=1)

    with pytest.raises(pa.MemoryBudgetError), offloading(QUARTER):
        mx.eval(program())
    same_within(QUARTER, program, chunk=True)


@pytest.mark.parametrize("room", [QUARTER, MODEL + 4 * MATRIX])
@pytest.mark.native
def test_threads_share_weights_and_the_budget(model, tmp_path, room):
    other, start = save_layers(tmp_path / "other.safetensors", seed=50), threading.Barrier(4)

    def answer(layers):
        start.wait()
        return np.array(steps(layers, 5))

    def program():
        with ThreadPoolExecutor(4) as pool:
            return list(map(mx.array, pool.map(answer, [*map(load_layers, (model, other))] * 2)))

    same_within(room, program)


def test_a_pin_does_not_stop_offloading_and_a_scope_frees_no_pinned_weight(model):
    expected = bits(steps(load_layers(model)))
    with offloading(HALF):
        layers = load_layers(model)
        with pa.pinned(layers), pa.scope(include_untracked=True):
            assert bits(steps(layers)) == expected
            loaded_inside = load_layers(model)
        assert bits(steps(layers)) == expected
        with pytest.raises(pa.FreedArrayError):
            mx.eval(loaded_inside[0] + 1)


def test_freeing_weights_gives_back_their_kept_copies(model):
    with offloading(2 * MODEL):
        before, layers = active(), load_layers(model)
        steps(layers)
        assert active() - before >= MODEL
        pa.free(layers)
        assert active() - before < MATRIX


def test_reading_values_leaves_a_weight_offloaded(model):
    def program():
        layers = [weight.T for weight in load_layers(model)]
        read = [(repr(w), w[0, 0].item(), hash(bytes(w)), len(pickle.dumps(w))) for w in layers]
        return mx.array(list(repr(read).encode()), mx.uint8), forward(copy.deepcopy(layers))

    same_within(QUARTER, program)


def test_after_the_block_weights_become_ordinary_at_their_next_use_on_any_thread(model):
    expected = bits(forward(load_layers(model)))
    with offloading(HALF):
        layers = load_layers(model)
        steps(layers)
    with ThreadPoolExecutor(1) as other:
        assert other.submit(lambda: bits(forward(layers))).result() == expected
    assert not any(map(is_pending, layers))


def test_a_later_budget_counts_the_weights_that_have_yet_to_be_read(model):
    with offloading(HALF):
        layers = load_layers(model)
    assert pa.estimate(forward(layers)).bytes >= MODEL
    with pytest.raises(pa.MemoryBudgetError), pa.budget(active() + HALF, fit=True):
        mx.eval(forward(layers))
    with offloading(HALF):
        found = bits(forward(layers))
    assert found == bits(forward(load_layers(model)))


def test_a_smaller_budget_inside_offloads_too(model):
    expected = bits(steps(load_layers(model)))
    with offloading(2 * MODEL):
        limit, layers = active() + QUARTER, load_layers(model)
        steps(layers)
        with pa.budget(limit, fit=True):
            mx.reset_peak_memory()
            assert bits(steps(layers)) == expected and mx.get_peak_memory() <= limit


def test_a_soft_budget_goes_on_below_the_largest_weight(model):
    same_within(MATRIX // 2, lambda: steps(load_layers(model)), soft=True)
    assert mx.get_peak_memory() - active() < 3 * MATRIX


def test_modules_load_and_run_as_usual(tmp_path):
    def build():
        mx.random.seed(0)
        return nn.Sequential(*(nn.Linear(SIDE, SIDE) for _ in range(LAYERS)))

    build().save_weights(file := str(tmp_path / "module.safetensors"))

    def program():
        module = build().load_weights(file)
        module.set_dtype(mx.bfloat16)
        mx.eval(module, mx.random.state)
        assert not is_pending(mx.random.state[0])
        return module(tokens().astype(mx.bfloat16))

    same_within(QUARTER, program)


def test_the_process_is_really_smaller(tmp_path):
    file = save(tmp_path / "large.safetensors", **{str(i): noise(1024, 1024) for i in range(24)})
    code = f"""
        import mlx.core as mx, pyarray as pa
        from pyarray._probe import probe

        with pa.budget("16 MiB", offload=True):
            mx.eval(x := mx.ones((1, 1024)))
            before, weights = probe.process_bytes(), mx.load({file!r})
            for weight in [*weights.values()] * 3:
                x = x @ weight
            mx.eval(x)
            print(probe.process_bytes() - before)
        """
    assert int(run_code(code).stdout) < 40 * MIB


def test_the_command_offloads_for_a_program_that_wraps_load_and_loads_first(model, tmp_path):
    (program := tmp_path / "program.py").write_text(
        "import mlx.core as mx\n"
        "mx.load = lambda *arguments, load=mx.load: load(*arguments)\n"
        f"print(sum(w.sum() for w in mx.load({model!r}).values()).item(), mx.get_peak_memory())\n"
    )
    total, peak = pyarray("run", "--offload", "--budget", QUARTER, program).stdout.split()
    assert float(total) == pytest.approx(sum(w.sum() for w in load_layers(model)).item(), abs=0.01)
    assert int(peak) <= QUARTER
