"""Importing what an optional extra provides."""

import importlib
from typing import Any

from .errors import MissingExtraError


def need(module: str, extra: str) -> Any:
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] != package:
            raise
        raise MissingExtraError(
            f'This needs {package}: pip install {package}, or pip install ".[{extra}]" in your '
            "clone of pyarray.",
            name=package,
        ) from None
