import dataclasses
import os
import re
from pathlib import Path

import mlx.core as mx
import pytest
from support.memory import MIB, plain_megabyte
from support.processes import ROOT, pyarray, run_code

import pyarray as pa
from pyarray._config import device

SAMPLE = ROOT / "tests" / "samples" / "pyarray.config.json"
EXPECTED = pa.Config(
    device_memory=8 << 30,
    memory_fill_ratio=0.75,
    min_batch_bytes=8192,
    max_batch_bytes=64_000_000,
    execution_mode="prefer_cpu",
    cpu_threads=3,
    parallel_fallback=False,
    compile_cache=False,
    optimization="size",
    enable_telemetry=False,
)


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "pyarray.config.json"


def mlx_state():
    cache_limit, traces = mx.set_cache_limit(1 << 60), []
    mx.set_cache_limit(cache_limit)
    double = mx.compile(lambda x: traces.append(x.shape) or x * 2)
    double(mx.ones(1)), double(mx.ones(1))
    return mx.get_memory_limit(), cache_limit, len(traces) == 1


def test_the_defaults_are_frozen_and_fill_most_of_the_device():
    config = pa.Config.load()
    assert (config.min_batch_bytes, config.max_batch_bytes) == (4096, 256 * MIB)
    assert 0 < config.budget_bytes <= 0.9 * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.cpu_threads = 1


@pytest.mark.parametrize(
    "saved",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.upper().replace("FALSE", '"False"').encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(file, saved):
    file.write_bytes(saved(SAMPLE.read_text()))
    assert pa.Config.load() == EXPECTED
    assert EXPECTED.budget_bytes == 6 << 30


def test_the_order_of_sources(file, tmp_path, monkeypatch):
    for number, path in enumerate([file, tmp_path / "env.json", tmp_path / "given.json"], 1):
        path.write_text(f'{{"cpu_threads": {number}}}')
    (tmp_path / "a" / "b").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a" / "b")
    assert pa.Config.load().cpu_threads == 1
    monkeypatch.setenv("PYARRAY_CONFIG", str(tmp_path / "env.json"))
    assert pa.Config.load().cpu_threads == 2
    assert pa.Config.load(tmp_path / "given.json").cpu_threads == 3
    monkeypatch.setenv("PYARRAY_CPU_THREADS", "4")
    assert pa.Config.load(tmp_path / "given.json").cpu_threads == 4
    with pa.configure(cpu_threads=5) as config:
        assert config.cpu_threads == 5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '{"memory_fil_ratio": 1}',
            "'memory_fil_ratio' is not a setting. Did you mean 'memory_fill_ratio'",
        ),
        ('{"memory_fill_ratio": 90}', "memory_fill_ratio is 90, but must be a number above 0"),
        ('{"memory_fill_ratio": NaN}', "memory_fill_ratio is nan"),
        ('{"device_memory": "8 gigs"}', "such as '8 GiB'"),
        ('{"device_memory": true}', "device_memory is True"),
        ('{"cpu_threads": 1.5}', "a whole number"),
        ('{"optimization": "fast"}', "one of performance, debug, size"),
        ('{"compile_cache": null}', "true or false"),
        ('{"telemetry_sink": "http://x"}', "'log', or from code"),
        ('{"max_batch_bytes": 100}', "min_batch_bytes (4.0 KiB) is above max_batch_bytes (100 B)"),
        ('{"cpu_threads": 1, "CPU_threads": 2}', "given twice"),
        ('{\n"cpu_threads": 1\n"compile_cache": true}', "line 3"),
        ("", "line 1"),
        ("[]", "one JSON object"),
        pytest.param("[" * 60_000, "recursion", id="deep"),
        pytest.param(" " * 70_000, "limit of 64 KiB", id="large"),
    ],
)
def test_a_bad_file_is_named_and_nothing_is_applied(file, text, message):
    file.write_text(text)
    before = mlx_state()
    with pytest.raises(pa.PyArrayError, match=re.escape(message)) as caught:
        pa.configure(optimization="debug")
    assert str(file) in str(caught.value)
    assert mlx_state() == before


def test_bad_variables_overrides_and_paths_are_named(monkeypatch):
    with pytest.raises(ValueError, match="Did you mean 'cpu_threads'"):
        pa.configure(threads=2)
    with pytest.raises(ValueError, match=r"nowhere\.json: there is no such file"):
        pa.Config.load("nowhere.json")
    with pytest.raises(TypeError, match=r"Config\.load"):
        pa.configure("pyarray.config.json")
    monkeypatch.setenv("PYARRAY_OPTIMISATION", "size")
    with pytest.raises(ValueError, match="Did you mean 'PYARRAY_OPTIMIZATION'"):
        pa.Config.load()


def test_importing_reads_and_applies_nothing(file):
    file.write_text("broken")
    code = "import mlx.core as mx; n = mx.get_memory_limit(); import pyarray"
    code += "; print(mx.get_memory_limit() == n)"
    assert run_code(code, env=os.environ | {"PYARRAY_DEVICE_MEMORY": "1 MB"}).stdout == "True\n"


def test_mlx_follows_the_configuration_and_is_put_back():
    before, share = mlx_state(), 1 if mx.device_count(mx.gpu) else 10
    with pa.configure(device_memory="1gb", memory_fill_ratio=0.5):
        assert mlx_state() == (500_000_000, 500_000_000 // share, True)
        with pytest.raises(KeyError), pa.configure(EXPECTED, optimization="debug"):
            assert mlx_state() == (6 << 30, (6 << 30) // share, False)
            with pa.configure(EXPECTED):
                assert mlx_state() == (6 << 30, 0, True)
            assert not mlx_state()[2]
            raise KeyError
        assert mlx_state() == (500_000_000, 500_000_000 // share, True)
    assert mlx_state() == before


def test_size_gives_up_the_buffer_cache():
    plain_megabyte()
    with pa.configure(optimization="size"):
        plain_megabyte()
        assert mx.get_cache_memory() == 0


def test_compilation_that_the_user_turned_off_stays_off():
    mx.disable_compile()
    try:
        with pa.configure():
            assert not mlx_state()[2]
        assert not mlx_state()[2]
    finally:
        mx.enable_compile()


def test_the_execution_mode_chooses_the_device():
    before, best = mx.default_device(), mx.gpu if mx.device_count(mx.gpu) else mx.cpu
    for mode, expected in (("prefer_cpu", mx.cpu), ("prefer_gpu", best)):
        with pa.configure(execution_mode=mode):
            assert mx.default_device() == expected
    if best == mx.cpu:
        with pytest.raises(ValueError, match="gpu_only, but MLX sees no GPU"):
            pa.configure(execution_mode="gpu_only")
    assert mx.default_device() == before


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/pod/job", {"pod/memory.max": "1000", "pod/job/memory.max": "max"}),
        ("4:memory:/job\n1:cpu:/x", {"memory/memory.limit_in_bytes": "1000"}),
    ],
)
def test_a_containers_limit_is_found(groups, limits):
    files = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{k}": v for k, v in limits.items()}
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    assert device.container_limits(Path()) == [1000]


def test_the_command_prints_each_value_its_source_and_the_device(file):
    file.write_text('{"device_memory": "2 GiB"}')
    lines = pyarray("config", env=os.environ | {"PYARRAY_OPTIMIZATION": "Size"}).stdout.splitlines()
    rows = {key: rest for key, *rest in map(str.split, filter(None, lines))}
    assert rows.keys() == {*vars(EXPECTED), "budget", "device"}
    assert rows["device_memory"] == ["2.0", "GiB", str(file)]
    assert rows["optimization"] == ["size", "$PYARRAY_OPTIMIZATION"]
    assert (rows["cpu_threads"][1], rows["compile_cache"]) == ("detected", ["true", "default"])
    assert rows["budget"] == ["1.8", "GiB"]
