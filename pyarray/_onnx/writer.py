"""Writing an ONNX graph, with weights that stream to disk."""

import difflib
import itertools
import os
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, Self, overload

import mlx.core as mx
import numpy as np

from pyarray._arrays.convert import DtypeLike, convert
from pyarray._base.errors import BadTypeError, BadValueError
from pyarray._base.text import format_bytes
from pyarray._lifetime import pins, sweep

from . import tensors
from .staging import swap_in
from .tensors import Shape, onnx

_ALIGNMENT = 4096
_MAX_INLINE = 2_000_000_000


class GraphWriter:
    """A `with` block that assembles a graph, checks it, and only then writes it to `path`.

    Weights stream to `path` + `.data`, or with `inline` go into the graph's own file. Each method
    returns the name of the value that it made, for use as a node's input.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, opset: int = 17, inline: bool = False
    ) -> None:
        newest = onnx().defs.onnx_opset_version()
        if type(opset) is not int or not 7 <= opset <= newest:
            raise BadValueError(f"opset must be a whole number from 7 to {newest}, not {opset!r}.")
        self._path, self._opset, self._inline = Path(os.path.realpath(path)), opset, inline
        self._data_name = f"{self._path.name}.data"
        self._model: Any = None
        self._names, self._numbers, self._inline_bytes = set[str](), itertools.count(), 0

    def __enter__(self) -> Self:
        if self._model is not None:
            raise BadValueError("This GraphWriter is already open. Make another for another graph.")
        if self._path.is_dir() or not self._path.parent.is_dir():
            raise BadValueError(
                f"Cannot write {str(self._path)!r}. Name a file in a folder that exists."
            )
        with ExitStack() as cleanup:
            folder = tempfile.TemporaryDirectory(prefix=".pyarray-", dir=self._path.parent)
            (stage := Path(cleanup.enter_context(folder), "new")).mkdir()
            self._file = cleanup.enter_context((stage / self._data_name).open("wb"))
            self._stage, self._cleanup = stage, cleanup.pop_all()
        helper = onnx().helper
        self._model = helper.make_model_gen_version(
            helper.make_graph([], "graph", [], []),
            opset_imports=[helper.make_opsetid("", self._opset)],
            producer_name="pyarray",
        )
        self._names, self._inline_bytes = set(), 0
        return self

    def __exit__(self, kind: object, *exc_info: object) -> None:
        model, self._model = self._model, None
        with self._cleanup:
            if kind is None:
                self._finish(model)

    def _finish(self, model: Any) -> None:
        if not model.graph.output:
            raise BadValueError("The graph has no output. Call output(). Nothing was written.")
        is_empty = not self._file.tell()
        self._file.close()
        if is_empty:
            (self._stage / self._data_name).unlink()
        (draft := self._stage / self._path.name).write_bytes(model.SerializeToString())
        try:
            onnx().checker.check_model(draft, full_check=True)
        except (onnx().checker.ValidationError, onnx().shape_inference.InferenceError) as error:
            raise BadValueError(
                f"The graph is not valid, so nothing was written: {error}"
            ) from None
        swap_in(self._stage, self._path, self._data_name)

    def input(self, name: str, dtype: DtypeLike, shape: Shape) -> str:
        """Add an input to the graph. A size may be a name, such as "batch"."""
        self._graph.input.append(tensors.value_info(self._unused(name), dtype, shape))
        return self._define(name)

    def output(self, name: str, value: str, dtype: DtypeLike, shape: Shape) -> str:
        """Make `value` an output under this name."""
        info = tensors.value_info(self._unused(name), dtype, shape)
        self._graph.node.append(onnx().helper.make_node("Identity", self._known([value]), [name]))
        self._graph.output.append(info)
        return self._define(name)

    @overload
    def node(
        self, op: str, inputs: Iterable[str | None], outputs: Literal[1] = 1, **attributes: Any
    ) -> str: ...
    @overload
    def node(
        self, op: str, inputs: Iterable[str | None], outputs: int, **attributes: Any
    ) -> Any: ...
    def node(
        self, op: str, inputs: Iterable[str | None], outputs: int = 1, **attributes: Any
    ) -> Any:
        """Add an operator, and return its result or a tuple of `outputs` results.

        An input of None is left out.
        """
        graph, schema = self._graph, self._schema(op)
        if type(outputs) is not int or not 1 <= outputs <= min(schema.max_output, 1 << 16):
            raise BadValueError(f"{op} cannot have {outputs!r} results. Give outputs as a count.")
        names = [self._fresh(op) for _ in range(outputs)]
        node = onnx().helper.make_node(op, self._known(inputs), names, names[0])
        node.attribute.extend(_attribute(schema, *pair) for pair in attributes.items())
        graph.node.append(node)
        self._names.update(names)
        return names[0] if outputs == 1 else tuple(names)

    def constant(self, value: Any, dtype: DtypeLike | None = None) -> str:
        """Add a scalar or a small array inside the graph. Python's ints are int64, as in ONNX."""
        array = convert(value, dtype, warn=False)
        if dtype is None and not hasattr(value, "dtype") and array.dtype == mx.int32:
            array = array.astype(mx.int64)
        return self._add_inline(self._fresh("constant"), array)

    def weight(self, name: str, array: mx.array, free: bool = False) -> str:
        """Write the array now, and keep no reference to it. With `free`, then free it."""
        self._unused(name)
        if not isinstance(array, mx.array):
            raise BadTypeError(
                f"Weight {name!r} is a {type(array).__name__}. Make it with pa.Array()."
            )
        if free:
            pins.refuse_pinned([array])
        if self._inline or not array.size:
            self._add_inline(name, array)
        else:
            self._add_external(name, array)
        if free:
            sweep.free(array)
            mx.clear_cache()  # Weights of many sizes would pile up there instead.
        return name

    def _add_inline(self, name: str, array: mx.array) -> str:
        if (total := self._inline_bytes + array.nbytes) > _MAX_INLINE:
            raise BadValueError(
                f"With {name!r} the graph would hold {format_bytes(total)}, past protobuf's limit "
                "of 2 GB. Add it with weight(), and leave inline=True out."
            )
        self._graph.initializer.append(tensors.inline(name, array))
        self._inline_bytes = total
        return self._define(name)

    def _add_external(self, name: str, array: mx.array) -> str:
        graph, tensor, data = self._graph, tensors.header(name, array), tensors.data(array)
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        place = {"location": self._data_name, "offset": self._file.tell(), "length": len(data)}
        self._file.write(data)
        tensor.data_location = tensor.EXTERNAL
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        graph.initializer.append(tensor)
        return self._define(name)

    @property
    def _graph(self) -> Any:
        if self._model is None:
            raise BadValueError("This GraphWriter is not open. Use it inside its `with` block.")
        return self._model.graph

    def _schema(self, op: str) -> Any:
        if not onnx().defs.has(str(op), self._opset):
            known = [
                s.name
                for s in onnx().defs.get_all_schemas()
                if onnx().defs.has(s.name, self._opset)
            ]
            nearest = difflib.get_close_matches(str(op).title(), known, 1, 0)[0]
            raise BadValueError(
                f"Opset {self._opset} has no {op!r}. Did you mean {nearest!r}, or a later opset?"
            )
        return onnx().defs.get_schema(op, self._opset)

    def _unused(self, name: str) -> str:
        if not isinstance(name, str) or not name:
            raise BadTypeError(f"A name is a str that is not empty, not {name!r}.")
        if name in self._names:
            raise BadValueError(f"The name {name!r} is already in the graph. Choose another.")
        return name

    def _define(self, name: str) -> str:
        self._names.add(name)
        return name

    def _fresh(self, kind: str) -> str:
        names = (f"/{kind}_{number}" for number in self._numbers)
        return next(name for name in names if name not in self._names)

    def _known(self, inputs: Iterable[str | None]) -> list[str]:
        given = [inputs] if isinstance(inputs, str) else ["" if v is None else v for v in inputs]
        for value in given:
            if not isinstance(value, str) or (value and value not in self._names):
                what = repr(value) if isinstance(value, str) else f"of type {type(value).__name__}"
                raise BadValueError(
                    f"The input {what} is not in the graph. Pass what input(), weight(), "
                    "constant() or node() returned."
                )
        return given


def _attribute(schema: Any, name: str, value: Any) -> Any:
    if name not in schema.attributes:
        known = ", ".join(schema.attributes) or "none"
        raise BadValueError(f"{schema.name} has no attribute {name!r}. It has: {known}.")
    kind = schema.attributes[name].type
    try:
        if isinstance(value, mx.Dtype):
            value = tensors.element_type(value)
        elif kind.name == "TENSOR":
            value = tensors.inline(name, convert(value, warn=False))
        elif kind.name in ("FLOAT", "FLOATS"):
            value = np.asarray(value, float).tolist()
        return onnx().helper.make_attribute(name, value, attr_type=int(kind.value))
    except (TypeError, ValueError):
        raise BadTypeError(
            f"{schema.name}'s {name} must be {kind.name.lower()}, not {value!r}."
        ) from None
