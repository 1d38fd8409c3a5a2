"""What a statement leaves behind, besides the names that it binds."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fastci_action.evidence.model import Actor
from fastci_action.select.modules import Definition, Dotted, Modules
from fastci_action.source.lines import Lines
from fastci_action.source.outline import Place, Statement

# Calls that change nothing that another module could see.
_HARMLESS = re.compile(
    r"print|super|pytest\..*|warnings\.warn|warn|(.*\.)?(debug|info|warning|error|exception|__init__)"
)
# As a decorator, `mock.patch` does nothing until its test runs.
_REGISTERS = re.compile(r"regist|patch(?!(\.\w+)?$)|hook|implements", re.IGNORECASE)
# Calls of a library that change it, even if their result is kept too.
_SETS = re.compile(
    r"(.*\.)?((set|enable|disable|register|install|patch|use|init)(_\w+|[A-Z]\w*)|disable|enable"
    r"|\w*seed\w*|chdir|umask|signal|filterwarnings|simplefilter|basicConfig|load_dotenv|set(?!tings)[a-z]+)"
)
_ADD_SAFE_GLOBALS = "torch.serialization.add_safe_globals"
_ON_CREATION = {"__init__", "__new__", "__post_init__"}


@dataclass(frozen=True)
class Name:
    path: str
    name: str
    is_passed_on: bool = True  # to what is made from it at import


@dataclass(frozen=True)
class Attribute:
    name: str


@dataclass(frozen=True)
class Member:
    """A method or attribute of one class. Whoever ran it is known from the evidence."""

    path: str
    owner: str
    name: str
    is_listed: bool  # `__subclasses__` gives its class to code that does not name it


@dataclass(frozen=True)
class Refusal:
    """A call of a method that ended in a `TypeError`, for its arguments, before it got in."""

    path: str
    owner: str
    name: str


@dataclass(frozen=True)
class Subclasses:
    """What `__subclasses__` gives for the classes of these names. "" stands for any."""

    ancestors: frozenset[str]


@dataclass(frozen=True)
class LibraryState:
    """State in another package, such as torch's default dtype, where no reader can be traced."""

    name: str
    only_in_children: bool = False  # pytest's own process has it either way


@dataclass(frozen=True)
class SafeGlobals:
    """The classes that `torch.load` may unpickle, which many frameworks add to at import."""


@dataclass(frozen=True)
class Submodule:
    """Of a library. It is an attribute of its package only once something has imported it."""

    name: Dotted


@dataclass(frozen=True)
class Entry:
    """State that one function keeps for itself, which any call of it may meet."""

    path: str
    function: Place


@dataclass(frozen=True)
class Instance:
    """An attribute that these actors set on some instance of a class."""

    path: str
    owner: Statement
    attribute: str
    writers: frozenset[Actor]


@dataclass(frozen=True)
class IfRun:
    """The effect of a statement that the import of a module may or may not come to."""

    effect: "Effect"
    modules: Modules  # the version that both are in
    module: str
    path: str
    lines: Lines


_OfNames = Name | Attribute | Entry | Instance | Member | Refusal | Subclasses | Submodule
Effect = _OfNames | IfRun | LibraryState | SafeGlobals


def library_state_in(effect: Effect) -> LibraryState | None:
    inner = effect.effect if isinstance(effect, IfRun) else effect
    return inner if isinstance(inner, LibraryState) else None


def writes_of(modules: Modules, path: str, statement: Statement) -> Iterator[Effect]:
    """To modules and classes. Those to `self`, a closure or an argument are left out."""
    for written in statement.writes:
        chain = tuple(written.split("."))
        if f"{written}.add_safe_globals" == _ADD_SAFE_GLOBALS in statement.calls:
            yield SafeGlobals()
        elif chain[0] == "cls":
            yield from map(Attribute, chain[1:2])
        elif chain[0] not in ("self", "^", "@"):
            yield from _state_named(modules, path, chain)


def effects_at_import(modules: Modules, module: str, place: Place) -> Iterator[Effect]:
    """Of a top-level statement, and of the functions that it can be seen to call."""
    seen, entries = {place.statement}, {place.statement}
    waiting = [(module, place.statement)]
    while waiting:
        path, statement = waiting.pop()
        callees = list(_callees(modules, path, statement))
        effects = [*writes_of(modules, path, statement), *_of_calls(modules, statement, callees)]
        if statement not in entries:
            effects += (Name(path, name) for name in statement.binds)
        if statement is place.statement and not place.parents:
            yield from effects
        else:
            yield from (IfRun(e, modules, module, path, statement.header_lines) for e in effects)
        for definition in (each for _, found in callees for each in found):
            for function in _functions_run(definition, is_base=statement.kind == "class"):
                inside = [each for each in function.walk() if each not in seen]
                seen.update(inside)
                entries.add(function)
                waiting += ((definition.path, each) for each in inside)


def _of_calls(
    modules: Modules, statement: Statement, callees: Iterable[tuple[str, list[Definition]]]
) -> Iterator[Effect]:
    for called, found in callees:
        if _HARMLESS.fullmatch(called) or called == _ADD_SAFE_GLOBALS:
            continue
        is_statement = statement.kind == "expression" and statement.outermost_call in ("", called)
        is_decorator = called in statement.decorators
        is_for_effect = is_statement or (is_decorator and _REGISTERS.search(called))
        is_foreign = not found or (bool(found[0].rest) and _is_handle(found[0].place.statement))
        if is_foreign and (is_for_effect or (not statement.blocks and _SETS.fullmatch(called))):
            yield LibraryState(called)
        for definition in found if is_for_effect or is_decorator else ():
            yield from _receivers(modules, definition)


def _is_handle(statement: Statement) -> bool:
    """The logger of a name is one object, whichever module asks for it."""
    return statement.kind == "other" and any(c.endswith("getLogger") for c in statement.calls)


def _callees(
    modules: Modules, path: str, statement: Statement
) -> Iterator[tuple[str, list[Definition]]]:
    # Defining a class calls its bases' `__init_subclass__`, and its metaclass.
    for called in {*statement.calls, *(statement.reads if statement.kind == "class" else ())}:
        found = modules.definitions(path, tuple(called.split(".")))
        is_builtin = not found and called.partition(".")[0] not in modules.outlines[path].bindings
        if not is_builtin or called in ("exec", "__import__"):
            yield called, found


def _receivers(modules: Modules, called: Definition) -> Iterator[Name]:
    """What a method, or a callable that was made at import, may keep its state in."""
    statement = called.place.statement
    if called.rest or statement.kind == "other":
        yield from (Name(called.path, name) for name in statement.binds)
    if not called.rest and statement.kind == "other":
        for read in statement.reads:
            for source in modules.definitions(called.path, tuple(read.split("."))):
                if source.place.statement.kind == "other":
                    yield from (Name(source.path, name) for name in source.place.statement.binds)


def _functions_run(definition: Definition, is_base: bool) -> list[Statement]:
    statement = definition.place.statement
    if statement.kind != "class":
        return [statement] if statement.kind == "def" else []
    names = set(definition.rest[:1]) or _ON_CREATION
    if (
        is_base
        and "type" not in statement.reads
        and "ABCMeta" not in statement.names + statement.attributes
    ):
        names = {"__init_subclass__"}
    return [each for each in statement.blocks[0] if each.kind == "def" and each.name in names]


def _state_named(modules: Modules, path: str, chain: Dotted, steps: int = 3) -> Iterator[Effect]:
    found = modules.definitions(path, chain)
    for definition in found:
        statement = definition.place.statement
        if statement.kind == "class" and definition.rest:
            yield Attribute(definition.rest[0])
        else:
            name = chain[len(chain) - len(definition.rest) - 1]
            yield Name(definition.path, name if name in statement.binds else statement.binds[0])
            yield from [LibraryState(".".join(chain))] * _is_handle(statement)
            is_alias = statement.kind == "other" and not statement.makes_object
            for read in statement.reads if is_alias and steps else ():
                original = (*read.split("."), *definition.rest)
                yield from _state_named(modules, definition.path, original, steps - 1)
    if not found and chain[0] in modules.outlines[path].bindings:
        yield LibraryState(".".join(chain))
