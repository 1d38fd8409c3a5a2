"""Notes each step from one line to the next, as coverage.py does to measure branches.

No line can be passed over for having been seen, so this is on only where the project has a floor
on its branch coverage. An arc that leaves its code ends at minus that code's first line.
"""

from __future__ import annotations

import sys
from opcode import opmap

from _fastci.runtime import child_env
from _fastci.trace import loop_exits, tracing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, FrameType
    from typing import Any

    from _fastci.trace.recorder import Recorder

_is_on = False


def start(recorder: Recorder, in_children: bool) -> None:
    global _is_on
    if _is_on:
        return
    _is_on = True
    if in_children:
        child_env.export("FASTCI_ARCS", "1")

    def step(frame: FrameType, start: int, end: int) -> None:
        if start and (in_children or not recorder.is_child):
            recorder.take_arc(frame, start, end)

    _monitor(recorder, step) if hasattr(sys, "monitoring") else _trace(recorder, step)


def _monitor(recorder: Recorder, step: Callable[[FrameType, int, int], None]) -> None:
    monitoring: Any = vars(sys)["monitoring"]
    events, tool = monitoring.events, tracing.take_tool_id()
    last_lines: dict[int, int] = {}  # by frame, which must not be kept alive

    def on_start(code: CodeType, _offset: int) -> object:
        if recorder.unit_of(code):
            needed = events.LINE | events.PY_RETURN | further_events(code)
            monitoring.set_local_events(tool, code, needed)
        return monitoring.DISABLE

    def on_line(_code: CodeType, line: int, depth: int = 1) -> None:
        frame = sys._getframe(depth)
        step(frame, last_lines.get(id(frame), 0), line)
        last_lines[id(frame)] = line

    def on_exit(code: CodeType, _offset: int, _value: object) -> None:
        frame = sys._getframe(1)
        if (last := last_lines.pop(id(frame), 0)) and not _is_suspended(frame):
            step(frame, last, -code.co_firstlineno)

    def on_error(_code: CodeType, _offset: int, _error: object) -> None:
        """From Python 3.14 on, coverage.py takes no exception for a way out."""
        last_lines.pop(id(sys._getframe(1)), 0)

    further_events = loop_exits.watch(tool, lambda code, line: on_line(code, line, depth=3))
    monitoring.register_callback(tool, events.PY_START, on_start)
    monitoring.register_callback(tool, events.LINE, on_line)
    monitoring.register_callback(tool, events.PY_RETURN, on_exit)
    on_unwind = on_error if sys.version_info >= (3, 14) else on_exit
    monitoring.register_callback(tool, events.PY_UNWIND, on_unwind)
    monitoring.set_events(tool, events.PY_START | events.PY_UNWIND)


def _trace(recorder: Recorder, step: Callable[[FrameType, int, int], None]) -> None:
    def on_call(trace_call: Any, frame: FrameType, event: str, argument: object) -> Any:
        trace_line, code = trace_call(frame, event, argument), frame.f_code
        if not recorder.unit_of(code):
            return trace_line
        is_resumed = frame.f_trace is not None
        last = frame.f_lineno if is_resumed else 0

        def on_line(frame: FrameType, event: str, argument: object) -> Any:
            nonlocal last, trace_line
            if event == "line":
                step(frame, last, last := frame.f_lineno)
            elif event == "return" and not _is_suspended(frame):
                step(frame, last, -code.co_firstlineno)
            trace_line = trace_line and trace_line(frame, event, argument)
            return on_line

        return on_line

    tracing.wrap_tracer(on_call)


def _is_suspended(frame: FrameType) -> bool:
    """At a `yield` or an `await`, where coverage.py counts no exit, not even by an exception."""
    operations = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 4 : 2]
    if "YIELD_FROM" in opmap:  # Python 3.10
        return operations[0] == opmap["YIELD_VALUE"] or opmap["YIELD_FROM"] in operations[1:]
    return opmap["RESUME"] in operations
