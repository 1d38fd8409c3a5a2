"""Where tests see what is being committed or pushed: in the user's work tree, or in a copy."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from fastci_action.project.context import Project
from fastci_action.project.environment import USERS_TREE, git_locations
from fastci_action.project.repository import Repository
from fastci_action.source.roles import is_documentation

_LARGEST_TEXT = 1 << 20


def enter(folder: Path) -> None:
    """Git's variables are relative to the root, where it starts a hook."""
    if index := os.environ.get("GIT_INDEX_FILE"):
        os.environ["GIT_INDEX_FILE"] = os.path.abspath(index)
    if Path(".git").exists():  # then git finds it anyway, and would take `folder` for the root
        os.environ.pop("GIT_DIR", None)
        os.environ.pop("GIT_WORK_TREE", None)
    os.chdir(folder)


def maybe_forgotten(root: Path, untracked: Sequence[str], changed: Sequence[str]) -> list[str]:
    """The untracked files that the change names, or that pytest loads unasked."""
    files = (root / path for path in changed if untracked and not is_documentation(path))
    small = (file for file in files if file.is_file() and file.stat().st_size <= _LARGEST_TEXT)
    text = "\n".join(file.read_text(errors="replace") for file in small)
    words = {*re.findall(r"\w+", text), *re.findall(r"[\w.-]+", text), "conftest"}

    def name_of(file: PurePosixPath) -> str:
        module = file.parent.name if file.stem == "__init__" else file.stem
        return module if file.suffix == ".py" else file.name

    return [path for path in untracked if text and name_of(PurePosixPath(path)) in words]


@contextmanager
def copy_of(commit: str, store: Path) -> Iterator[None]:
    """A temporary work tree, which is the working directory meanwhile."""
    from fastci_action.replay.checkout import Checkout

    for name in git_locations():  # or git would check it out into the index of the commit
        del os.environ[name]
    with Checkout(f"hook-{Path.cwd().stat().st_ino}", store, copies=False) as checkout:
        checkout.visit(commit)
        yield


def import_from_own_tree(project: Project) -> None:
    """An editable install points to one work tree, which need not be this one."""
    trees = project.repository.work_trees()
    installed = set(project.interpreter.search_path).difference(project.interpreter.sites)
    pointed_at = (tree for tree in trees for path in installed if Path(path).is_relative_to(tree))
    # An install that is found by an import hook has no folder on the path.
    presumed = Path(os.environ.get(USERS_TREE, trees[0]))
    tree = max(pointed_at, key=lambda each: len(each.parts), default=presumed)
    if len(trees) > 1 and tree != project.root:
        os.environ[USERS_TREE] = str(tree)


def in_main_tree(repository: Repository, path: Path) -> Path:
    """The place there that corresponds to one in this work tree."""
    return repository.work_trees()[0] / Path.cwd().relative_to(repository.root) / path
