"""Named sessions of MLX and ONNX models on one worker thread, with flat memory."""

from pyarray._config import telemetry as _telemetry
from pyarray._runtime.results import Result, Status
from pyarray._runtime.runtime import Runtime
from pyarray._runtime.session import Session

__all__ = ["Result", "Runtime", "Session", "Status"]

_telemetry.listen()
