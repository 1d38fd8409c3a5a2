"""Changes that act through a file as a whole: data, settings, and files that come or go."""

import re
from collections.abc import Iterator
from posixpath import basename, dirname, splitext

from fastci_action.evidence.model import Evidence, Use
from fastci_action.select.flow import Flow
from fastci_action.select.model import METADATA, SOURCE, Cause, Reason, Revision, searched_path
from fastci_action.source.roles import is_documentation

# Read by pytest, an installer or a compiler before any test runs.
_GLOBAL = re.compile(
    r"\.?pytest\.(ini|toml)|pyproject\.toml|tox\.ini|setup\.(cfg|py)|sitecustomize\.py"
    r"|CMakeLists\.txt|meson\.build|Cargo\.(toml|lock)"
    r"|.*\.(c|cc|cpp|cxx|h|hpp|cu|cuh|hip|pyx|pxd|pxi|rs|proto|cmake|so|pth)"
)
_VERBS = {"opened": "reads", "probed": "looks for", "listed": "lists the folder of"}


def follow_file(flow: Flow, evidence: Evidence, revision: Revision, path: str) -> None:
    cause, status = Cause(path, path), revision.files[path]
    # A plugin that makes tests of Python files may be a linter, and read its settings there.
    if path in revision.redescribed and not evidence.uses[searched_path("any.py")]:
        _follow_description(flow, evidence, cause)
    elif path.endswith("/") or _GLOBAL.fullmatch(basename(path)):
        flow.impact.add_everything(Reason("depends", f"{path} can affect any test", cause))
        return
    is_python = path.endswith(".py")
    seen = False
    for touched, use in _accesses(evidence, revision, path):
        if use.how == "opened" or status != "modified" or not is_python:
            seen = True
            flow.was_read(touched, [use], Reason("depends", f"{_VERBS[use.how]} {path}", cause))
    if is_python:
        reason = Reason("unsure", f"starts a program that may read {path}", cause)
        flow.was_read(SOURCE, evidence.uses[SOURCE], reason)
    elif path not in revision.redescribed:
        _follow_unseen_reads(flow, evidence, path, seen)
    if is_python and status == "modified" and path not in revision.redescribed:
        return
    if evidence.uses[searched_path(path)] or (status == "added" and not is_documentation(path)):
        flow.impact.needs_collection = True  # it may hold the first test of its kind
    for test, recording in evidence.tests.items():
        if not recording.case.path.endswith(".py"):  # a plugin collects tests from such files
            flow.impact.needs_collection = True
        if recording.case.path == path:
            flow.impact.add(test, Reason("itself", f"it is defined in {path}", cause))
        elif recording.programs and not is_documentation(path):
            text = f"starts {recording.programs[0]}, which may read {path}"
            flow.impact.add(test, Reason("unsure", text, cause))
    if (
        not seen
        and status != "added"
        and path in evidence.snapshot.binary
        and not is_documentation(path)
    ):
        flow.impact.add_everything(Reason("unsure", f"compiled code may read {path}", cause))


def _follow_unseen_reads(flow: Flow, evidence: Evidence, path: str, is_seen: bool) -> None:
    """Compiled code opens a file unseen, but Python must have told it which."""
    cause, folder = Cause(path, path), dirname(path)
    if is_documentation(path):
        return
    readers, texts = flow.graph.readers, flow.graph.texts
    # A table at the top level names many files, and most of its readers open another.
    named = readers.of_string(basename(path))
    flow.reach_readers((each for each in named if not (is_seen and each[1].runs_at_import)), cause)
    for text in () if is_seen else texts.holding(basename(path)):
        flow.named_in_text(text, cause)
    siblings = (each for each in evidence.uses if dirname(each) == folder and each[-3:] != ".py")
    if is_seen or any(use.how == "opened" for each in siblings for use in evidence.uses[each]):
        return
    # Nothing is seen to open any data there, so the name may be computed.
    flow.reach_readers(readers.of_string(basename(folder) or splitext(path)[0]), cause)
    listings = [use for use in evidence.uses[folder] if use.how == "listed"]
    flow.was_read(folder, listings, Reason("unsure", f"lists the folder of {path}", cause))


def _follow_description(flow: Flow, evidence: Evidence, cause: Cause) -> None:
    """The project's own installed metadata, such as its version, is made from it."""
    # pytest reads it, and refuses some TOML and INI that others accept.
    flow.impact.needs_collection |= not cause.path.endswith(".py")
    flow.word_changed("get_distribution", cause)  # pkg_resources opens no file for a version
    installed = (package.partition("-") for package in evidence.snapshot.packages)
    others = {name for name, _, version in installed if version != "local"}
    for read in evidence.uses:
        if read.startswith(METADATA) and read.removeprefix(METADATA) not in others:
            reason = Reason("depends", f"reads the metadata in {cause.path}", cause)
            flow.was_read(read, evidence.uses[read], reason)


def _accesses(evidence: Evidence, revision: Revision, path: str) -> Iterator[tuple[str, Use]]:
    for use in evidence.uses[path]:
        if use.how in ("opened", "probed", "listed"):
            yield path, use
    if revision.files[path] == "modified":
        return
    while True:  # up through the folders that came or went with it
        path = dirname(path)
        stays = not path or path in revision.lasting_folders
        for use in evidence.uses[path]:
            if use.how == "listed" or (use.how == "probed" and not stays):
                yield path, use
        if stays:
            return
