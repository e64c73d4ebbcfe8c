"""Running an MLX callable.

No scope is around a run, since that would free state that the model builds from its inputs. The
run's own arrays go with their last reference.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from pyarray._arrays import freed
from pyarray._arrays.convert import convert
from pyarray._arrays.live import is_live
from pyarray._arrays.wrappers import evaluate
from pyarray._base.errors import BadTypeError, BadValueError
from pyarray._config import device
from pyarray._config.config import Config
from pyarray._holders.walk import used_by
from pyarray._lifetime.pins import pin
from pyarray._probe.probe import call_on

_DEVICES = {"gpu": mx.Device(mx.gpu), "cpu": mx.Device(mx.cpu)}


def refuse_unknown(kind: str, names: Any, known: Sequence[object]) -> None:
    if unknown := [name for name in names if name not in known]:
        there = ", ".join(map(repr, known)) or "none"
        raise BadValueError(f"There is no {kind} {unknown[0]!r}. There are: {there}.")


def to_numpy(array: mx.array, device: mx.Device | None = None) -> Any:
    """Return a copy of the array in NumPy. A bfloat16 array is widened, since NumPy has none."""
    return np.array(
        array.astype(mx.float32, stream=device) if array.dtype == mx.bfloat16 else array
    )


class MlxModel:
    checks_outputs = False
    output_names: tuple[str, ...] = ()
    """The names of the model's outputs, which are known only once it has run."""

    @staticmethod
    def providers(config: Config) -> list[str]:
        return (
            ["gpu", "cpu"]
            if device.chosen(config.execution_mode).type == mx.gpu
            else ["cpu", "gpu"]
        )

    def __init__(self, model: Any, compile: bool, config: Config, provider: Any) -> None:
        self.provider = str(provider).lower()
        refuse_unknown("MLX provider", [self.provider], list(_DEVICES))
        if self.provider == "gpu" and not device.has_gpu():
            raise BadValueError("MLX sees no GPU.")
        evaluate(list(filter(is_live, used_by(model))))
        pin(self)
        self._model, self._compile = model, compile
        self._traced: Any = None
        self._keeps_traces = config.compile_cache
        self._read_signature(model)

    def _read_signature(self, model: Callable[..., Any]) -> None:
        try:
            found = list(inspect.signature(model).parameters.values())
        except ValueError:  # A compiled function has none.
            found = [inspect.Parameter("inputs", inspect.Parameter.VAR_KEYWORD)]
        named = [p for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self.input_names = tuple(p.name for p in named)
        self.required = [p.name for p in named if p.default is p.empty]
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in found)

    def own(self, name: str, value: Any) -> Any:
        """Return the runtime's own copy of an input, which the caller cannot change afterwards."""
        if isinstance(value, mx.array):
            freed.refuse_freed([value])
            evaluate(value)
            return mx.array.__copy__(value)
        if value is None or isinstance(value, str | int | float):
            return value
        evaluate(array := convert(value, warn=self.provider == "gpu"))
        return array

    def infer(self, inputs: Mapping[str, Any], wanted: Sequence[str] | None) -> dict[str, Any]:
        try:
            return call_on(_DEVICES[self.provider], partial(self._infer, inputs, wanted))
        finally:  # No other thread can wait for this one's work on a GPU.
            mx.synchronize(_DEVICES[self.provider])

    def _infer(self, inputs: Mapping[str, Any], wanted: Sequence[str] | None) -> dict[str, Any]:
        model = self._model
        if self._compile:
            model = self._traced or mx.compile(partial(self._model))
            self._traced = model if self._keeps_traces else None
        # A model may update its arguments in place, and retained ones must stay as they are.
        given = {
            k: mx.array.__copy__(v) if isinstance(v, mx.array) else v for k, v in inputs.items()
        }
        found = model(**given)
        found = found if isinstance(found, Mapping) else {"output": found}
        if wrong := [type(v).__name__ for v in found.values() if not isinstance(v, mx.array)]:
            raise BadTypeError(
                f"The model returned a {wrong[0]}. Return one MLX array, or a dict of them."
            )
        self.output_names = tuple(found)
        refuse_unknown("output", wanted or (), self.output_names)
        evaluate(found := {name: found[name] for name in wanted or found})
        return found

    def read(self, found: Mapping[str, mx.array]) -> dict[str, Any]:
        device = _DEVICES[self.provider]
        outputs = {name: to_numpy(array, device) for name, array in found.items()}
        mx.synchronize(device)
        return outputs
