"""Telling live arrays from freed ones, and listing them."""

import mlx.core as mx

from pyarray._probe import probe
from pyarray._probe.probe import is_array

from . import freed
from .placeholder import Placeholder


def is_live(obj: object) -> bool:
    return is_array(obj) and type(obj) is not Placeholder and type(obj) not in freed.classes


def everything() -> list[mx.array]:
    gone = {Placeholder, *freed.classes}
    return [array for array in probe.instances(mx.array) if type(array) not in gone]
