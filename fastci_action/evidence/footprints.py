"""What each actor was seen to do, gathered from any number of processes and pytest runs."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from typing import get_args

from fastci_action.evidence.arcs import ARCS, Arc, arcs_path
from fastci_action.evidence.model import Actor, Function, How, Use
from fastci_action.source.lines import Lines, lines_of

COMPILER = Actor("compiler")
_HOWS: dict[str, How] = {how: how for how in get_args(How)}


@dataclass
class Footprint:
    lines: dict[tuple[str, How], Lines] = field(default_factory=lambda: defaultdict(int))
    contexts: dict[str, set[tuple[int, int]]] = field(default_factory=lambda: defaultdict(set))
    arcs: dict[tuple[str, How], set[Arc]] = field(default_factory=lambda: defaultdict(set))
    programs: set[str] = field(default_factory=set)
    blind_spot: str = ""
    calls_compiled_code: bool = False
    runs_unknown_code: bool = False
    asks_for_free_port: bool = False
    names_a_port: bool = False
    writes_shared: bool = False
    children: int = 0  # processes that it started
    aliases: set[str] = field(default_factory=set)  # a knob, a space, and what it was passed as
    values: set[tuple[str, int]] = field(default_factory=set)  # "path function variable", a hash
    real_gpus: dict[str, int] = field(default_factory=dict)  # by process: its highest index, plus 1

    @property
    def ran(self) -> dict[str, Lines]:
        return {path: lines for (path, how), lines in self.lines.items() if how == "ran"}


class Footprints:
    def __init__(self) -> None:
        self.of: dict[Actor, Footprint] = defaultdict(Footprint)
        self.calls: dict[str, set[tuple[int, Function]]] = defaultdict(set)
        self.resident: set[str] = set()
        self.blind_spot_for_all = ""

    def add_lines(self, actor: Actor, path: str, numbers: list[int]) -> None:
        self.of[actor].lines[path, "ran"] |= lines_of(numbers)

    def add_call(self, actor: Actor, callee: Function, caller: Function, context: int) -> None:
        self.of[actor].contexts[callee.path].add((callee.line, context))
        if caller.path:
            self.calls[callee.path].add((callee.line, caller))

    def add_fact(self, actor: Actor, kind: str, subject: str, line: int) -> None:
        footprint = self.of[actor]
        if kind == "compiled" and actor != COMPILER:
            self.add_fact(COMPILER, kind, subject, line)
        if kind == "branched":  # the arc's start times 2 ** 32, plus its end
            start, end = divmod(line + (1 << 31), 1 << 32)
            footprint.arcs[subject, "branched"].add((start, end - (1 << 31)))
        elif kind == "calls-compiled":
            footprint.calls_compiled_code = True
        elif kind == "unknown-code":
            footprint.runs_unknown_code = True
        elif kind == "free-port":
            footprint.asks_for_free_port = True
        elif kind == "port":
            footprint.names_a_port = True
        elif kind == "writes":
            footprint.writes_shared = True
        elif kind == "alias":
            footprint.aliases.add(subject)
        elif kind == "value":
            footprint.values.add((subject, line))
        elif kind == "gpu":
            footprint.real_gpus[subject] = max(line, footprint.real_gpus.get(subject, 0))
        elif kind == "program":
            footprint.programs.add(subject)
        elif kind == "blind":
            footprint.blind_spot = subject
            if actor.kind in ("session", "import"):
                self.blind_spot_for_all = subject
        else:
            footprint.lines[subject, _HOWS[kind]] |= (1 << line) & ~1

    def add_use(self, path: str, use: Use) -> None:
        if path.startswith(ARCS):
            self.of[use.actor].arcs[path.removeprefix(ARCS), use.how].update(use.contexts)
            return
        self.of[use.actor].lines[path, use.how] |= use.lines
        self.of[use.actor].contexts[path].update(use.contexts)

    def edges_within(
        self, modules: Container[str]
    ) -> tuple[dict[str, list[Use]], dict[str, list[tuple[int, Function]]]]:
        """Uses and calls by file. Code outside `modules` has no recorded version.

        So to run any of it is to open its file.
        """
        uses = defaultdict(list)
        for actor, footprint in self.of.items():
            if actor.kind != "import" or actor.name in modules:
                for (path, how), lines in footprint.lines.items():
                    contexts = sorted(footprint.contexts[path]) if how == "ran" else ()
                    if not lines or path in modules:
                        uses[path].append(Use(actor, how, lines, tuple(contexts)))
                    elif how == "ran" and (path, "opened") not in footprint.lines:
                        uses[path].append(Use(actor, "opened"))
                for (path, how), arcs in footprint.arcs.items():
                    if arcs and path in modules:
                        uses[arcs_path(path)].append(Use(actor, how, 0, tuple(sorted(arcs))))
        calls = {
            path: [(line, caller) for line, caller in each if caller.path in modules]
            for path, each in self.calls.items()
        }
        return dict(uses), calls
