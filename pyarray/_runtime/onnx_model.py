"""Running an ONNX file in ONNX Runtime."""

from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from pyarray._arrays.convert import convert
from pyarray._arrays.wrappers import evaluate
from pyarray._base.errors import BadValueError
from pyarray._base.extras import need
from pyarray._config.config import Config
from pyarray._cpython import compat

from .mlx_model import refuse_unknown, to_numpy

_SUFFIX = "ExecutionProvider"
# The first calls a remote service, and the second may compute in lower precision.
_ONLY_BY_NAME = ("Azure", "CoreML")
_BFLOAT16, _BFLOAT16_CODE = "tensor(bfloat16)", 16
_NUMPY_NAMES = {"float": "float32", "double": "float64"}


def session_options(config: Config, given: Mapping[str, Any]) -> Any:
    ort = need("onnxruntime", "onnx")
    options = ort.SessionOptions()
    options.intra_op_num_threads = (config.cpu_threads or 0) if config.parallel_fallback else 1
    options.enable_cpu_mem_arena = options.enable_mem_pattern = config.optimization != "size"
    if config.optimization == "debug":
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    known = [name for name, member in vars(type(options)).items() if isinstance(member, property)]
    for name, value in given.items():
        if "." in name:
            options.add_session_config_entry(name, str(value))
        else:
            refuse_unknown("ONNX Runtime option", [name], known)
            setattr(options, name, value)
    return options


class OnnxModel:
    takes_any, checks_outputs = False, True

    @staticmethod
    def providers(config: Config) -> list[str]:
        if config.execution_mode not in ("prefer_gpu", "gpu_only"):
            return ["CPU" + _SUFFIX]
        there = need("onnxruntime", "onnx").get_available_providers()
        return [name for name in there if name.removesuffix(_SUFFIX) not in _ONLY_BY_NAME]

    def __init__(self, path: str, options: Any, provider: Any) -> None:
        self._ort = ort = need("onnxruntime", "onnx")
        name, settings = provider if isinstance(provider, tuple) else (provider, {})
        there = {p.lower().removesuffix(_SUFFIX.lower()): p for p in ort.get_available_providers()}
        if not (full := there.get(str(name).lower().removesuffix(_SUFFIX.lower()))):
            raise BadValueError(f"This ONNX Runtime has only {', '.join(there.values())}.")
        self.provider: str = full
        self.session = ort.InferenceSession(path, options, [(full, settings)], enable_fallback=0)
        if self.session.get_providers()[0] != full:
            raise BadValueError("ONNX Runtime could not start it.")
        inputs, outputs = self.session.get_inputs(), self.session.get_outputs()
        optional = self.session.get_overridable_initializers()
        self.required = [value.name for value in inputs]
        self._types = {value.name: value.type for value in inputs + optional}
        self.input_names = tuple(self._types)
        self.output_names = tuple(value.name for value in outputs)
        self._has_bfloat16 = any(value.type == _BFLOAT16 for value in inputs + outputs)

    def own(self, name: str, value: Any) -> Any:
        """Return a copy of an input in the type that the graph declares.

        Only rounding may change it.
        """
        kind = self._types[name].removeprefix("tensor(").removesuffix(")")
        kind = _NUMPY_NAMES.get(kind, kind)
        if "(" in kind or kind == "string":  # A sequence, a map or text.
            return np.array(value) if kind == "string" else value
        if isinstance(value, np.ndarray) and value.dtype.type.__name__ == kind != "bfloat16":
            return np.array(value, kind)
        evaluate(array := convert(value, kind))
        return np.array(array.view(mx.uint16)) if kind == "bfloat16" else to_numpy(array)

    def infer(self, inputs: Mapping[str, Any], wanted: Sequence[str] | None) -> dict[str, Any]:
        names = list(wanted or self.output_names)
        if not self._has_bfloat16:
            return dict(zip(names, self.session.run(names, dict(inputs)), strict=True))
        # NumPy has no such type, so these go in and out as ONNX Runtime's own values.
        value = self._ort.OrtValue
        values = {
            name: value.ortvalue_from_numpy_with_onnx_type(array, _BFLOAT16_CODE)
            if self._types[name] == _BFLOAT16
            else value.ortvalue_from_numpy(array)
            for name, array in inputs.items()
        }
        return dict(zip(names, self.session.run_with_ort_values(names, values), strict=True))

    def read(self, found: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._owned(value) for name, value in found.items()}

    def _owned(self, value: Any) -> Any:
        if self._has_bfloat16 and value.data_type() == _BFLOAT16:
            data = compat.bytes_at(value.data_ptr(), value.tensor_size_in_bytes())
            # A bfloat16 is the upper half of a float32.
            wide = np.frombuffer(data, np.uint16).astype(np.uint32) << 16
            return wide.view(np.float32).reshape(value.shape()).copy()
        value = value.numpy() if self._has_bfloat16 else value
        return np.require(value, requirements="O") if isinstance(value, np.ndarray) else value
