"""Assemble all-MiniLM-L6-v2 as an ONNX graph from its safetensors, serve it, and check it.

Needs the `examples` and `onnx` extras, and downloads 180 MB on its first run.
"""

import json
import tempfile
from pathlib import Path

import mlx.core as mx
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from pyarray.onnx import GraphWriter
from pyarray.runtime import Runtime

MODEL, INDEPENDENT_EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
INPUTS = ("input_ids", "attention_mask", "token_type_ids")
SENTENCES = [
    "Hello.",
    "The cat sat on the mat.",
    "A server that keeps one cache for each request will run out of memory sooner or later.",
    "Rain had fallen on the harbour since morning, and the ferry was late again. " * 6,
]


class Bert:
    """Each method adds a part of the model to the graph, and returns its result."""

    def __init__(self, graph: GraphWriter) -> None:
        self.graph, self.node, self.constant = graph, graph.node, graph.constant
        self.config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
        self.weights = mx.load(hf_hub_download(MODEL, "model.safetensors"))  # Reads nothing yet.

    def weight(self, name: str) -> str:
        return self.graph.weight(name, self.weights[name], free=True)

    def linear(self, x: str, name: str) -> str:
        transposed = self.graph.weight(f"{name}.weight", self.weights.pop(f"{name}.weight").T)
        return self.node("Add", [self.node("MatMul", [x, transposed]), self.weight(f"{name}.bias")])

    def add_and_norm(self, x: str, y: str, name: str) -> str:
        scale, bias = (self.weight(f"{name}.LayerNorm.{part}") for part in ("weight", "bias"))
        inputs = [self.node("Add", [x, y]), scale, bias]
        return self.node("LayerNormalization", inputs, epsilon=self.config["layer_norm_eps"])

    def embed(self, ids: str, types: str) -> str:
        length = self.node("Squeeze", [self.node("Shape", [ids], start=1)])
        positions = self.node("Range", [self.constant(0), length, self.constant(1)])
        words, kinds, places = (
            self.node("Gather", [self.weight(f"embeddings.{table}_embeddings.weight"), indices])
            for table, indices in (("word", ids), ("token_type", types), ("position", positions))
        )
        return self.add_and_norm(self.node("Add", [words, kinds]), places, "embeddings")

    def attend(self, x: str, mask: str, name: str) -> str:
        heads, width = self.config["num_attention_heads"], self.config["hidden_size"]

        def split(part: str, order: list[int]) -> str:
            shape = self.constant([0, 0, heads, width // heads])
            each = self.node("Reshape", [self.linear(x, f"{name}.self.{part}"), shape])
            return self.node("Transpose", [each], perm=order)

        scores = self.node("MatMul", [split("query", [0, 2, 1, 3]), split("key", [0, 2, 3, 1])])
        scores = self.node("Mul", [scores, self.constant((width // heads) ** -0.5)])
        shares = self.node("Softmax", [self.node("Add", [scores, mask])], axis=-1)
        mixed = self.node("MatMul", [shares, split("value", [0, 2, 1, 3])])
        mixed = self.node("Transpose", [mixed], perm=[0, 2, 1, 3])
        mixed = self.node("Reshape", [mixed, self.constant([0, 0, width])])
        return self.add_and_norm(x, self.linear(mixed, f"{name}.output.dense"), f"{name}.output")

    def feed_forward(self, x: str, name: str) -> str:
        wide = self.linear(x, f"{name}.intermediate.dense")
        gate = self.node("Erf", [self.node("Div", [wide, self.constant(2**0.5)])])
        gelu = self.node("Mul", [wide, self.node("Add", [gate, self.constant(1.0)])])
        gelu = self.node("Mul", [gelu, self.constant(0.5)])
        return self.add_and_norm(x, self.linear(gelu, f"{name}.output.dense"), f"{name}.output")

    def assemble(self) -> None:
        ids, real, types = (self.graph.input(n, mx.int64, ("batch", "tokens")) for n in INPUTS)
        real = self.node(
            "Unsqueeze", [self.node("Cast", [real], to=mx.bool_), self.constant([1, 2])]
        )
        mask = self.node("Where", [real, self.constant(0.0), self.constant(-1e30)])
        x = self.embed(ids, types)
        for layer in range(self.config["num_hidden_layers"]):
            x = self.attend(x, mask, f"encoder.layer.{layer}.attention")
            x = self.feed_forward(x, f"encoder.layer.{layer}")
        shape = ("batch", "tokens", self.config["hidden_size"])
        self.graph.output("last_hidden_state", x, mx.float32, shape)


def export(path: Path) -> None:
    with GraphWriter(path) as graph:
        Bert(graph).assemble()


def tokenize(sentences: list[str]) -> dict[str, np.ndarray]:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    rows = [
        (row.ids, row.attention_mask, row.type_ids) for row in tokenizer.encode_batch(sentences)
    ]
    return dict(zip(INPUTS, np.array(rows, np.int64).transpose(1, 0, 2), strict=True))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Runtime() as runtime:
        export(path := Path(folder, "model.onnx"))
        size = Path(f"{path}.data").stat().st_size
        print(
            f"Wrote {size / 2**20:.1f} MiB with a peak of {mx.get_peak_memory() / 2**20:.1f} MiB."
        )
        ours = runtime.load("ours", path)
        theirs = runtime.load("theirs", hf_hub_download(INDEPENDENT_EXPORT, "onnx/model.onnx"))
        for inputs in map(tokenize, [*([sentence] for sentence in SENTENCES), SENTENCES]):
            a, b = (session.run(inputs).outputs["last_hidden_state"] for session in (ours, theirs))
            print(f"{a.shape[0]} x {a.shape[1]:3} tokens differ by at most {abs(a - b).max():.1e}")


if __name__ == "__main__":
    main()
