"""Tells the recorder of each call and line: by `sys.monitoring`, or before 3.12 by `settrace`."""

from __future__ import annotations

import atexit
import os
import sys
from _thread import get_ident
from types import CodeType, MethodType

from _fastci.runtime.import_hooks import SLOW_IMPORTS, after_import, around_import
from _fastci.trace import audit, loop_exits
from _fastci.trace.contexts import snapshots
from _fastci.trace.recorder import CALLS_EXAMINED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Mapping
    from types import FrameType, ModuleType
    from typing import Any

    from _fastci.trace.recorder import Recorder, Unit

_CALLS_BETWEEN_CHECKS = 256  # of whether a function has any line left to see

_tracer: Any = None
_resting: Any = None  # the one that new threads and forks get, while this thread has none
_narrow: Callable[[Mapping[str, Collection[int]] | None], bool] | None = None
calls_traced = 0  # by a trace function, whose cost this measures
_untraced_imports: list[ModuleType] = []
_imported: list[tuple[str, dict[str, Any]]] = []  # the project's modules: path and namespace
_main_thread = get_ident()
_on_return: Callable[[Unit, FrameType, object], None] | None = None
_switch_returns: Callable[[bool], object] = bool  # a trace function is told of them anyway
# Called before and after an import of the project's that is not part of another.
around_imports: tuple[Callable[[], None], Callable[[str], None]] | None = None


def start(recorder: Recorder) -> None:
    _monitor(recorder) if hasattr(sys, "monitoring") else _trace(recorder)
    atexit.register(_let_go_of_project)
    if "FASTCI_ARCS" in os.environ:
        from _fastci.trace import arcs

        arcs.start(recorder, in_children=True)


def _let_go_of_project() -> None:
    """The audit hook keeps this module until it is too late for finalizers to do their work."""
    global around_imports
    around_imports = None
    _imported.clear()


def take_tool_id() -> int:
    monitoring: Any = vars(sys)["monitoring"]
    tool = next(number for number in (4, 3, 2) if monitoring.get_tool(number) is None)
    monitoring.use_tool_id(tool, "fastci")
    return tool


def wrap_tracer(wrapper: Callable[[Any, FrameType, str, object], object]) -> None:
    """It is given the trace function, and then that function's arguments."""
    global _tracer
    _tracer = MethodType(wrapper, _tracer)
    _set_tracer(_tracer)


def reclaim() -> bool:
    """Takes back the one trace function from a debugger or the like. True if it had been lost."""
    lost = _tracer is not None and sys.gettrace() is not _tracer
    if lost:
        _set_tracer(_tracer)
    return lost


def narrow(lines: Mapping[str, Collection[int]] | None) -> bool:
    """Traces only the functions that hold these, until the project imports. None is for all.

    False if all is traced, as it is where that costs little.
    """
    return bool(_narrow and _narrow(lines))


def rest() -> None:
    """Traces nothing in this thread, until `narrow` is called or the project imports."""
    global _tracer, _resting
    _tracer, _resting = None, _tracer
    _set_tracer(None)


def _wake() -> None:
    global _tracer, _resting
    if _resting:
        _tracer, _resting = _resting, None
        _set_tracer(_tracer)


def stop() -> None:
    global _tracer, _narrow
    if _tracer:
        _set_tracer(None)
    _tracer = _narrow = None


class paused:
    """For FastCI's own work. `contextlib` would be one more import in every child."""

    def __enter__(self) -> None:
        self._was_on = _tracer is not None and sys.gettrace() is _tracer
        if self._was_on:
            _set_tracer(None)

    def __exit__(self, *_: object) -> None:
        if self._was_on:
            _set_tracer(_tracer)


def take_imported() -> list[tuple[str, dict[str, Any]]]:
    """Those whose import has ended since this was last asked."""
    return [_imported.pop(0) for _ in range(len(_imported))]


def watch_values(recorder: Recorder, is_on: bool) -> None:
    """Of the project's functions, as they return."""
    global _on_return
    _on_return = None
    if is_on:
        from _fastci.reduce.values import Values

        _on_return = Values(recorder).on_return
    _switch_returns(is_on)


def _start_import(recorder: Recorder, frame: FrameType, unit: Unit) -> bool:
    is_import = recorder.start_import(frame, unit)
    if is_import and around_imports and len(recorder.imports) == 1 and get_ident() == _main_thread:
        around_imports[0]()
    return is_import


def _end_import(recorder: Recorder, frame: FrameType) -> None:
    ended = [(each.path, frame.f_globals) for each in recorder.imports if each.frame is frame]
    recorder.end_import(frame)
    _imported.extend(ended)
    if ended and around_imports and not recorder.imports and get_ident() == _main_thread:
        around_imports[1](ended[0][0])


def _note_refusal(recorder: Recorder, error: BaseException) -> None:
    """Of a call for its arguments, which is the only sign of it. A library may have wrapped it."""
    for each in error, error.__context__:
        if type(each) is TypeError and any(type(a) is str and "argument" in a for a in each.args):
            recorder.note("probed", "<refused>")


def _set_tracer(tracer: Any) -> None:
    """Python refuses while another thread does the same, for as long as an audit hook takes."""
    while True:
        try:
            return sys.settrace(tracer)
        except RuntimeError as error:
            if "another trace function is being installed" not in str(error):
                raise


def _monitor(recorder: Recorder) -> None:
    monitoring: Any = vars(sys)["monitoring"]
    events, disable = monitoring.events, monitoring.DISABLE
    tool = take_tool_id()

    def on_start(code: CodeType, _offset: int) -> object:
        unit = recorder.unit_of(code)
        if unit is None or unit.calls >= CALLS_EXAMINED:
            return disable
        frame = sys._getframe(1)
        if not unit.first and _start_import(recorder, frame, unit):
            monitoring.set_local_events(tool, code, events.LINE | events.PY_RETURN)
            return None
        monitoring.set_local_events(tool, code, events.LINE | further_events(code))
        if recorder.is_for_coverage:
            return disable
        recorder.enter(unit, frame)
        return None

    def on_line(code: CodeType, line: int) -> object:
        unit = recorder.unit_of(code)
        assert unit
        if not unit.first and recorder.reach_statement(sys._getframe(1), line):
            return None
        if line not in unit.lines:
            recorder.run(unit, line)
        return disable

    def on_exit(code: CodeType, _offset: int, _value: object) -> None:
        if recorder.imports and code.co_name == "<module>":
            _end_import(recorder, sys._getframe(1))

    def on_return(code: CodeType, _offset: int, value: object) -> object:
        unit = recorder.unit_of(code)
        if unit is None:
            return disable
        if recorder.imports and not unit.first:
            _end_import(recorder, sys._getframe(1))
        elif _on_return:
            _on_return(unit, sys._getframe(1), value)
        return None

    def on_raise(code: CodeType, _offset: int, error: BaseException) -> None:
        if recorder.unit_of(code):
            _note_refusal(recorder, error)

    def switch_returns(is_on: bool) -> None:
        always = events.PY_START | events.PY_UNWIND | events.RAISE * (not recorder.is_for_coverage)
        monitoring.set_events(tool, always | events.PY_RETURN * is_on)

    further_events = loop_exits.watch(tool, on_line)
    global _switch_returns
    _switch_returns = switch_returns
    monitoring.register_callback(tool, events.PY_START, on_start)
    monitoring.register_callback(tool, events.LINE, on_line)
    monitoring.register_callback(tool, events.PY_RETURN, on_return)
    monitoring.register_callback(tool, events.PY_UNWIND, on_exit)
    monitoring.register_callback(tool, events.RAISE, on_raise)
    switch_returns(False)
    recorder.on_reset = monitoring.restart_events


def _trace(recorder: Recorder) -> None:
    global _tracer, _narrow
    # Reading `f_code` calls every audit hook, so most frames are dismissed by their globals.
    library_files: set[str] = set()
    is_narrowed = False

    def on_call(frame: FrameType, _event: str, _argument: object) -> Any:
        global calls_traced
        calls_traced += 1
        file = frame.f_globals.get("__file__")
        if file.__class__ is str and file in library_files:
            return None
        code = frame.f_code
        unit = recorder.unit_of(code)
        if unit and unit.lines and frame.f_trace:  # a generator goes on, which is no call
            return frame.f_trace
        if unit is None:
            if code.co_filename == file or code.co_filename.startswith("<frozen"):
                library_files.add(str(file))
            return None
        if not unit.first and _start_import(recorder, frame, unit):
            return on_statement
        if unit.on_line is None:
            unit.on_line = line_tracer(unit)
        if unit.calls >= CALLS_EXAMINED or recorder.is_for_coverage:
            unit.calls += 1
        else:
            recorder.enter(unit, frame)
            if snapshots and (snapshot := snapshots.pop(id(frame), None)):
                return clearing(snapshot, unit.on_line)
        if unit.exhausted is code and not _on_return:
            return None
        if not unit.calls % _CALLS_BETWEEN_CHECKS and body_of(code) <= unit.lines:
            unit.exhausted = code
        return unit.on_line

    def tracer_of(lines: Mapping[str, Collection[int]]) -> Callable[..., object]:
        other_files, is_sought = set(library_files), dict[object, bool]()

        def on_sought_call(frame: FrameType, event: str, argument: object) -> Any:
            file = frame.f_globals.get("__file__")
            if file.__class__ is str and file in other_files:
                return None
            code = frame.f_code
            unit = recorder.unit_of(code)
            if unit is None or unit.path not in lines:
                if code.co_filename == file:
                    other_files.add(file)
                return None
            if unit not in is_sought:
                body = {code.co_firstlineno, *body_of(code)}
                is_sought[unit] = not body.isdisjoint(lines[unit.path])
            return on_call(frame, event, argument) if is_sought[unit] else None

        return on_sought_call

    def narrow_to(lines: Mapping[str, Collection[int]] | None) -> bool:
        global _tracer, _resting
        nonlocal is_narrowed
        if is_narrowed or lines is not None:
            is_narrowed, _resting = lines is not None, None
            _tracer = on_call if lines is None else tracer_of(lines) if lines else None
            _set_tracer(_tracer)
        return is_narrowed

    def clearing(snapshot: dict[str, object], then: Callable[..., object]) -> Callable[..., object]:
        def on_first_line(frame: FrameType, event: str, argument: object) -> object:
            snapshot.clear()
            return then(frame, event, argument)

        return on_first_line

    def on_statement(frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            recorder.reach_statement(frame, frame.f_lineno)
        elif event == "exception":
            _note_refusal(recorder, argument[1])
        elif event == "return":
            _end_import(recorder, frame)
        return on_statement

    def line_tracer(unit: Unit) -> Callable[..., object]:
        seen = unit.lines

        def on_line(frame: FrameType, event: str, argument: Any) -> Any:
            if frame.f_lineno not in seen:
                recorder.run(unit, frame.f_lineno)
            if event == "line":
                return on_line
            if event == "exception":
                _note_refusal(recorder, argument[1])
            elif _on_return:
                _on_return(unit, frame, argument)
            return on_line

        return on_line

    def untraced(execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        tracer = sys.gettrace()
        was_ours = tracer is _tracer
        if recorder.paths.relative(module.__file__ or "/") is None:  # the project may be one
            _set_tracer(None)
        _untraced_imports.append(module)
        try:
            execute(module)
        finally:
            _untraced_imports.remove(module)
            _set_tracer(_tracer if was_ours else tracer)

    def resume(_event: str, arguments: tuple[Any, ...], _caller: object) -> None:
        """A test or a library that goes untraced may be importing the project."""
        code = arguments[0]
        unit = recorder.unit_of(code) if isinstance(code, CodeType) else None
        if unit and unit.path in recorder.seen:
            recorder.changed_code.append((unit.path, code))
        if unit and (_untraced_imports or is_narrowed):
            narrow_to(None)
            _set_tracer(_tracer)

    def trace_new_threads(threading: ModuleType) -> None:
        """Not by `threading.settrace`, with which a thread dies if its turn is refused."""
        run = threading.Thread._bootstrap_inner

        def run_traced(thread: object) -> None:
            if "torch.autograd" in sys.modules:
                _keep_backward_on_this_thread(sys.modules["torch"])
            _set_tracer(_tracer or _resting)
            run(thread)

        threading.Thread._bootstrap_inner = run_traced

    _tracer, _narrow = on_call, narrow_to
    audit.listen(["exec"], resume)
    os.register_at_fork(after_in_child=_wake)
    for name in SLOW_IMPORTS:
        around_import(name, untraced)
    after_import("threading", trace_new_threads)
    after_import("torch", _keep_backward_on_this_thread)
    _set_tracer(on_call)


def body_of(code: CodeType) -> set[int]:
    return {line for _, _, line in code.co_lines() if line} - {code.co_firstlineno}


def _keep_backward_on_this_thread(torch: Any) -> None:
    """Autograd's threads are not Python's, so they cannot be given a trace function."""
    torch._C._set_multithreading_enabled(False)
