"""How plain records get rich views without importing the layer that draws them."""

import functools
from typing import Any


@functools.singledispatch
def as_html(obj: object) -> str | None:
    return None


@functools.singledispatch
def as_figure(obj: object) -> Any:
    raise TypeError(f"A {type(obj).__name__} has no chart.")


class Shown:
    __slots__ = ()

    def _repr_html_(self) -> str | None:
        return as_html(self)


class Plotted(Shown):
    def plot(self) -> Any:
        """A Plotly figure. Needs the `plot` extra."""
        return as_figure(self)
