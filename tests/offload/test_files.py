"""Whatever happens to a weight or to its file, nothing is lost and no result is silently wrong."""

import os
import stat
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from support.memory import bits, dlpack_view, is_pending, ready
from support.processes import NO_BYTECODE, ROOT, run_code
from support.weights import (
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
from pyarray._budget.reservations import Reservation
from pyarray._peaks import evaluation as evaluations

pytestmark = pytest.mark.native
HALF, QUARTER = MODEL // 2, MODEL // 4


def open_files():
    """The facts of each open regular file, by its descriptor."""
    found = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        try:
            facts = os.fstat(descriptor)
        except OSError:  # That of the listing itself.
            continue
        if stat.S_ISREG(facts.st_mode):
            found[descriptor] = facts
    return found


def opened_since(before):
    return {key: facts for key, facts in open_files().items() if key not in before}


def overwrite(path):
    with open(path, "r+b") as file:
        file.seek(-MODEL, os.SEEK_END)
        file.write(bytes(MODEL))


def cut_short(path):
    os.truncate(path, 1000)


@pytest.mark.parametrize(
    "change",
    [os.remove, lambda path: os.rename(path, f"{path}.old"), lambda path: save_layers(path, 2, 7)],
    ids=["deleted", "renamed", "saved over"],
)
def test_replacing_a_file_changes_no_result(model, change):
    expected = bits(steps(load_layers(model)))
    with offloading(QUARTER):
        layers = load_layers(model)
        change(model)
        assert bits(steps(layers)) == expected


@pytest.mark.parametrize("damage", [overwrite, cut_short])
def test_a_damaged_file_is_named_now_and_at_every_later_use(model, damage):
    with offloading(QUARTER):
        layers = load_layers(model)
        damage(model)
        result, row = forward(layers), layers[0][mx.array([1])]
        uses = [result.tolist, result.tolist, row.tolist, lambda: mx.eval(layers)]
        for use in [*uses, layers[1].tolist, lambda: np.array(layers[2])]:
            with pytest.raises(pa.PyArrayError, match=r"model\.safetensors.*written to"):
                use()
    for use in (result.tolist, result.tolist, layers[3].tolist, layers[3].tolist):
        with pytest.raises(RuntimeError, match=r"model\.safetensors"):
            use()


def fail_reads(before):
    """Put a folder in the place of each file that was opened since, so that reading it fails."""
    folder = os.open(".", os.O_RDONLY)
    for descriptor in opened_since(before):
        os.dup2(folder, descriptor)
    os.close(folder)


@pytest.mark.parametrize("evaluate", [mx.eval, mx.async_eval])
@pytest.mark.parametrize("use", [forward, lambda layers: layers[0][mx.array([1, 2])] + 1])
def test_a_read_that_fails_in_the_middle_of_an_evaluation_leaves_no_result(
    model, monkeypatch, use, evaluate
):
    before, read_again = open_files(), evaluations.Evaluation.read_again

    def once_bound(evaluation, **options):
        fail_reads(before)
        return read_again(evaluation, **options)

    with offloading(QUARTER):
        layers = load_layers(model)
        result, unrelated = use(layers), mx.arange(3) + 1
        monkeypatch.setattr(evaluations.Evaluation, "read_again", once_bound)
        with pytest.raises(RuntimeError, match=r"model\.safetensors"):
            evaluate(result, unrelated)
            result.tolist()
        monkeypatch.undo()
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"model\.safetensors"):
                (result + 1).tolist()
        assert unrelated.tolist() == [1, 2, 3]


def test_a_write_through_numpy_is_kept_and_seen_by_other_views(model):
    def program():
        layers = load_layers(model)
        turned, part, stack = layers[0].T, layers[1][:8], mx.stack(layers[:2])
        compiled = mx.compile(lambda x: x @ layers[0])
        mx.eval(turned, part, stack, compiled(tokens()))
        views = [np.asarray(layers[0]), np.asarray(part)]
        steps(layers)
        for view in views:
            view[0] = 5
        del part, views, view
        return steps(layers), tokens() @ turned, compiled(tokens()), stack.sum()

    same_within(HALF, program)


@pytest.mark.parametrize("view_of", [np.asarray, dlpack_view])
def test_a_view_outlives_its_weight_and_every_eviction(model, view_of):
    with offloading(QUARTER):
        layers = load_layers(model)
        view = view_of(layers.pop(0))
        steps(layers)
        del layers
    assert np.array_equal(view, noise(SIDE, SIDE))


def test_a_view_of_more_than_fits_is_refused_with_the_way_out(tmp_path):
    file = save(tmp_path / "table.safetensors", table=(values := noise(4096, SIDE)))
    with offloading(MATRIX):
        table = mx.load(file)["table"]
        with pytest.raises(pa.MemoryBudgetError, match=r"whole tensor.*mx\.take"):
            np.array(table[:2])
        assert np.array_equal(mx.take(table, mx.arange(2), axis=0), values[:2])


def test_dropping_a_model_closes_its_files(model):
    before = open_files()
    with offloading(QUARTER):
        layers = load_layers(model)
        steps(layers)
        assert len(opened_since(before)) == 1
        del layers
        assert not opened_since(before)


def test_spilled_data_is_private_has_no_name_and_goes_with_its_weight(model):
    before = open_files()
    with offloading(QUARTER):
        layers = [weight * 2 for weight in load_layers(model)]
        mx.eval(layers)
        (spill,) = opened_since(before).values()
        assert (stat.S_IMODE(spill.st_mode), spill.st_nlink) == (0o600, 0)
        assert 512 * spill.st_blocks >= MODEL - QUARTER
        del layers[1:]
        assert sum(512 * each.st_blocks for each in opened_since(before).values()) <= 2 * MATRIX
        del layers
        assert not opened_since(before)


def test_a_forked_child_that_drops_a_spilled_weight_takes_nothing_from_its_parent(model):
    expected = bits(forward([weight * 2 for weight in load_layers(model)]))
    with offloading(QUARTER):
        layers = [weight * 2 for weight in load_layers(model)]
        mx.eval(layers)
        if not (child := os.fork()):
            layers.clear()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert bits(forward(layers)) == expected


@pytest.mark.once
def test_a_full_disk_gives_a_clear_error_and_the_weight_stays_in_memory(model):
    code = f"""
        import resource, mlx.core as mx, pytest, pyarray as pa
        from support.weights import *

        expected = bits(forward([weight * 2 for weight in load_layers({model!r})]))
        with offloading(MODEL // 2):
            layers = [weight * 2 for weight in load_layers({model!r})]
            resource.setrlimit(resource.RLIMIT_FSIZE, (2 * MATRIX + 1000, -1))
            with pytest.raises(pa.PyArrayError, match="Cannot spill.*stays in memory.*TMPDIR"):
                mx.eval(layers)
            resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
            assert bits(forward(layers)) == expected
        """
    run_code(code, NO_BYTECODE, cwd=ROOT / "tests")


@pytest.mark.parametrize("stage", [1, 4, 9])
@pytest.mark.parametrize("resumes_inside", [True, False])
def test_ctrl_c_between_stages_leaves_a_graph_that_still_evaluates(
    model, monkeypatch, stage, resumes_inside
):
    expected, begin_alone = bits(forward(load_layers(model))), Reservation.begin_alone
    stages = iter(range(1000))

    def interrupted(reservation):
        if sys._getframe(1).f_code.co_name == "_run_stages" and next(stages) == stage:
            raise KeyboardInterrupt
        begin_alone(reservation)

    monkeypatch.setattr(Reservation, "begin_alone", interrupted)
    with offloading(QUARTER):
        result = forward(load_layers(model))
        with pytest.raises(KeyboardInterrupt):
            mx.eval(result)
        assert is_pending(result) and (not resumes_inside or bits(result) == expected)
    assert bits(result) == expected


NAMES = ["plain", 'é "\\\n\x7f', "\N{SLIGHTLY SMILING FACE}", "scalar", "empty", "turned"]


@pytest.mark.parametrize("metadata", [None, {"format": "mlx", "ü": "\t"}])
def test_saving_writes_the_same_file_without_holding_the_model(model, tmp_path, metadata):
    def saved(name):
        layers = load_layers(model)
        odd = [mx.ones(3, mx.bfloat16), mx.array([True]), mx.array([1j]), mx.array(2), mx.ones(0)]
        arrays = dict(zip(NAMES, [*odd, layers[0].T], strict=True))
        arrays |= {str(i): weight * 2 if i % 2 else weight for i, weight in enumerate(layers)}
        mx.save_safetensors(tmp_path / name, arrays, metadata=metadata)
        with open(tmp_path / "stream", "wb") as stream:
            mx.save_safetensors(stream, arrays, metadata)
        return [(tmp_path / each).read_bytes() for each in (f"{name}.safetensors", "stream")]

    expected = saved("plain")
    with offloading(QUARTER):
        assert saved("offloaded") == expected


def test_saving_a_model_over_its_own_file_works(model):
    expected = bits(forward([weight.T for weight in load_layers(model)]))
    with offloading(QUARTER):
        weights = {name: weight.T for name, weight in sorted(mx.load(model).items())}
        mx.save_safetensors(model, weights)
        assert bits(forward(weights.values())) == expected
        assert np.allclose(forward(load_layers(model)), forward(weights.values()), atol=1e-5)


def test_a_save_that_fails_leaves_the_earlier_file_whole(model, tmp_path):
    target = Path(save_layers(tmp_path / "target.safetensors", 1))
    earlier = target.read_bytes()
    with offloading(MATRIX // 2), pytest.raises(pa.MemoryBudgetError):
        mx.save_safetensors(target, mx.load(model))
    assert target.read_bytes() == earlier and len(list(tmp_path.iterdir())) == 2


def test_bad_arguments_get_mlx_own_errors(model, tmp_path):
    (broken := tmp_path / "broken.safetensors").write_bytes(Path(model).read_bytes()[:2000])
    calls = [
        lambda: mx.load(tmp_path / "missing.safetensors"),
        lambda: mx.load(broken),
        lambda: mx.load(),
        lambda: mx.load(model, nonsense=1),
        lambda: mx.save_safetensors(tmp_path / "out", {"a": 1}),
        lambda: mx.save_safetensors(tmp_path / "out", {1: mx.ones(1)}),
        lambda: mx.save_safetensors(tmp_path / "out", {"a": mx.ones(1)}, {"a": 1}),
        lambda: mx.save_safetensors(3, {"a": mx.ones(1)}),
    ]

    def error_of(call):
        with pytest.raises((RuntimeError, TypeError, ValueError)) as caught:
            call()
        return caught.type

    expected = list(map(error_of, calls))
    with offloading(HALF):
        assert list(map(error_of, calls)) == expected


def test_other_ways_to_name_a_file_offload_too(model):
    os.link(model, odd := model.replace(".safetensors", " é.bin"))
    same_within(QUARTER, lambda: forward(sorted_values(mx.load(Path(odd), "safetensors"))))
    same_within(QUARTER, lambda: forward(sorted_values(mx.load(model, return_metadata=True)[0])))


def sorted_values(arrays):
    return [arrays[name] for name in sorted(arrays)]


@pytest.mark.parametrize("name", ["save", "savez"])
def test_other_formats_save_a_weight_and_leave_it_offloaded(model, tmp_path, name):
    def program():
        layers = load_layers(model)
        for weight in layers:
            getattr(mx, name)(str(tmp_path / "one"), weight.T)
        return forward(layers), ready(mx.load(str(next(tmp_path.glob("one.*")))))

    same_within(QUARTER + MATRIX, program)


def export_function(path, function):
    mx.export_function(path, function, tokens())


def exporter(path, function):
    with mx.exporter(path, fun=function) as export:
        export(tokens())


@pytest.mark.parametrize("is_inside", [True, False])
@pytest.mark.parametrize("export", [export_function, exporter])
def test_an_exported_function_has_its_weights(model, tmp_path, export, is_inside):
    path = str(tmp_path / "model.mlxfn")
    expected = bits(forward(load_layers(model)))
    with offloading(QUARTER):
        layers = load_layers(model)
        steps(layers, 1)
        if is_inside:
            export(path, lambda x: forward(layers, x))
    if not is_inside:
        export(path, lambda x: forward(layers, x))
    assert bits(mx.import_function(path)(tokens())) == expected == bits(forward(layers))


def test_an_exporting_callback_gets_real_arrays(model):
    records = []
    with offloading(2 * MODEL):
        layers = load_layers(model)
        mx.export_function(records.append, lambda x: forward(layers[:1], x), tokens())
    (constants,) = (each["constants"] for each in records if each["type"] == "constants")
    assert np.array_equal(constants[0][1] + 0, noise(SIDE, SIDE))


def test_a_file_from_the_safetensors_library_is_read_like_one_of_mlx():
    """Its header is padded, and has metadata. Its tensors are not in the order of their names."""

    def program():
        return [
            array * 1
            for array in sorted_values(mx.load(ROOT / "tests/samples/weights.safetensors"))
        ]

    assert same_within(MATRIX, program).read == 3 * 4096
