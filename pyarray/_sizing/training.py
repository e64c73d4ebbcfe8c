"""What a step of `mlx_lm.lora` needs, with that command's default settings."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
from mlx import optimizers
from mlx.nn.utils import value_and_grad

from pyarray._base.errors import BadValueError
from pyarray._model import loader
from pyarray._model.interface import Kind
from pyarray._peaks.estimate import estimate
from pyarray._peaks.lowest import with_spare
from pyarray._records.peak import Estimate

from . import loops
from .answer import Need
from .building import arrays_in, handles, mlx_lm
from .laziness import lazily

# The trainer pads its texts to a multiple of this, and one more token.
_PADDING = 32
_FEW_TOKENS = 2

Arrays = list[mx.array]


def defaults() -> dict[str, Any]:
    return dict(mlx_lm("lora").CONFIG_DEFAULTS)


class Training:
    """Estimates steps of LoRA training. Making one adds adapters to the model."""

    def __init__(self, model: Any, layers: int | None) -> None:
        """Add the adapters. As for `mlx_lm.lora --num-layers`, -1 means all the layers."""
        self._model, settings, most = model, defaults(), len(model.layers)
        if layers and layers > most:
            raise BadValueError(f"--num-layers is {layers:,}, but the model has only {most:,}.")
        self.layers = most if layers == -1 else layers or min(settings["num_layers"], most)
        model.freeze()
        mlx_lm("tuner.utils").linear_to_lora_layers(model, self.layers, settings["lora_parameters"])
        self._parameters = model.train().parameters()
        self._short = loops.short_length(self._nodes_for)
        self._estimated = functools.cache(self._estimate)
        self._highs_of_one = functools.cache(self._find_highs_of_one)

    def need(self, tokens: int, batch_size: int, *, fit: bool) -> Need:
        """Return the memory that a step needs, and with `fit` the lowest budget for it."""
        padded = 1 - tokens // -_PADDING * _PADDING
        inputs = min(padded, max(tokens, defaults()["max_seq_length"])) - 1
        if self._short and not loops.is_affordable(inputs, self._short):
            return self._extrapolated(inputs, batch_size, self._short)
        plain = self._estimated(inputs, batch_size, False)
        need = Need(plain.bytes, 0, plain.unknown, plain.too_large)
        if fit and not plain.too_large:
            lowest = self._estimated(inputs, batch_size, True).bytes
            need.fit_bytes = with_spare(lowest)
        return need

    def _nodes_for(self, tokens: int) -> int:
        replay = loader.load()
        with lazily(arrays_in(self._parameters)):
            graph = replay.read([self._model(mx.zeros((1, tokens), mx.int32))])
        return replay.count_nodes(graph) if graph else 0

    def _extrapolated(self, tokens: int, batch_size: int, short: int) -> Need:
        """Return a step's memory, extrapolated from short texts.

        The curve is quadratic, since the gradient of each token's slice is as large as the whole
        text.
        """
        one = loops.extrapolated(self._highs_of_one, short, tokens, degree=2)
        plain = self._estimated(_FEW_TOKENS, 1, False)
        peak = one + (batch_size - 1) * (one - plain.resident_bytes)
        return Need(peak, 0, plain.unknown, extrapolated=True)

    def _find_highs_of_one(self, tokens: int) -> dict[Kind, int]:
        replay = loader.load()
        with self._step(tokens, 1) as (results, before):
            graph = replay.read([], resident=before, stages=[results])
        return dict(replay.stages(graph)[0]["highs"]) if graph else {}

    def _estimate(self, tokens: int, batch_size: int, fit: bool) -> Estimate:
        with self._step(tokens, batch_size) as (results, before):
            return estimate(results, resident=before, fit=fit)

    @contextmanager
    def _step(self, tokens: int, batch_size: int) -> Iterator[tuple[Arrays, Arrays]]:
        """Yield a training step's pending results, and the state that was there before it.

        The first step of a real run has yet to make some of that state.
        """
        model, optimizer = self._model, optimizers.Adam(defaults()["learning_rate"])
        optimizer.init(model.trainable_parameters())
        state = [model.state, optimizer.state]
        gradients_of = value_and_grad(model, mlx_lm("tuner.trainer").default_loss)

        def step(texts: mx.array, lengths: mx.array) -> object:
            loss, gradients = gradients_of(model, texts, lengths)
            optimizer.update(model, gradients)
            return loss

        batch = [mx.zeros((batch_size, width), mx.int32) for width in (tokens + 1, 2)]
        before = arrays_in([state, batch])
        try:
            with lazily(before):
                loss = mx.compile(step, inputs=state, outputs=state)(*batch)
            yield handles([state, loss]), before
        finally:
            model.update(self._parameters)
