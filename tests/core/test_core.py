import copy
import functools
import importlib
import pickle
from types import ModuleType

import mlx.core
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from support.processes import ROOT, run_code

import pyarray as pa
import pyarray.core as mx

SUBMODULES = [name for name, value in vars(mlx.core).items() if isinstance(value, ModuleType)]


def test_every_name_and_submodule_is_there():
    assert set(dir(mlx.core)) <= set(dir(mx))
    assert (mx.float32, mx.pi, mx.__version__) == (
        mlx.core.float32,
        mlx.core.pi,
        mlx.core.__version__,
    )
    assert mx.exp.__doc__ == mlx.core.exp.__doc__
    for name in SUBMODULES:
        ours = importlib.import_module(f"pyarray.core.{name}")
        assert set(dir(getattr(mlx.core, name))) <= set(dir(ours))
        assert (ROOT / "pyarray" / "core" / f"{name}.pyi").exists()


def program(mx):
    mx.random.seed(0)
    x = mx.random.normal((4, 4))

    @mx.custom_function
    def double(v):
        return v * 2

    @double.vjp
    def _(primals, cotangent, output):
        return cotangent * 5

    model, optimizer = nn.Linear(4, 1), optim.Adam(0.1)
    state = [model.state, optimizer.state, mx.random.state]

    def step(v):
        loss, grads = nn.value_and_grad(model, lambda: (model(v) + mx.random.normal()).sum())()
        optimizer.update(model, grads)
        return loss

    step = mx.compile(step, inputs=state, outputs=state)
    return [
        x,
        mx.array([300, -1], mx.uint8),
        mx.array(1.7, dtype=mx.int32),
        *mx.split(x, 2),
        *mx.linalg.qr(x, stream=mx.cpu),
        mx.fft.fft(x),
        mx.fast.rms_norm(x, None, 1e-5),
        mx.grad(lambda tree: (tree["w"] ** 2).sum())({"w": x})["w"],
        *mx.value_and_grad(lambda v: double(v).sum())(x),
        mx.vjp(mx.exp, [x], [x])[1][0],
        mx.vmap(mx.sum)(x),
        mx.compile(mx.tanh)(x),
        mx.checkpoint(mx.sin)(x),
        double(x),
        step(x),
        step(x),
    ]


def test_a_program_gives_the_same_values_and_every_result_is_tracked():
    expected = [(a.dtype, a.tolist()) for a in program(mlx.core)]
    with pa.scope():
        results = program(mx)
        assert [(a.dtype, a.tolist()) for a in results] == expected
    assert [a.valid for a in results] == [False] * len(results)


def test_array_behaves_as_mlxs_class():
    for a in (mlx.core.zeros(1), mx.zeros(1), pa.declare(1, "int8")):
        assert isinstance(a, mx.array)
        assert isinstance(a, mx.array | None)
    assert not isinstance([1], mx.array)
    assert issubclass(pa.Array, mx.array)
    assert mx.array.sum(mx.array([1, 2])).item() == 3

    class Own(mx.array):
        pass

    assert (type(Own([1])), mlx.core.exp(Own([0.0])).item()) == (Own, 1)


def test_functions_are_values_as_mlxs_are():
    class Layer:
        activation = mx.tanh
        compiled = mx.compile(lambda v: v + 1)

    assert Layer().activation(mx.array(0.0)).item() == 0
    assert Layer().compiled(mx.array(0.0)).item() == 1
    assert copy.deepcopy(mx.tanh) is pickle.loads(pickle.dumps(mx.tanh)) is mx.tanh


def test_a_returned_function_can_be_decorated():
    def double(v):
        """Twice."""
        return v * 2

    function = functools.wraps(double)(mx.compile(double))
    assert (function.__doc__, function.__wrapped__) == ("Twice.", double)
    assert function(mx.array(2)).item() == 4 and pa.Array.sum.__doc__ == mlx.core.array.sum.__doc__


def test_an_older_array_passed_through_a_transform_is_not_the_scopes():
    older = {"w": mlx.core.ones(2)}
    with pa.scope():
        mx.value_and_grad(lambda v: (v.sum(), older, older["w"]))(mx.ones(2))
    assert older["w"].tolist() == [1, 1]


def test_mlxs_own_errors_pass_through():
    freed = pa.Array([1])
    pa.free(freed)
    with pytest.raises(ValueError, match="broadcast"):
        mx.add(mx.zeros(2), mx.zeros(3))
    with pytest.raises(ValueError, match="during function transformations"):
        mx.compile(lambda v: v.item())(mx.zeros(()))


def test_importing_changes_nothing():
    run_code(
        """
        import gc, logging, sys, threading
        import mlx.core as mx, numpy, structlog

        def state():
            mlx = [dict(vars(owner)) for owner in (mx, mx.array, mx.random)]
            collector = gc.get_threshold(), gc.isenabled(), gc.callbacks[:], gc.get_freeze_count()
            logs = structlog.is_configured(), logging.root.handlers[:], logging.root.level
            hooks = sys.gettrace(), threading.getprofile(), threading.active_count()
            return mlx, collector, logs, hooks, mx.get_active_memory(), mx.get_peak_memory()

        before = state()
        import pyarray, pyarray.core
        assert state() == before
        """
    )
