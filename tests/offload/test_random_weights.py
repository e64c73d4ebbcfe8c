"""Random programs of loads, views, edits, saves and evaluations give what plain MLX gives."""

import copy
import os
import random

import mlx.core as mx
import numpy as np
import pytest
from support.memory import bits
from support.weights import noise, offloading, save

from pyarray._budget import resident

pytestmark = pytest.mark.native
SEEDS = int(os.environ.get("RANDOM_PROGRAMS", 24))
SIDE, TENSORS, STEPS, MOST_ARRAYS, MOST_VIEWS = 96, 10, 60, 24, 3
TENSOR = 4 * SIDE * SIDE

# Each takes an array of two axes, and a source of random numbers.
CHANGES = [
    lambda a, r: a.T,
    lambda a, r: a[r.randrange(len(a)) :],
    lambda a, r: a[:, : r.randint(1, a.shape[1])],
    lambda a, r: a[:: r.choice([-2, -1, 2])],
    lambda a, r: a[r.randrange(len(a))][None],
    lambda a, r: a[mx.array([r.randrange(len(a)) for _ in range(r.randint(1, 20))])],
    lambda a, r: a[mx.array([0, -1]), mx.array([-1, 0])][None],
    lambda a, r: a.reshape(a.shape[::-1]),
    lambda a, r: a[None].reshape(a.shape),
    lambda a, r: r.choice(mx.split(a, 2, axis)) if a.shape[axis := r.randrange(2)] % 2 == 0 else a,
    lambda a, r: mx.broadcast_to(a[:1], a.shape),
    lambda a, r: mx.concatenate([a[len(a) // 2 :], a[: len(a) // 2]]),
    lambda a, r: mx.stack([a, a])[1],
    lambda a, r: a.view(mx.int32).view(mx.float32),
    lambda a, r: mx.stop_gradient(a),
    lambda a, r: mx.depends(a, a.sum()),
    lambda a, r: mx.contiguous(a),
    lambda a, r: a.astype(mx.float16).astype(mx.float32),
    lambda a, r: a * r.random(),
    lambda a, r: a + mx.ones((len(a), 2)) @ mx.ones((2, a.shape[1])),
]


def product(array):
    return mx.sin(mx.arange(2.0 * array.shape[1])).reshape(2, -1) @ array.T


def run(seed, folder):
    r, seen, views, functions = random.Random(seed), [], [], []
    file = save(
        folder / "all.safetensors", **{str(i): noise(SIDE, SIDE, seed=i) for i in range(TENSORS)}
    )
    arrays = [array for _, array in sorted(mx.load(file).items())]
    for _ in range(STEPS):
        place = r.randrange(len(arrays))
        some = r.sample(arrays, r.randint(1, len(arrays)))
        match r.randrange(12):
            case 0 | 1 | 2 | 3:
                arrays.append(r.choice(CHANGES)(arrays[place], r))
            case 4:
                r.choice([mx.eval, mx.async_eval])(some)
            case 5:
                seen += bits(list(map(product, some)))
            case 6:
                arrays[place][r.randrange(len(arrays[place]))] = r.random()
            case 7:
                # What a write reaches depends on what was evaluated before it, so all is.
                mx.eval(arrays)
                mx.synchronize()
                # In MLX itself, a view dangles once its Python object has been assigned to.
                views = [np.asarray(copy.copy(arrays[place])), *views[: MOST_VIEWS - 1]]
                r.choice(views)[0, 0] = r.random()
            case 8:
                os.remove(file)  # Or else MLX 0.32.4 would write over what it has yet to load.
                mx.save_safetensors(file, {str(i): each for i, each in enumerate(some)})
                with open(file, "rb") as saved:
                    seen.append(saved.read())
                arrays[place] = mx.load(file)["0"]
            case 9:
                seen.append(arrays[place].tolist())
            case 10:
                mx.eval(arrays[place])
                functions = [mx.compile(lambda a=arrays[place] + 0: product(a)), *functions[:1]]
                seen += bits([function() for function in functions])
            case 11 if len(arrays) > 1:
                del arrays[place]
        del arrays[:-MOST_ARRAYS], some
    return seen + bits(list(map(product, arrays))) + [view.tobytes() for view in views]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_program_gives_the_same_bits_in_a_random_budget(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(resident, "advice", lambda *_: "")  # Each would search the whole heap.
    expected = run(seed, tmp_path)
    # A view keeps its tensor in memory for good, so the lowest budgets can only be soft.
    room = random.Random(seed).choice([1, 3, 6, 20, 24, 100]) * TENSOR
    with offloading(room, soft=room < 20 * TENSOR):
        found = run(seed, tmp_path)
    assert [a == b for a, b in zip(found, expected, strict=True)] == [True] * len(expected)
