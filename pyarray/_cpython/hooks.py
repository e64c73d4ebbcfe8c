"""A callback at each line and return, beside any debugger or coverage run that is active."""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from pyarray._base.sources import is_worth_tracing

from .frames import stack

Event = Callable[[FrameType, bool], None]
"""Takes the frame, and whether it is returning or yielding."""

if sys.version_info >= (3, 12):

    class Hooks:
        """Through `sys.monitoring`, which covers every thread."""

        def __init__(self, event: Event) -> None:
            self.on = False
            self._event = event
            # The other ids are reserved for debuggers, coverage, profilers and optimizers.
            self._tool = next((i for i in (4, 3) if not sys.monitoring.get_tool(i)), None)
            events = sys.monitoring.events
            self._callbacks = {
                # A lambda has no line event.
                events.PY_START: lambda *_: self._call(False, sys.monitoring.DISABLE),
                events.LINE: lambda *_: self._call(False, sys.monitoring.DISABLE),
                events.PY_RETURN: lambda *_: self._call(True, sys.monitoring.DISABLE),
                events.PY_YIELD: lambda *_: self._call(True, sys.monitoring.DISABLE),
                events.PY_UNWIND: lambda *_: self._call(True, None),
            }
            if self._tool:
                sys.monitoring.use_tool_id(self._tool, "pyarray")
                for kind, callback in self._callbacks.items():
                    sys.monitoring.register_callback(self._tool, kind, callback)

        def _call(self, leaving: bool, never_again: object) -> object:
            if not is_worth_tracing(frame := sys._getframe(2)):
                return never_again
            if self.on:
                self._event(frame, leaving)
            return None

        def resume(self) -> None:
            if self._tool:
                self.on = True
                sys.monitoring.set_events(self._tool, sum(self._callbacks))

        def pause(self) -> None:
            self.on = False
            if self._tool:
                sys.monitoring.set_events(self._tool, 0)

        def close(self) -> None:
            self.pause()
            if self._tool:
                for kind in self._callbacks:
                    sys.monitoring.register_callback(self._tool, kind, None)
                sys.monitoring.free_tool_id(self._tool)
            self._tool = None

else:

    class Hooks:
        """Through `sys.settrace`, in this thread and new ones. Earlier tracers get every event."""

        def __init__(self, event: Event) -> None:
            self.on = False
            self._event = event
            self._owner = threading.get_ident()
            self._earlier: Any = sys.gettrace()
            self._earlier_for_threads: Any = threading.gettrace()
            self._hook: Any = self._entered
            threading.settrace(self._thread_started)

        def _thread_started(self, frame: FrameType, event: str, arg: Any) -> Any:
            # Such a tracer may replace itself at its first event, so leave the thread to it.
            sys.settrace(self._earlier_for_threads or self._hook)
            return (self._earlier_for_threads or self._hook)(frame, event, arg)

        def _entered(self, frame: FrameType, event: str, arg: Any) -> Any:
            theirs = None
            if self._earlier and threading.get_ident() == self._owner:
                theirs = self._earlier(frame, event, arg)
                sys.settrace(self._hook)  # Coverage puts itself back at every call.
            # A thread's frame may outlast a pause, and cannot be reached when that ends.
            wanted = self.on or threading.get_ident() != self._owner
            return _Local(self, theirs) if wanted and is_worth_tracing(frame) else theirs

        def resume(self) -> None:
            self.on = True
            # A debugger that the program has started since then is left alone.
            if threading.get_ident() == self._owner and sys.gettrace() is self._earlier:
                for frame in stack(sys._getframe(1)):
                    if is_worth_tracing(frame) and type(frame.f_trace) is not _Local:
                        frame.f_trace = _Local(self, frame.f_trace)
                sys.settrace(self._hook)

        def pause(self) -> None:
            self.on = False
            if sys.gettrace() is self._hook and threading.get_ident() == self._owner:
                sys.settrace(self._earlier)
                for frame in stack(sys._getframe(1)):
                    if isinstance(local := frame.f_trace, _Local) and local.hooks is self:
                        frame.f_trace = local.theirs

        def close(self) -> None:
            self.pause()
            if threading.gettrace() == self._thread_started:
                threading.settrace(self._earlier_for_threads)

    class _Local:
        def __init__(self, hooks: Hooks, theirs: Any) -> None:
            self.hooks, self.theirs = hooks, theirs

        def __call__(self, frame: FrameType, event: str, arg: Any) -> Any:
            if self.theirs:
                self.theirs = self.theirs(frame, event, arg) or self.theirs
            if self.hooks.on and event != "exception":
                self.hooks._event(frame, event == "return")
            # Returning None keeps whatever tracer the frame has now.
            return None if frame.f_trace is self or not self.hooks.on else self
