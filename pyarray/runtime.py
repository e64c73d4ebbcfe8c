"""Named sessions of MLX and ONNX models on one worker thread, with flat memory."""

from pyarray import _api  # noqa: F401  It completes `Array`, and turns telemetry on.
from pyarray._runtime.records import Result, Status
from pyarray._runtime.runtime import Runtime
from pyarray._runtime.session import Session

__all__ = ["Result", "Runtime", "Session", "Status"]
