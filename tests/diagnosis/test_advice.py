"""Each piece of advice on a peak saves about what it said, and is not given where it would not."""

import gc
import re
import types

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from support import attention
from support.memory import MIB, active, peak_of, plain_megabyte, ready
from support.training import in_turn, linear_layers, train
from support.weights import save_layers

import pyarray as pa
from pyarray._base.text import parse_bytes

CASES = {}


def advised(words, least=0.7, most=1.1):
    """The case takes `applied`, and then saves between these shares of what was said."""

    def register(program):
        CASES[program.__name__] = program, words, least, most

    return register


def stored(rows, dtype):
    return ready(mx.contiguous(mx.full((rows, 1024), 0.5, dtype)))


@advised("drop program() -> pipe.text first")
def an_earlier_stage(applied):
    def program():
        pipe = types.SimpleNamespace(text=nn.Sequential(nn.Linear(1, 1), nn.LayerNorm(1)))
        pipe.text.layers[0].weight, pipe.text.layers[1].bias = (
            stored(1024, mx.float32) for _ in "ab"
        )
        ready(pipe.text.parameters())
        pipe.text = None if applied else pipe.text
        ready(mx.exp(mx.arange(3.0 * MIB)).sum())

    program()


@advised("drop the unused part of program() -> shards[*] first")
def shards_that_are_done_with(applied):
    def program():
        shards = ready([mx.arange(MIB) for _ in range(1 if applied else 4)])
        mx.eval((shards[-1] + 1).sum())

    program()


@advised("evaluate more often: one pending graph", least=0.6)
def a_graph_with_its_batches(applied):
    total = mx.array(0.0)
    for _ in range(3):
        total = total + mx.array(np.ones(MIB, np.float32)).sum()
        mx.eval(total if applied else None)
    mx.eval(total)


@advised("evaluate more often: fix the pending_graph above")
def a_graph_that_grows(applied):
    total = mx.array(0.0)
    for _ in range(16):
        total = total + mx.array(np.ones(MIB // 4, np.float32)).sum()
        mx.eval(total if applied else None)
    mx.eval(total)


@advised("evaluate more often: 8 gradients")
def many_gradients(applied):
    weights = []
    for step in range(8):
        loss = lambda w: mx.sin(w * mx.arange(MIB / 4 + 0.0 * step)).sum()  # noqa: B023, E731
        weights.append(mx.grad(loss)(mx.array(1.0)))
        mx.eval(weights if applied else None)
    mx.eval(weights)


@advised("slice first")
def all_logits(applied):
    states, head = ready([mx.ones((512, 4)), mx.ones((4, 8192))])
    ready(states[-1:] @ head if applied else (states @ head)[-1:])


@advised("chunk or tile the input of")
def one_large_temporary(applied):
    x = ready(mx.arange(2048.0))
    for rows in mx.split(x, 8 if applied else 1):
        ready((rows[:, None] * x).sum())


@advised("make the results smaller", least=0.45)
def a_large_result(applied):
    stored(4096, mx.float16 if applied else mx.float32)


@advised("use a smaller batch", least=0.45)
def activations(applied):
    def loss(x):
        for _ in range(1000):  # More than a GPU gets ahead by.
            x = mx.sin(x)
        return x.sum()

    ready(mx.grad(loss)(ready(mx.arange(2.0 ** (12 if applied else 13)))))


@advised("keep less of each entry in gather() -> kept[*]")
def every_batch(applied):
    def gather():
        kept = [ready(plain_megabyte().max()) if applied else plain_megabyte() for _ in range(12)]
        mx.eval([each.sum() for each in kept])

    gather()


@advised("make use() -> table smaller", least=0.45)
def a_large_table(applied):
    def use():
        table = stored(4096, mx.float16 if applied else mx.float32)
        mx.eval(table[:, :4] + 1)

    use()


def serve(weights):
    """The list that they were loaded into is still there, and is the shorter way to them."""
    model = nn.Module()
    for i, part in enumerate(weights):
        model[f"w{i}"] = part
    mx.eval([part[:, :4] + 1 for part in weights])


@advised("in half precision: 8.0 MiB in place of 16.0 MiB", least=0.98)
def weights_in_float32(applied):
    serve([stored(4096, mx.bfloat16 if applied else mx.float32)])


def quantized():
    return [ready(mx.quantize(stored(128, mx.float16))) for _ in range(64)]


@advised("at 4 bits, with nn.quantize: 4.5 MiB in place of 16.0 MiB", least=0.95)
def weights_in_float16(applied):
    serve(
        [part for parts in quantized() for part in parts] if applied else [stored(8192, mx.float16)]
    )


@advised("use a smaller model", least=0.45)
def quantized_weights(applied):
    serve([stored(2048 if applied else 4096, mx.uint32)])


@advised("in half precision: 8.0 MiB in place of 16.0 MiB", least=0.98)
def weights_beside_a_leak(applied):
    model, history = nn.Module(), []
    model.weight = stored(4096, mx.bfloat16 if applied else mx.float32)
    for _ in range(8):
        history.append(plain_megabyte())
        mx.eval(model.weight[:, :4] + 1)


@advised("fix the growing_container above")
def a_leak(applied):
    history = []
    for _ in range(20):
        history[:] = [*history[: 0 if applied else None], plain_megabyte()]


@advised("call gc.collect() first")
def a_stage_in_a_cycle(applied):
    stage = types.SimpleNamespace(table=stored(2048, mx.float32))
    stage.itself = stage
    gc.collect(0)
    del stage
    gc.collect(1) if applied else None
    ready(mx.exp(mx.arange(2.0 * MIB)).sum())
    gc.collect(1)


@advised("load the weights lazily", least=0.7)
def an_eager_load_before_quantizing(applied):
    model = linear_layers(16)
    mx.eval(None if applied else model)
    nn.quantize(model)
    in_turn(model) if applied else ready(model)


@advised("load the weights lazily", least=0.9)
def a_checkpoint_that_is_only_cast(applied):
    weights = mx.load(CHECKPOINT)
    ready(None if applied else weights)
    halves = {name: weight.astype(mx.float16) for name, weight in weights.items()}
    if applied:
        del weights
    for each in halves.values() if applied else [halves]:
        ready(each)


@advised("evaluate the weights one layer at a time")
def a_lazy_load_that_runs_ahead(applied):
    packed = [mx.quantize(weight) for weight in mx.load(CHECKPOINT).values()]
    for each in packed if applied else [packed]:
        ready(each)


@advised("MiB. Load them lazily, and convert them before you evaluate them", least=0.75)
def a_model_to_quantize(applied):
    model = linear_layers(32, dtype=mx.float16)
    if applied:
        nn.quantize(model)
    ready(in_turn(model)(mx.ones(256, mx.float16)))


@advised("in half precision: 2.0 MiB in place of 4.0 MiB", least=0.8)
def a_model_that_is_a_dict(applied):
    dtype, x = mx.float16 if applied else mx.float32, mx.ones((8, 256))
    weights = [weight.astype(dtype) for weight in mx.load(CHECKPOINT).values()]
    weights = list(map(ready, weights))
    for weight in weights:
        x = x.astype(dtype) @ weight
    mx.eval(x)


@advised("give the inputs and all weights one dtype: MLX copied the weights of")
def a_wider_input(applied):
    model = nn.Linear(1, 1, bias=False)
    model.weight = stored(1024, mx.float16)
    mx.eval(model(mx.ones(1024, mx.float16 if applied else mx.float32)))


@advised("quantize the KV cache read() -> memories[*].parts[*] to 4 bits", least=0.9)
def a_cache_to_quantize(applied):
    attention.read(attention.PackedMemory if applied else attention.Memory)


@advised("bound it to 256 positions", least=0.9, most=1.35)
def a_cache_to_bound(applied):
    attention.read(lambda: attention.Memory(256 if applied else None))


@advised(
    "bound the KV cache read() -> memories[*].parts[*][*] to 256 positions", least=0.9, most=1.35
)
def a_quantized_cache_to_shorten(applied):
    attention.read(attention.PackedMemory, steps=4 if applied else 8)


@advised("train fewer weights, with freeze() or LoRA: train() -> optimizer", least=0.5)
def an_optimizer(applied):
    model = in_turn(linear_layers(48, width=128))
    for layer in model.layers[: 32 * applied]:
        layer.freeze()
    train(model, optim.Adam(1e-3), mx.ones((2, 128)), compiled=True)


def train_on_one_text(length):
    def loss(x):
        for _ in range(8):
            x = mx.softmax(x @ x.swapaxes(1, 2), -1) @ x
        return x.sum()

    ready(mx.grad(loss)(ready(mx.ones((1, length, 8)))))


@advised("use shorter sequences or smaller inputs: activations waited", most=1.35)
def a_batch_of_one(applied):
    train_on_one_text(128 if applied else 256)


@advised("evaluate collect() -> total at each step", least=0.7)
def copies_that_a_graph_keeps(applied):
    def collect():
        total = mx.array(0.0)
        for _ in range(2):
            total = total + mx.array(np.ones(MIB // 2, np.float32)).sum()
            if applied:
                mx.eval(total)
        last = mx.array(np.ones(MIB // 4, np.float32))
        return total + last

    collect()


@advised("evaluate more often, or chunk the input: MLX ran ahead", least=0.6)
def many_pieces_at_once(applied):
    x = ready(mx.arange(512.0))
    for each in (sums := [mx.sort((x + i)[:, None] * x).sum() for i in range(12)]):
        ready(each if applied else sums)


@advised("chunk or tile the work on Arange")
def a_large_range(applied):
    for start in range(0, 8, 1 if applied else 8):
        ready(mx.sin(mx.arange(float(start), start + MIB / (8 if applied else 1))).sum())


@pytest.fixture(scope="module", autouse=True)
def checkpoint(tmp_path_factory):
    global CHECKPOINT
    CHECKPOINT = save_layers(tmp_path_factory.mktemp("advice") / "weights.safetensors")


@pytest.mark.parametrize(("program", "words", "least", "most"), CASES.values(), ids=CASES)
def test_advice_saves_what_it_says(program, words, least, most):
    mx.clear_cache()
    peak = peak_of(lambda: program(False))
    assert words in peak.advice, peak
    (advice,) = (each for each in peak.advice.split(". Or ") if words in each)
    said = parse_bytes(re.search(r"saves up to (.+?)\)", advice)[1])
    mx.clear_cache()
    saved = peak.bytes - peak_of(lambda: program(True)).bytes
    assert least * said <= saved <= most * said
    assert "hold less" not in peak.advice


WITHHELD = {}


def never(*phrases):
    """The case looks like one for this advice, which would not help it."""

    def register(program):
        WITHHELD[program.__name__] = program, phrases

    return register


@never("saves", "pyarray run")
def a_peak_of_a_few_kilobytes():
    model = in_turn(linear_layers(4, width=64))
    ready(model(mx.ones((16, 64))))


@never("Load", "lazily")
def one_table_from_a_file():
    ready(mx.quantize(mx.load(CHECKPOINT)["w00"]))


@never("Load", "lazily")
def a_plain_load():
    return ready(mx.load(CHECKPOINT))


@never("load the weights lazily", "more often")
def a_model_that_ran_before_it_was_quantized():
    model = ready(linear_layers(16))
    ready(model(mx.ones(256)))
    nn.quantize(model)
    ready(model)


@never("load the weights lazily")
def originals_that_are_compared_with_their_casts():
    weights = ready(mx.load(CHECKPOINT))
    halves = ready({name: weight.astype(mx.float16) for name, weight in weights.items()})
    return [weights[name] - halves[name] for name in weights]


@never("lazily", "weights")
def images_that_are_cast():
    images = [mx.array(np.ones((512, 512), np.float32)) for _ in range(8)]
    ready([images.pop().astype(mx.float16) for _ in range(8)])


@never("more often", "at each step")
def one_input_that_its_graph_alone_holds():
    ready(mx.array(np.ones(MIB, np.float32)).reshape(2, -1).sum(1))


@never("more often")
def parts_that_one_operation_joins():
    ready(mx.concatenate([plain_megabyte() for _ in range(8)]).sum())


@never("smaller batch", "chunk or tile", "results smaller")
def a_batch_that_is_one_already():
    train_on_one_text(256)


@never("smaller batch")
def heads_that_look_like_a_batch():
    def loss(x):
        heads = x.reshape(128, 4, 8).swapaxes(0, 1)
        for _ in range(8):
            heads = mx.softmax(heads @ heads.swapaxes(1, 2), -1) @ heads
        return heads.sum()

    ready(mx.grad(loss)(ready(mx.ones((1, 128, 32)))))


@never("smaller batch", "shorter", "train fewer")
def inference_after_training():
    model = in_turn(linear_layers(8, width=32))
    train(model, optim.Adam(1e-3), mx.ones((2, 32)))
    ready(model(ready(mx.ones((8192, 32)))).sum())


@never("smaller batch", "chunk or tile", "nn.quantize", "one dtype")
def a_step_that_is_all_weights():
    train(linear_layers(8, dtype=mx.bfloat16), optim.SGD(0.1), mx.ones((2, 256), mx.bfloat16))


@never("nn.quantize", "half precision", "one dtype")
def convolutions_in_half_precision():
    model = nn.Sequential(*(nn.Conv1d(128, 128, 5) for _ in range(16)))
    model.set_dtype(mx.float16)
    ready([layer.weight[:1] + 1 for layer in in_turn(model).layers])


@never("smaller model", "weights")
def a_table_that_is_no_model():
    table = stored(4096, mx.uint32)
    ready(table[:, :4] + 1)


@never("results smaller", "Concatenate", "fewer entries", "drop", "buffer_cache")
def a_growing_cache():
    attention.read(attention.Memory)


@never("quantize the")
def a_cache_that_is_quantized_already():
    attention.read(attention.PackedMemory)


@never("cache")
def an_output_that_is_filled_in():
    output, weight = mx.zeros((1024, 1024)), ready(mx.ones((16, 1024)))
    for start in range(0, 1024, 256):
        output[start : start + 256] = mx.ones((256, 16)) @ weight
        ready([output, output[:1] @ weight.T])


@never("drop", "gc.collect")
def weights_that_are_still_being_copied_in():
    return [mx.array(np.ones(MIB // 4, np.float32)) for _ in range(8)]


@never("drop")
def a_model_that_is_evaluated_layer_by_layer():
    model, x = in_turn(linear_layers(8)), mx.ones((1, 256))
    for layer in model.layers:
        x = ready(layer(mx.tile(x, (2, 1))))


@never("drop")
def arrays_that_are_being_saved():
    parts = {"old": stored(2048, mx.float32), "new": mx.arange(MIB)}
    mx.save_safetensors(CHECKPOINT.replace("weights", "saved"), parts)


@never("fewer entries", "smaller dtype")
def bytes_that_came_at_once():
    parts = ready([mx.contiguous(mx.full((MIB,), i, mx.uint8)) for i in range(8)])
    ready([part[:4] + 1 for part in parts])


@never("slice first")
def a_slice_of_a_file():
    ready(mx.load(CHECKPOINT)["w00"][:1] + 1)


@never("fix the")
def a_leak_beside_a_spike():
    history = [plain_megabyte() for _ in range(2)]
    for _ in range(12):
        history.append(ready(mx.arange(1024)))
    ready(mx.exp(mx.arange(4.0 * MIB)).sum())


@pytest.mark.parametrize(("program", "phrases"), WITHHELD.values(), ids=WITHHELD)
def test_advice_is_withheld_where_it_would_not_help(program, phrases):
    peak = peak_of(program)
    assert not [phrase for phrase in phrases if phrase in peak.advice], peak


def two_that_tie(extra_on_first):
    """Either line can be the higher, by the few scalars that are held meanwhile."""
    x, scalars = ready(mx.arange(1024.0)), ready([mx.arange(64)])
    states, head = ready([mx.ones((128, 4)), mx.ones((4, 8192))])
    for _ in range(3):
        scalars[:] = ready([mx.arange(64 * extra_on_first)])
        ready((x[:, None] * x).sum())
        scalars[:] = ready([mx.arange(64 * (not extra_on_first))])
        mx.eval((states @ head)[-1:].sum())


def test_of_two_lines_that_tie_the_later_one_is_explained_whichever_is_higher():
    one, other = (peak_of(lambda first=first: two_that_tie(first)) for first in (True, False))
    assert one.site == other.site and one.advice == other.advice
    assert one.advice.startswith("slice first")


@pytest.mark.parametrize("differentiate", [mx.grad, lambda forward: forward])
def test_checkpoints_are_not_told_to_evaluate_more_often(differentiate):
    def loss(x):
        return sum(mx.checkpoint(lambda y: mx.exp(y[:, None] * y).sum())(x + i) for i in range(8))

    x = ready(mx.arange(512.0) / 512)
    assert "more often" not in peak_of(lambda: mx.eval(differentiate(loss)(x))).advice


def test_after_a_refusal_nothing_is_called_unused():
    def program():
        later_stage = [plain_megabyte() for _ in range(3)]
        with pytest.raises(pa.MemoryBudgetError), pa.budget(active() + MIB, strict=True):
            mx.eval(mx.arange(4 * MIB).sum())
        return later_stage

    peak = peak_of(program)
    assert "drop" not in peak.advice and not any(row.unused for row in peak.held)
