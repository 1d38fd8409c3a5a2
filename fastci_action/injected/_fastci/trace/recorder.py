"""Books what this process runs and touches to the actor that it is working for.

A fact is noted the first time it is seen for an actor, so a hot loop costs one set look-up a line.
"""

from __future__ import annotations

import json
import os
import sys
from _thread import get_ident

from _fastci.reduce.children import SharedWorkload
from _fastci.runtime import child_env
from _fastci.runtime.paths import ProjectPaths
from _fastci.runtime.real_os import content
from _fastci.trace.contexts import context_of
from _fastci.trace.log import Children, Log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from types import CodeType, FrameType

    Actor = tuple[str, str, int]

SESSION = ("session", "", 0)
FILE = -1  # as in evidence/model.py
# How many calls of a function, for each actor, are examined for their caller. A trace function is
# told of every call anyway, whereas `sys.monitoring` can make the later ones free.
CALLS_EXAMINED = 256 if hasattr(sys, "monitoring") else 65_536
_SCRIPTS = ("__main__", "__mp_main__")

current: Recorder


class Unit:
    """A function, a class body or a module's top level, and what the actor has run of it."""

    __slots__ = ("callers", "calls", "exhausted", "first", "lines", "on_line", "path")

    def __init__(self, path: str, first: int) -> None:
        self.path, self.first = path, first  # 0 for a module
        self.lines: set[int] = set()
        self.callers: set[Unit | None] = set()
        self.calls = 0
        self.on_line: Callable[..., object] | None = None  # the tracer's
        self.exhausted: CodeType | None = None  # called often, and with no line left to see


class _Import:
    """A module of the project whose top level is running."""

    def __init__(self, frame: FrameType, path: str) -> None:
        self.frame, self.path, self.thread = frame, path, get_ident()
        self.line = 0
        self.lines: set[int] = set()


class Recorder:
    log: Log

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.paths = ProjectPaths(
            environment["FASTCI_ROOT"], json.loads(environment["FASTCI_COPIES"])
        )
        self.on_reset: Callable[[], None] = lambda: None
        self.imports: list[_Import] = []
        self._logs = environment["FASTCI_LOGS"]
        # Then a line is noted only once, except during imports and in the files that changed.
        self.is_for_coverage = environment["FASTCI_TRACING"] == "lines"
        self._changed = set(json.loads(content(f"{self._logs}/changed.json") or "[]"))
        self._forked_from: list[str] = []
        self.session = environment.get("FASTCI_SESSION", "")
        self._files: dict[str, tuple[str, dict[tuple[int, str], Unit]] | None] = {}
        self._stale: set[str] = set()
        self._used: set[Unit] = set()
        self._noted_once: set[Unit] = set()
        self.seen: dict[str, set[int]] = {path: set() for path in self._changed}  # by any actor
        self.changed_code: list[tuple[str, CodeType]] = []  # of those files, as it was executed
        self._noted: set[tuple[str, str, int]] = set()
        self._arcs_of_imports: set[tuple[str, str, int]] = set()
        self._facts: list[tuple[object, ...]] = []
        self._overlapped = False
        self._be_child() if self.session else self.lead()
        os.register_at_fork(after_in_child=self._after_fork)

    # Whose work it is

    def lead(self) -> None:
        """Become a process that runs tests, to which the processes below report."""
        if self.session:
            self.log.write({"type": "Work", "actor": SESSION})  # so that the file exists
        own = [*self._forked_from, self.log.name] if self.session else []
        logs = (f"{self.session}/{name}.jsonl" for name in own)
        earlier = [f"../{log}" for log in logs if content(f"{self._logs}/{log}", 0) is not None]
        self.log, self.is_child, self.actor = Log(self._logs), False, SESSION
        if earlier:  # such as the import of plugins
            self.log.write({"type": "Served", "actor": SESSION, "children": earlier})
        self.session = self.log.name
        self._children = Children(f"{self._logs}/{self.session}")
        self.workload = SharedWorkload(self._logs, self.session)
        child_env.export("FASTCI_SESSION", self.session)

    def _be_child(self) -> None:
        self.log, self.is_child = Log(f"{self._logs}/{self.session}"), True
        self.actor = SESSION  # the leader knows for whom this process works
        self.workload = SharedWorkload(self._logs, self.session)

    def _after_fork(self) -> None:
        is_reduced = not self.is_child and self.workload.sizes
        self._forked_from = [*self._forked_from, self.log.name] if self.is_child else []
        self.log.close()
        self._facts.clear()
        self._be_child()
        if is_reduced:
            self.workload.hold()
        self._reset()

    def work_for(self, actor: Actor) -> Actor:
        """Returns the actor until now."""
        self._write()
        self._reset()
        if not self.is_child:
            active = self._children.active_since_last_asked()
            if active:
                self.log.write({"type": "Served", "actor": self.actor, "children": active})
        previous, self.actor = self.actor, actor
        return previous

    def start_import(self, frame: FrameType, unit: Unit) -> bool:
        """False for a script, whose top level is the actor's own work."""
        name = frame.f_globals.get("__name__", "__main__")
        module = sys.modules.get(name)
        if name in _SCRIPTS or getattr(module, "__dict__", 0) is not frame.f_globals:
            return False
        self._write()
        while self._noted_once:
            self._used.add(self._noted_once.pop())
        self._reset()
        parts = unit.path.removesuffix("/__init__.py").split("/")
        self.load(unit.path, "<root> " + "/".join(parts[: -name.count(".") - 1]))
        self.imports.append(_Import(frame, unit.path))
        return True

    def load(self, *paths: str) -> None:
        """It stays in this process, so it counts for the actor even during an import."""
        facts = [("loaded", path, 0) for path in paths]
        self.log.write({"type": "Work", "actor": self.actor, "facts": facts})

    def reach_statement(self, frame: FrameType, line: int) -> bool:
        """False if `frame` is not being imported."""
        for module in reversed(self.imports):
            if module.frame is frame:
                if self._used or self._noted:
                    self._write()
                    self._reset()
                module.line = line
                module.lines.add(line)
                return True
        return False

    def end_import(self, frame: FrameType) -> None:
        for module in self.imports:
            if module.frame is frame:
                self._write()
                self._reset()
                self.imports.remove(module)
                ran = {module.path: list(module.lines)}
                self.log.write({"type": "Work", "actor": ("import", module.path, 0), "ran": ran})
                if self.is_child and module.path == self.workload.module:
                    self.workload.apply_in_child(frame.f_globals)
                return

    # What the work is

    def owns(self, frame: FrameType) -> bool:
        """Whether it runs in a module of the project's, as code given to `eval` there does."""
        return bool(self.paths.relative(frame.f_globals.get("__file__") or "/"))

    def unit_of(self, code: CodeType) -> Unit | None:
        try:
            file = self._files[code.co_filename]
        except KeyError:
            file = self._files[code.co_filename] = self._classify(code.co_filename)
        # Python 3.14 evaluates annotations for whoever first asks, on the line of their `def`.
        if file is None or code.co_name == "__annotate__":
            return None
        key = code.co_firstlineno, code.co_name
        unit = file[1].get(key)
        if unit is None:
            unit = file[1][key] = Unit(file[0], 0 if key[1] == "<module>" else key[0])
        return unit

    def _classify(self, filename: str) -> tuple[str, dict[tuple[int, str], Unit]] | None:
        path = None if filename.startswith("<") else self.paths.relative(filename)
        if not path:
            return None
        if self.paths.is_stale_copy(filename, path):
            self._stale.add(path)
        return path, {}

    def enter(self, unit: Unit, frame: FrameType) -> None:
        unit.calls += 1
        if unit.calls == CALLS_EXAMINED:  # it may have callers that will not be seen
            self._add(("called", unit.path, unit.first, unit.path, FILE, 0))
        caller = self._innermost(frame.f_back)
        if caller not in unit.callers:
            unit.callers.add(caller)
            origin = (caller.path, caller.first) if caller else ("", 0)
            self._used.add(unit)
            look = self._note_aliases if self.workload.sizes else None
            self._add(("called", unit.path, unit.first, *origin, context_of(frame, origin, look)))

    def _note_aliases(self, arguments: Mapping[str, object]) -> None:
        for alias in self.workload.aliases(arguments):
            self.note("alias", alias)

    def run(self, unit: Unit, line: int) -> None:
        if not unit.lines:
            is_noted_once = self.is_for_coverage and not (
                self.imports or unit.path in self._changed
            )
            (self._noted_once if is_noted_once else self._used).add(unit)
            if unit.path in self._stale:
                self.note("blind", f"it runs an installed copy of {unit.path} that is out of date")
            self._facts.append(("ran", unit.path, unit.first))
        unit.lines.add(line)
        if line:
            self._add(("ran", unit.path, line))
            if unit.path in self.seen:
                self.seen[unit.path].add(line)

    def take_arc(self, frame: FrameType, start: int, end: int) -> None:
        unit = self.unit_of(frame.f_code)
        assert unit
        arc = (start << 32) + (end if unit.first else max(end, 0))
        if unit.first or frame.f_globals.get("__name__") in _SCRIPTS:
            self.note("branched", unit.path, arc)
        elif (fact := ("branched", unit.path, arc)) not in self._arcs_of_imports:
            self._arcs_of_imports.add(fact)
            self.log.write({"type": "Work", "actor": ("import", unit.path, 0), "facts": [fact]})

    def touch(self, how: str, path: str, frame: FrameType) -> None:
        reader = self._innermost(frame)
        if reader and (fact := (f"read by {reader.path}", path, reader.first)) not in self._noted:
            self._noted.add(fact)
            self._add(("called", path, FILE, reader.path, reader.first, 0))
        self.note(how, path)

    def _innermost(self, frame: FrameType | None) -> Unit | None:
        while frame:
            if unit := self.unit_of(frame.f_code):
                return unit
            frame = frame.f_back
        return None

    def has_noted(self, how: str, subject: str) -> bool:
        return (how, subject, 0) in self._noted

    def note(self, how: str, subject: str, line: int = 0) -> None:
        if (how, subject, line) not in self._noted:
            self._noted.add((how, subject, line))
            self._add((how, subject, line))

    def _add(self, fact: tuple[object, ...]) -> None:
        self._facts.append(fact)
        if self.imports:
            self._overlapped |= self.imports[-1].thread != get_ident()
        elif self.is_child:
            self._write()  # it may be killed at any moment

    def _write(self) -> None:
        ran: dict[object, list[object]] = {}
        calls: list[object] = []
        facts: list[object] = []
        while self._facts:  # other threads go on adding
            try:
                how, *details = self._facts.pop()
            except IndexError:
                break
            if how == "ran":
                ran.setdefault(details[0], []).append(details[1])
            elif how == "called":
                calls.append(details)
            else:
                facts.append([how, *details])
        actors = [("import", module.path, module.line) for module in self.imports[-1:]]
        if self._overlapped or not actors:  # another thread ran during an import
            actors.append(self.actor)
        self._overlapped = False
        for actor in actors if ran or calls or facts else ():
            work = {"actor": actor, "ran": ran, "calls": calls, "facts": facts}
            self.log.write({"type": "Work", **work})

    def _reset(self) -> None:
        self._noted.clear()
        used = self._used.copy()
        self._used -= used
        for unit in used:
            unit.lines.clear()
            unit.callers.clear()
            unit.calls, unit.exhausted = 0, None
        if used:
            self.on_reset()
