"""`pyarray estimate`: whether a model of mlx-lm fits."""

import argparse
import io
import os
import time
from contextlib import redirect_stdout

from pyarray._base.errors import BadValueError, PyArrayError
from pyarray._base.extras import need
from pyarray._base.text import parse_bytes
from pyarray._sizing.model_folder import NOT_MLX_LM
from pyarray._sizing.sizing import MOST_BATCH, MOST_IN_A_BATCH, MOST_TOKENS, Question, answer

from .output import render, write_aside

# A log gets a line of progress this often. A terminal shows each.
_QUIET_SECONDS = 5
_CLEAR_LINE = "\r\x1b[K"
_LONGEST_CAUSE = 200


def main(options: argparse.Namespace) -> int:
    question, progress = _question(options), _Progress()
    try:
        progress.show("importing mlx-lm")
        with redirect_stdout(io.StringIO()):
            need("mlx_lm", "estimate")
            sizing = answer(question, progress.show)
    except PyArrayError:
        raise
    except Exception as error:  # Uncaught, it would exit as a model that does not fit.
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_CAUSE].rstrip(".")
        way_out = "Try without --kv-bits" if question.kv_bits else "Check the model's files"
        raise BadValueError(
            f"mlx-lm cannot run {question.model}: {cause}. {way_out}, or upgrade mlx-lm. "
            f"{NOT_MLX_LM}"
        ) from None
    finally:
        progress.end()
    print(render(sizing, options.json, kind="estimate"))
    return int(not sizing.fits)


def _question(options: argparse.Namespace) -> Question:
    tokens, batch_size = options.prompt_tokens, options.batch_size
    memory = None if options.memory is None else parse_bytes(options.memory)
    if tokens is not None and not 1 <= tokens <= MOST_TOKENS:
        raise BadValueError(f"--prompt-tokens must be from 1 to {MOST_TOKENS:,}.")
    if batch_size is not None and not 1 <= batch_size <= MOST_BATCH:
        raise BadValueError(f"--batch-size must be from 1 to {MOST_BATCH:,}.")
    if (tokens or 1) * (batch_size or 1) > MOST_IN_A_BATCH:
        raise BadValueError(f"A batch can have at most {MOST_IN_A_BATCH:,} tokens in all.")
    if memory is not None and memory < 1 << 10:
        raise BadValueError(f"--memory is only {memory} bytes. Give a unit too, as in '16 GiB'.")
    if options.lora and options.kv_bits:
        raise BadValueError("Training has no cache to quantize. Leave out --kv-bits or --lora.")
    step, layers = options.prefill_step_size, options.num_layers
    if step is not None and not 1 <= step <= MOST_TOKENS:
        raise BadValueError(f"--prefill-step-size must be from 1 to {MOST_TOKENS:,}.")
    if layers is not None and layers < 1 and layers != -1:
        raise BadValueError("--num-layers must be 1 or more, or -1 for all.")
    if options.lora and step:
        raise BadValueError("Training reads each text at once. Leave out --prefill-step-size.")
    if layers and not options.lora:
        raise BadValueError("--num-layers is how many layers are trained. Add --lora.")
    return Question(
        model=options.model,
        tokens=tokens,
        memory=memory,
        bits=options.bits,
        kv_bits=options.kv_bits,
        batch_size=batch_size,
        lora=options.lora,
        prefill_step=step,
        trained_layers=layers,
    )


class _Progress:
    def __init__(self) -> None:
        self._on_terminal, self._last = os.isatty(2), time.monotonic()

    def show(self, doing: str) -> None:
        if self._on_terminal:
            write_aside(f"{_CLEAR_LINE}pyarray: {doing}\r")
        elif time.monotonic() - self._last > _QUIET_SECONDS:
            self._last = time.monotonic()
            write_aside(f"pyarray: {doing}\n")

    def end(self) -> None:
        if self._on_terminal:
            write_aside(_CLEAR_LINE)
