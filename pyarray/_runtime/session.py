"""One loaded model, its retained inputs and its runs."""

import threading
import time
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from pyarray._base import events
from pyarray._base.errors import BadTypeError, BadValueError, InUseError
from pyarray._lifetime.pins import pin
from pyarray._lifetime.result import SweepResult

from .mlx_model import MlxModel, refuse_unknown
from .onnx_model import OnnxModel
from .results import Pending, Result, Timings
from .worker import Worker, without_frames


class _Inputs(dict[str, Any]):
    """A set of retained inputs. Unlike a plain dict, it is not kept alive by its pin."""


class Session:
    """A loaded model, as `Runtime.load` returns it."""

    def __init__(
        self, name: str, model: MlxModel | OnnxModel, seconds: float, worker: Worker
    ) -> None:
        self.name, self.provider, self.load_seconds = name, model.provider, seconds
        self.input_names, self.output_names = model.input_names, model.output_names
        self._model, self._worker = [model], worker
        self._retained: dict[Hashable, _Inputs] = {}
        self._lock, self._open = threading.RLock(), True

    def __repr__(self) -> str:
        state = "" if self._open else ", disposed"
        return f"<Session {self.name!r} on {self.provider}{state}>"

    def retain(self, key: Hashable, inputs: Mapping[str, Any]) -> None:
        """Keep inputs for runs that name `key`. Runs already queued keep the ones before."""
        owned = self._own(inputs)
        with self._lock:
            self._loaded()
            self._retained[key] = owned

    def release(self, key: Hashable) -> None:
        """Drop the inputs retained under `key`, once the runs already queued have used them."""
        with self._lock:
            self._kept(key)
            del self._retained[key]

    def run(
        self,
        inputs: Mapping[str, Any],
        retained: Hashable | None = None,
        outputs: Iterable[str] | None = None,
        tag: object = None,
    ) -> Result:
        """Queue a run as `submit` does, and wait for its result."""
        self._worker.refuse_own_thread("wait for a run")
        return self.submit(inputs, retained, outputs, tag).result()

    def submit(
        self,
        inputs: Mapping[str, Any],
        retained: Hashable | None = None,
        outputs: Iterable[str] | None = None,
        tag: object = None,
        *,
        timeout: float | None = None,
    ) -> Pending:
        """Queue a run, and return a `Future` that can also be awaited.

        While the queue is full this waits, for at most `timeout` seconds if that is given.
        """
        start, future = time.perf_counter(), Pending()
        wanted = None if outputs is None else [outputs] if isinstance(outputs, str) else [*outputs]
        if wanted == []:
            raise BadValueError("outputs is empty. Name some, or pass None for all.")
        owned = _Inputs()
        self._worker.take_room(timeout)
        try:
            owned = self._own(inputs)
            if wanted and self._loaded().checks_outputs:
                refuse_unknown("output", wanted, self.output_names)
            with self._lock:
                self._complete(owned, retained)
                self._worker.announce(self.name, "queued", tag)
                self._worker.pool.submit(self._work, future, owned, wanted, tag, start)
        except BaseException:
            self._worker.room.release()
            owned.clear()  # The traceback holds this frame.
            raise
        return future

    def _loaded(self) -> MlxModel | OnnxModel:
        with self._lock:
            if not self._open:
                raise InUseError(f"Session {self.name!r} was disposed. Load the model again.")
            return self._model[0]

    def _kept(self, key: Hashable) -> _Inputs:
        self._loaded()
        refuse_unknown("retained key", [key], list(self._retained))
        return self._retained[key]

    def _own(self, inputs: Mapping[str, Any]) -> _Inputs:
        model = self._loaded()
        if not isinstance(inputs, Mapping):
            raise BadTypeError(
                f"inputs must be a dict by name, not a {type(inputs).__name__}. The model takes: "
                f"{', '.join(model.input_names)}."
            )
        if not model.takes_any:
            refuse_unknown("input", inputs, model.input_names)
        owned = _Inputs()
        if isinstance(model, MlxModel):  # The caller may be in a scope, or sweep before the run.
            pin(owned)
        for name, value in inputs.items():
            try:
                owned[name] = model.own(name, value)
            except Exception as error:
                owned.clear()
                error.add_note(f"This is about input {name!r}.")
                raise
        return owned

    def _complete(self, owned: _Inputs, key: Hashable | None) -> None:
        kept = {} if key is None else self._kept(key)
        if both := [name for name in owned if name in kept]:
            raise BadValueError(f"Input {both[0]!r} is both given and retained. Drop one.")
        if missing := [n for n in self._loaded().required if n not in owned and n not in kept]:
            raise BadValueError(
                f"Input {missing[0]!r} is missing. Give it, or name the key that retains it."
            )
        owned.update(kept)

    def _work(
        self, future: Pending, inputs: _Inputs, wanted: list[str] | None, tag: object, start: float
    ) -> None:
        outcome: Result | BaseException | None = None
        if future.set_running_or_notify_cancel():
            try:
                outcome = self._compute(inputs, wanted, tag, start)
            except BaseException as error:
                outcome = without_frames(error)
        inputs.clear()
        self._worker.room.release()
        self._worker.announce(
            self.name, "complete" if isinstance(outcome, Result) else "failed", tag
        )
        if isinstance(outcome, Result):
            future.set_result(outcome)
        elif outcome is not None:
            future.set_exception(outcome)

    def _compute(
        self, inputs: _Inputs, wanted: list[str] | None, tag: object, start: float
    ) -> Result:
        model, endings = self._model[0], events.begin("run", self.name)
        self._worker.announce(self.name, "running", tag)
        began = time.perf_counter()
        found = model.infer(inputs, wanted)
        inference, self.output_names = time.perf_counter() - began, model.output_names
        self._worker.announce(self.name, "reading", tag)
        began = time.perf_counter()
        outputs = model.read(found)
        end = time.perf_counter()
        timings = Timings(inference, end - began, end - start)
        events.end(endings, SweepResult(), dict(timings))
        return Result(outputs, timings, tag)

    def _dispose(self) -> None:
        with self._lock:
            self._open = False
            self._retained.clear()
        self._worker.announce(self.name, "disposing")
        try:
            cleared = self._worker.pool.submit(self._model.clear)
        except RuntimeError:  # Python is exiting, and has let the worker finish.
            self._model.clear()
        else:
            cleared.result()
        self._worker.announce(self.name, "disposed")
