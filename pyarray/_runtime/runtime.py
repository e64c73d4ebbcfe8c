"""Loading and disposing of named sessions."""

import os
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from types import MethodType
from typing import Any, Self

from pyarray._base.errors import BadTypeError, BadValueError, InUseError, LoadError
from pyarray._config import settings

from .mlx_model import MlxModel
from .onnx_model import OnnxModel, session_options
from .results import Status
from .session import Session
from .worker import Worker

Model = Callable[..., Any] | str | os.PathLike[str]


class Runtime:
    """Runs the models that it has loaded on one worker thread, in order.

    At most `max_queued` runs wait or run at once. `on_status` gets a `Status` at each step.
    """

    def __init__(
        self, on_status: Callable[[Status], object] | None = None, *, max_queued: int = 64
    ) -> None:
        if type(max_queued) is not int or max_queued < 1:
            raise BadValueError(
                f"max_queued must be a whole number, 1 or more, not {max_queued!r}."
            )
        if on_status is not None and not callable(on_status):
            raise BadTypeError(f"on_status must be a function, not a {type(on_status).__name__}.")
        self._worker = Worker(max_queued, on_status)
        self._sessions: dict[str, tuple[Model, Session]] = {}
        self._lock, self._open = threading.RLock(), True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def load(
        self,
        name: str,
        model: Model,
        providers: Iterable[Any] | None = None,
        compile: bool = False,
        **options: Any,
    ) -> Session:
        """A session for an MLX callable or an `.onnx` file, on the first provider that loads it.

        `options` are ONNX Runtime's session options.
        """
        self._worker.refuse_own_thread("load")
        if isinstance(model, str | os.PathLike):
            model = os.path.realpath(model, strict=True)
        with self._lock:
            if not self._open:
                raise InUseError("This Runtime is closed. Make another.")
            if name in self._sessions:
                loaded, session = self._sessions[name]
                if loaded is model or (isinstance(model, str | MethodType) and loaded == model):
                    return session
                raise BadValueError(
                    f"Another model is loaded as {name!r}. Dispose of it, or use another name."
                )
            start = time.perf_counter()
            self._worker.announce(name, "loading")
            try:
                backend = _first_that_loads(name, model, providers, compile, options)
            except BaseException:
                self._worker.announce(name, "failed")
                raise
            session = Session(name, backend, time.perf_counter() - start, self._worker)
            self._sessions[name] = model, session
            self._worker.announce(name, "ready")
        return session

    def dispose(self, name: str) -> bool:
        """Wait for the session's queued runs, free what it owns, and say whether it existed."""
        self._worker.refuse_own_thread("dispose")
        with self._lock:
            if name not in self._sessions:
                return False
            self._sessions.pop(name)[1]._dispose()
        return True

    def close(self) -> None:
        """Dispose of every session, and end the worker."""
        self._worker.refuse_own_thread("close")
        with self._lock:
            self._open = False
            for name in list(self._sessions):
                self.dispose(name)
        self._worker.pool.shutdown()


def _first_that_loads(
    name: str, model: Model, providers: Any, compile: bool, options: dict[str, Any]
) -> MlxModel | OnnxModel:
    config = settings.current()
    make: Callable[[Any], MlxModel | OnnxModel]
    if isinstance(model, str):
        if compile:
            raise BadValueError("compile=True is for MLX models. ONNX Runtime optimizes by itself.")
        make = partial(OnnxModel, model, session_options(config, options))
        usual = OnnxModel.providers(config)
    elif not callable(model):
        raise BadTypeError(
            f"A model is a callable or the path of an .onnx file, not a {type(model).__name__}."
        )
    elif options:
        raise BadValueError(f"{min(options)!r} is not an option for an MLX model.")
    else:
        make, usual = partial(MlxModel, model, compile, config), MlxModel.providers(config)
    reasons = ""
    for provider in (
        usual if providers is None else [providers] if isinstance(providers, str) else providers
    ):
        label = str(provider[0] if isinstance(provider, tuple) else provider)
        try:
            if config.execution_mode == "gpu_only" and label.lower().startswith("cpu"):
                raise BadValueError("execution_mode is gpu_only.")
            return make(provider)
        except Exception as error:
            reasons += f"\n  {label}: {error}"
    raise LoadError(
        f"No provider could load {name!r}.{reasons or ' The list of providers is empty.'}"
    )
