"""Random programs against a NumPy model of what should be alive and what it should hold."""

import gc
from dataclasses import dataclass

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import pyarray as pa

pytestmark = pytest.mark.native


@dataclass(eq=False)
class Twin:
    array: mx.array
    value: np.ndarray | None
    depth: int
    tracked: bool = True
    pins: int = 0
    view: np.ndarray | None = None


picks = st.integers(0, 100)
needs_arrays = precondition(lambda self: self.twins)


class Lifetimes(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.twins, self.scopes = [], []

    def pick(self, index):
        return self.twins[index % len(self.twins)]

    def add(self, array, value, tracked=True):
        self.twins.append(Twin(array, value, len(self.scopes), tracked))

    def expect_freed(self, twins, untracked):
        for twin in twins:
            if (twin.tracked or untracked) and not twin.pins and twin.view is None:
                twin.value = None

    @rule(seed=st.integers(-9, 9), tracked=st.booleans())
    def make(self, seed, tracked):
        value = np.arange(4, dtype=np.int32) + seed
        self.add(pa.Array(value) if tracked else mx.array(value), value, tracked)

    @needs_arrays
    @rule(i=picks, j=picks, evaluate=st.booleans())
    def compute(self, i, j, evaluate):
        a, b = self.pick(i), self.pick(j)
        if a.value is None or b.value is None:
            with pytest.raises(pa.FreedArrayError):
                a.array - b.array
        else:
            self.add(a.array - b.array, a.value - b.value, a.tracked or b.tracked)
            mx.eval(self.twins[-1].array if evaluate else None)

    @needs_arrays
    @rule(i=picks)
    def slice_or_clone(self, i):
        if (a := self.pick(i)).value is not None:
            self.add(a.array[::-1], a.value[::-1], a.tracked)
            if a.tracked:
                self.add(a.array.clone(), a.value)

    @needs_arrays
    @rule(i=picks)
    def toggle_view(self, i):
        if (a := self.pick(i)).value is not None:
            a.view = np.asarray(a.array) if a.view is None else None

    @needs_arrays
    @rule(i=picks)
    def pin(self, i):
        pa.pin(self.pick(i).array)
        self.pick(i).pins += 1

    @needs_arrays
    @rule(i=picks)
    def unpin(self, i):
        if (a := self.pick(i)).pins:
            pa.unpin(a.array)
            a.pins -= 1
        else:
            with pytest.raises(pa.PinError):
                pa.unpin(a.array)

    @needs_arrays
    @rule(i=picks, seed=st.integers(-9, 9))
    def set(self, i, seed):
        a, value = self.pick(i), np.full(4, seed, np.int32)
        if a.tracked and a.view is None:
            a.array.set(value)
            a.value = value
        elif a.tracked:
            with pytest.raises(pa.PyArrayError):
                a.array.set(value)

    @rule(untracked=st.booleans())
    def open_scope(self, untracked):
        self.scopes.append((pa.scope(include_untracked=untracked).__enter__(), untracked))

    @precondition(lambda self: self.scopes)
    @rule(keep=st.sets(picks, max_size=2))
    def close_scope(self, keep):
        scope, untracked = self.scopes.pop()
        kept = [self.pick(i) for i in keep if self.twins]
        scope.keep(*(twin.array for twin in kept))
        scope.__exit__(None, None, None)
        inside = [twin for twin in self.twins if twin.depth > len(self.scopes)]
        self.expect_freed([twin for twin in inside if twin not in kept], untracked)
        for twin in inside:
            twin.depth -= 1

    @rule(untracked=st.booleans())
    def sweep(self, untracked):
        pa.sweep(include_untracked=untracked)
        self.expect_freed(self.twins, untracked)

    @rule()
    def collect(self):
        gc.collect(1)

    @invariant()
    def arrays_match_the_model(self):
        for twin in self.twins:
            assert getattr(twin.array, "valid", True) == (twin.value is not None)
            assert getattr(twin.array, "pins", twin.pins) == twin.pins
            assert twin.view is None or twin.view.tolist() == twin.value.tolist()

    def teardown(self):
        # Values are read only here, so that pending graphs live through the program.
        try:
            for twin in self.twins:
                assert twin.value is None or twin.array.tolist() == twin.value.tolist()
        finally:
            self.twins.clear()
            while self.scopes:
                self.scopes.pop()[0].__exit__(None, None, None)


TestLifetimes = Lifetimes.TestCase
TestLifetimes.settings = settings(
    derandomize=True, deadline=None, database=None, max_examples=60, stateful_step_count=40
)
