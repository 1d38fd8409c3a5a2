"""Notes code that is read instead of run: by torch.compile, TorchScript or `inspect`."""

from __future__ import annotations

import sys
from types import CodeType, FrameType

from _fastci.runtime.import_hooks import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from _fastci.trace.recorder import Recorder

_TOOLS = ("_pytest", "pluggy", "pytest", "_fastci.reduce.knobs")


def start(recorder: Recorder) -> None:
    if not recorder.is_for_coverage:
        after_import("inspect", lambda module: _watch_inspect(recorder, module))
        after_import("typing", lambda module: _watch_hints(recorder, module))
    after_import("torch._dynamo", lambda module: _watch_dynamo(recorder, module))


def _watch_inspect(recorder: Recorder, inspect: Any) -> None:
    original = inspect.getsourcelines

    def getsourcelines(object: Any) -> Any:
        lines, first = original(object)
        path = recorder.paths.relative(inspect.getfile(inspect.unwrap(object)))
        if path:
            recorder.note("probed", f"<library read> {path}")
            for line in range(first, first + len(lines) + (not first)):
                recorder.note("inspected", path, line)
        return lines, first

    def signature(cls: Any, function: Any, *more: Any, **options: Any) -> Any:
        _note_signature(recorder, function)
        return read_signature(cls, function, *more, **options)

    def getdoc(object: Any) -> Any:
        module = sys.modules.get(str(getattr(object, "__module__", "")))
        file = vars(object if inspect.ismodule(object) else module or sys).get("__file__")
        path = recorder.paths.relative(file) if file else None
        if path and not _is_asked_by_tools(sys._getframe(1)):
            recorder.note("inspected", f"<docstrings> {path}")
        return read_doc(object)

    read_signature, read_doc = inspect._signature_from_function, inspect.getdoc
    inspect.getdoc = getdoc
    inspect.getsourcelines, inspect._signature_from_function = getsourcelines, signature


def _watch_hints(recorder: Recorder, typing: Any) -> None:
    original = typing.get_type_hints

    def get_type_hints(obj: Any, *more: Any, **options: Any) -> Any:
        _note_signature(recorder, obj)
        return original(obj, *more, **options)

    typing.get_type_hints = get_type_hints


def _note_signature(recorder: Recorder, function: Any) -> None:
    code = getattr(function, "__code__", None)
    unit = recorder.unit_of(code) if isinstance(code, CodeType) else None
    if not unit or _is_asked_by_tools(asker := _outside_inspect(sys._getframe(2))):
        return
    recorder.note("inspected", unit.path, unit.first)
    if recorder.unit_of(asker.f_code):
        recorder.touch("probed", f"<signatures> {unit.path}", asker)
    else:
        recorder.note("probed", f"<library read> {unit.path}")


def _outside_inspect(frame: FrameType) -> FrameType:
    while frame.f_back and frame.f_globals.get("__name__") == "inspect":
        frame = frame.f_back
    return frame


def _is_asked_by_tools(frame: FrameType) -> bool:
    """pytest reads the signature of every test, fixture and hook, and FastCI looks for knobs."""
    return str(_outside_inspect(frame).f_globals.get("__name__")).startswith(_TOOLS)


def _watch_dynamo(recorder: Recorder, dynamo: Any) -> None:
    translator = dynamo.symbolic_convert.InstructionTranslatorBase
    context = dynamo.eval_frame.OptimizeContext
    translate, reach, set_up = translator.run, translator.starts_line, context.__init__

    def run(self: Any) -> Any:
        if unit := recorder.unit_of(self.f_code):
            for line in {unit.first, *(line for _, _, line in self.f_code.co_lines() if line)}:
                recorder.note("compiled", unit.path, line)
        return translate(self)

    def starts_line(self: Any, lineno: int) -> None:
        """The graph does this line's work, so it is covered, though no tracer will see it."""
        if (unit := recorder.unit_of(self.f_code)) and lineno not in unit.lines:
            recorder.run(unit, lineno)
        reach(self, lineno)

    def on_call() -> Callable[[], None]:
        recorder.note("calls-compiled", "")
        return lambda: None

    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        set_up(self, *arguments, **options)
        self.enter_exit_hooks.append(on_call)

    translator.run, translator.starts_line, context.__init__ = run, starts_line, __init__
