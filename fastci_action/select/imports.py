"""What comes and goes with an import, besides the name that it binds."""

import sys
from collections.abc import Iterable, Iterator
from posixpath import dirname

from fastci_action.evidence.model import Actor, package_path
from fastci_action.select.classes import subclasses_with
from fastci_action.select.effects import Effect, LibraryState, Name, Submodule, effects_at_import
from fastci_action.select.graph import Graph
from fastci_action.select.modules import Dotted, Modules, parts_of
from fastci_action.source.diff import displaced
from fastci_action.source.outline import Place, Statement


def of_import(graph: Graph, modules: Modules, path: str, place: Place) -> Iterator[Effect]:
    """Loading a module for the first time, or no longer, adds or drops its effects.

    `modules` is the version that `place` is in.
    """
    statement, is_added = place.statement, modules is graph.new
    other = graph.old if is_added else graph.new
    files = modules.loaded_by(path, statement.loads)
    if statement.name == "*":
        yield from (Name(path, name) for file in files for name in modules.outlines[file].bindings)
        if not files and path in graph.old.outlines:
            yield from (Name(path, name) for name in graph.old.outlines[path].users)
    if place.is_only_for_types:
        return
    stay = other.loaded_with([path])
    differing = modules.loaded_with(files) - stay - {path}
    if is_added:
        differing = {file for file in differing if not _was_loaded_with(graph, path, file)}
    elif not _children_of(graph, path):
        differing -= other.loaded_with(graph.resident_tests) - set(files)
    for file in sorted(differing):
        *package, module = parts_of(file)  # an attribute of its package while it is loaded
        yield Name("/".join([*package, "__init__.py"]), module)
        yield from effects_of_loading(modules, file)

    imports = [(file, each) for file in sorted(differing) for each in modules.libraries_of(file)]
    if not files and not statement.loads.startswith("."):
        imports.append((path, statement))
    kept = _libraries(other, stay) if imports else set()
    for file, each in imports:
        name = tuple(each.loads.split("."))
        if name not in kept and not modules.files_named(file, name[:1]):
            is_for_effect = _is_for_effect(graph, modules, file, each)
            follow = _of_added_library if is_added else _of_dropped_library
            yield from follow(graph, path, name, kept, is_for_effect)


def of_new_order(graph: Graph, path: str) -> Iterator[Effect]:
    """Of two modules that register or set the same thing, the later one wins."""
    for file in sorted(displaced(graph.old.imports_of(path), graph.new.imports_of(path))):
        yield from effects_of_loading(graph.old, file)
        yield from effects_of_loading(graph.new, file)


def shadowed_by(graph: Graph, path: str) -> str:
    """The library's module that a new file has the name of, if any."""
    name, evidence = parts_of(path)[-1], graph.evidence
    if name in sys.stdlib_module_names:
        return name
    was_missed = any(use.how == "probed" for use in evidence.uses[path])
    if was_missed or not evidence.uses[package_path(name)]:
        return ""
    is_installed = any(name in modules for modules in evidence.snapshot.packages.values())
    return name if is_installed or not graph.old.files_named("", (name,)) else ""


def _of_added_library(
    graph: Graph, path: str, name: Dotted, kept: set[Dotted], is_for_effect: bool
) -> Iterator[Effect]:
    if name[0] in sys.stdlib_module_names or not graph.is_library_module(name[:1]):
        return
    package = package_path(name[0])
    is_new = package not in graph.evidence.snapshot.resident and name[:1] not in kept
    is_new_part = is_for_effect and len(name) > 1 and name not in _in_pytest(graph, graph.old)
    if is_new or is_new_part:
        yield LibraryState(".".join(name))
    elif is_for_effect or (name[:1] not in kept and not _was_loaded_with(graph, path, package)):
        yield LibraryState(".".join(name), only_in_children=True)


def _of_dropped_library(
    graph: Graph, path: str, name: Dotted, kept: set[Dotted], is_for_effect: bool
) -> Iterator[Effect]:
    elsewhere = _in_pytest(graph, graph.new)
    stays = kept if _children_of(graph, path) else kept | elsewhere
    for length in range(2, len(name) + 1):
        if name[:length] not in stays and graph.is_library_module(name[:length]):
            yield Submodule(name[:length])
    if name[:1] not in kept | elsewhere:  # it may have loaded any part of the standard library
        yield from map(Submodule, graph.readers.standard_submodules(graph.is_library_module))
    if name[0] not in sys.stdlib_module_names and graph.is_library_module(name[:1]):
        if (name if is_for_effect else name[:1]) not in kept | elsewhere:
            yield LibraryState(".".join(name))
        elif is_for_effect:
            yield LibraryState(".".join(name), only_in_children=True)


def _is_for_effect(graph: Graph, modules: Modules, path: str, statement: Statement) -> bool:
    """Whether it loads a module that its file makes no use of."""
    loads, is_plain = statement.loads, statement.target != statement.loads
    if not is_plain and statement.name != loads.rpartition(".")[2]:
        return False
    used = loads if is_plain else statement.name
    places = modules.outlines[path].places
    chains = (chain for each in places for chain in (*each.statement.reads, *each.statement.hints))
    is_used = any(f"{chain}.".startswith(f"{used}.") for chain in chains)
    return not is_used and graph.is_library_module(tuple(loads.split(".")))


def effects_of_loading(modules: Modules, file: str) -> Iterator[Effect]:
    for place in modules.outlines[file].top_level:
        yield from effects_at_import(modules, file, place)
        if place.statement.kind == "class" and place.statement.reads:
            yield subclasses_with(modules, file, place.statement)


def _libraries(modules: Modules, files: Iterable[str]) -> set[Dotted]:
    """All that the files import of libraries, with the packages above."""
    names = {tuple(s.loads.split(".")) for file in files for s in modules.libraries_of(file)}
    return {name[:length] for name in names for length in range(1, len(name) + 1)}


def _in_pytest(graph: Graph, modules: Modules) -> set[Dotted]:
    return _libraries(modules, modules.loaded_with(graph.resident_tests))


def _children_of(graph: Graph, path: str) -> set[Actor]:
    """Those that load it after collection, most often in a process of their own."""
    return {actor for actor in graph.loaders_of(path) if actor.kind in ("test", "fixture")}


def _was_loaded_with(graph: Graph, path: str, other: str) -> bool:
    is_resident = other in graph.evidence.snapshot.resident
    return is_resident and _children_of(graph, path) <= graph.loaders_of(other)


def folder_of(path: str) -> str:
    """The one that must be on `sys.path` for the module to be a top-level one."""
    return dirname("/".join(parts_of(path)))
