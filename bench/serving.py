"""A run through `Runtime` against a direct call of ONNX Runtime, on MiniLM."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import onnxruntime

from examples.export_minilm import SENTENCES, export, tokenize
from pyarray.runtime import Runtime

from .measure import Row, compare, timed

CALLS = 20


def per_call(call: Callable[[], object]) -> Callable[[], float]:
    # The other session's threads spin for a while after its last call.
    run = timed(lambda: [call() for _ in range(CALLS)])
    return lambda: (run(), run())[1] / CALLS


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, Runtime() as runtime:
        export(path := Path(folder, "model.onnx"))
        session = runtime.load("minilm", path, providers=["CPU"])
        direct = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        for inputs in map(tokenize, (SENTENCES, SENTENCES[2:3])):
            size = " x ".join(map(str, inputs["input_ids"].shape))
            ours, theirs = partial(session.run, inputs), partial(direct.run, None, inputs)
            work = f"MiniLM on {size} tokens through `Runtime`, against a direct call"
            yield compare(work, per_call(ours), per_call(theirs), 1.05, 11)
