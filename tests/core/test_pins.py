import weakref
from collections import deque

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from support.memory import MIB, about, active, has_data, megabyte

import pyarray as pa


def test_pins_are_counted_and_none_is_ignored():
    a = megabyte()
    pa.pin(a, None, a)
    pa.unpin(a, None)
    pa.sweep()
    assert (a.pins, a.valid) == (1, True)
    pa.unpin(a)
    pa.sweep()
    assert (a.pins, a.valid) == (0, False)


def test_one_unpin_too_many_changes_no_count():
    a, b = pa.Array(1), pa.Array(2, name="b")
    pa.pin(a, b)
    with pytest.raises(pa.PinError, match=r"(?s)'b'.*Pin the holder"):
        pa.unpin(a, b, b)
    assert (a.pins, b.pins) == (1, 1)


def test_pinned_unpins_after_an_error():
    a = pa.Array(1)
    with pytest.raises(KeyError), pa.pinned(a):
        assert a.pins == 1
        raise KeyError
    assert a.pins == 0


@pytest.mark.parametrize("obj", ["model", 3, nn.Linear, mx, globals()])
def test_a_pin_that_could_protect_nothing_is_refused(obj):
    a = pa.Array(1)
    with pytest.raises(TypeError, match="no array is reached"):
        pa.pin(a, obj)
    assert a.pins == 0


class Hostile:
    def __init__(self, array):
        self.array, self.cycle = array, self

    def fail(self, *args):
        raise AssertionError("user code ran")

    __getattribute__ = __eq__ = __hash__ = __repr__ = __iter__ = __len__ = __bool__ = fail


def suspended(array):
    yield


def deep(array):
    for _ in range(100_000):
        array = [array]
    return array


def in_object_array(array):
    box = np.empty(1, object)
    box[0] = [array]
    return box


@pytest.mark.parametrize(
    "hold", [lambda a: {"k": (a,)}, lambda a: lambda: a, suspended, Hostile, deep, in_object_array]
)
def test_a_pinned_holder_protects_what_it_holds(kind, hold):
    make, options = kind
    a, loose = make(), make()
    holder = hold(a)
    with pa.pinned(holder):
        pa.sweep(**options)
        assert pa.live_arrays()[0].pinned_by
    assert has_data(a)
    assert not has_data(loose)


def test_a_holder_does_not_reach_through_classes_or_globals():
    class Owner:
        shared = megabyte()

    namespace = {"weight": megabyte()}
    with pa.pinned(Owner(), eval("lambda: weight", namespace)):
        pa.sweep()
    assert not Owner.shared.valid
    assert not namespace["weight"].valid


def test_a_pinned_generator_is_protected_while_it_runs():
    def steps():
        cache = megabyte()
        pa.sweep()
        yield cache.valid

    generator = steps()
    with pa.pinned(generator):
        assert next(generator)


def test_training_with_pinned_holders_gives_identical_weights():
    def train(scope):
        mx.random.seed(0)
        model, optimizer = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), optim.AdamW(0.1)
        gradients = nn.value_and_grad(model, lambda x: model(x).square().mean())
        with pa.pinned(model, optimizer):
            for _ in range(5):
                with scope():
                    optimizer.update(model, gradients(mx.random.normal((2, 4)))[1])
                mx.eval(model, optimizer.state)
        return model.layers[0].weight.tolist()

    assert train(lambda: pa.scope(include_untracked=True)) == train(pa.pinned)


def test_a_pin_keeps_alive_only_what_has_no_weak_reference():
    a, model, items = megabyte(), nn.Linear(1, 1), [megabyte()]
    pa.pin(a, model, items)
    gone = weakref.ref(model)
    before = active()
    del a, model, items
    assert (gone(), before - active()) == (None, about(MIB))


def test_free_refuses_a_pinned_array_and_frees_nothing():
    a, model = megabyte(name="a"), pa.track(nn.Linear(1, 1), "model")
    loose = megabyte()
    pa.pin(a, model)
    with pytest.raises(pa.PinError, match=r"'a'.*pinned itself"):
        pa.free(loose, a)
    with pytest.raises(pa.PinError, match="pinned through model"):
        pa.free(model.weight)
    assert loose.valid


@pytest.mark.parametrize(
    "hold", [lambda a: lambda: a, suspended, lambda a: deque([a]), lambda a: {a}]
)
def test_a_pin_on_a_holder_made_for_the_call_protects_what_it_holds(hold):
    a = megabyte()
    pa.pin(hold(a))
    pa.sweep()
    assert a.valid


def test_a_bound_method_stands_for_its_instance():
    model = pa.track(nn.Linear(1, 1))
    pa.pin(model.parameters)
    pa.sweep()
    assert model.weight.valid
    pa.unpin(model.parameters)
    pa.sweep()
    assert not model.weight.valid
