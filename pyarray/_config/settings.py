"""Applying a configuration, and putting back what was there."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import replace
from types import MethodType
from typing import Any, NamedTuple

import mlx.core as mx

from pyarray._base.errors import BadTypeError, ConfigError
from pyarray._base.weak import Table, weak_if_possible
from pyarray._cpython.locking import lock
from pyarray._holders.code import compiles
from pyarray._holders.walk import used_by
from pyarray._probe import probe

from . import device, limits
from .config import Config, checked, load


class _Mlx(NamedTuple):
    memory_limit: int
    cache_limit: int
    device: mx.Device
    compiles: bool


def _read() -> _Mlx:
    return _Mlx(limits.lasting(), probe.read_cache_limit(), mx.default_device(), compiles())


class _State(NamedTuple):
    config: Config
    unforced: _Mlx | None
    """How MLX was before a configuration chose its device or turned compilation off."""


_state = _State(Config(), None)
_compiled = Table[dict[object, tuple[list[Any], Any]]]()


def current() -> Config:
    return _state.config


def applied_or_loaded() -> Config:
    """Return what `configure` has applied, or else the settings in the file and the environment."""
    return _state.config if _state.unforced else Config.load()


def _install(state: _State, wanted: _Mlx) -> None:
    global _state
    mx.set_default_device(wanted.device)
    limits.set_lasting(wanted.memory_limit)
    mx.set_cache_limit(wanted.cache_limit)
    (mx.enable_compile if wanted.compiles else mx.disable_compile)()
    if mx.get_cache_memory() > wanted.cache_limit:
        mx.clear_cache()
    if not state.config.compile_cache:
        _compiled.clear()
    _state = state


class Configured:
    """The result of `configure()`. As a `with` block, it puts the earlier settings back."""

    def __init__(self, config: Config) -> None:
        if config.execution_mode == "gpu_only" and not device.has_gpu():
            raise ConfigError(
                "execution_mode is gpu_only, but MLX sees no GPU here. Use prefer_gpu to fall "
                "back to the CPU, or on Linux install mlx[cuda]. Nothing was applied."
            )
        self.config = config
        with lock:
            (earlier, unforced), now = self._before = _state, _read()
            if unforced and earlier.execution_mode != "auto":
                now = now._replace(device=unforced.device)
            if unforced and earlier.optimization == "debug":
                now = now._replace(compiles=unforced.compiles)
            mx.set_default_device(now.device)
            budget = config.budget_bytes
            # Only a GPU's allocator empties the cache as the two together near the memory limit.
            cache = budget if device.has_gpu() else budget // 10
            if config.optimization == "size":
                cache = 0
            traces = now.compiles and config.optimization != "debug"
            _install(
                _State(config, now),
                _Mlx(budget, cache, device.chosen(config.execution_mode), traces),
            )

    def __enter__(self) -> Config:
        return self.config

    def __exit__(self, *exc_info: object) -> None:
        with lock:
            _install(*self._before)

    def __repr__(self) -> str:
        return repr(self.config)


def configure(config: Config | None = None, **overrides: Any) -> Configured:
    """Apply `config`, or else `Config.load()`, with `overrides`. A `with` block undoes it."""
    if config is None:
        return Configured(load(None, overrides)[0])
    if not isinstance(config, Config):
        raise BadTypeError(
            f"configure takes a Config, not a {type(config).__name__}. Write "
            "configure(Config.load(path)) for a file, or configure(**settings) for a dict."
        )
    return Configured(replace(config, **checked(overrides.items())))


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function compiled. If so configured, its traces last as long as it does."""
    # A bound method is a new object each time that it is named.
    method = function.__func__ if isinstance(function, MethodType) else None
    owner = function.__self__ if isinstance(function, MethodType) else function
    weak = weak_if_possible(owner)

    def call(*args: Any, **kwargs: Any) -> Any:
        return method(weak(), *args, **kwargs) if method else weak()(*args, **kwargs)

    # A trace keeps the arrays that it read, so it is out of date once a model's are replaced.
    arrays, known = used_by(function), _compiled.get(owner) or {}
    read, traced = known.get(method, ([], None))
    if not traced or [id(array()) for array in read] != list(map(id, arrays)):
        traced = mx.compile(call)
    if current().compile_cache:
        _compiled.set(owner, known | {method: (list(map(weakref.ref, arrays)), traced)})
    return functools.partial(_call, traced, function)


def _call(traced: Callable[..., Any], keep_alive: object, /, *args: Any, **kwargs: Any) -> Any:
    return traced(*args, **kwargs)
