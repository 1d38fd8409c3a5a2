"""Tells a change to a project's description from one to how it is built or tested.

A requirement acts through what is installed, and that is compared in its own right.
"""

import ast
from collections.abc import Callable
from configparser import Error, RawConfigParser
from typing import Any

import tomli

_DESCRIPTIVE = {
    *("author", "author_email", "authors", "classifiers", "dependencies", "description"),
    *("dev_dependencies", "download_url", "extras", "extras_require", "group", "install_requires"),
    *("keywords", "license", "license_files", "long_description", "long_description_content_type"),
    *("maintainer", "maintainer_email", "maintainers", "optional_dependencies", "project_urls"),
    *("python_requires", "readme", "requires_python", "tests_require", "url", "urls", "version"),
    *("constraint_dependencies", "index", "override_dependencies", "sources"),  # uv's
}
_LINTERS = {
    *("bandit", "black", "codespell", "flake8", "isort", "mypy", "pycodestyle", "pydocstyle"),
    *("pylint", "ruff", "towncrier", "ty", "typos", "yapf"),
}


def differs_only_in_description(name: str, old: bytes, new: bytes) -> bool:
    """`name` is among `PACKAGING_FILES`. Linters' settings count as description."""
    try:
        return PACKAGING_FILES[name](old) == PACKAGING_FILES[name](new)
    except (AttributeError, Error, RecursionError, SyntaxError, ValueError):
        return False


def _is_descriptive(key: str) -> bool:
    return key.replace("-", "_") in _DESCRIPTIVE


def _undescribed(table: Any) -> dict[str, object]:
    return {key: value for key, value in table.items() if not _is_descriptive(key)}


def _of_pyproject(content: bytes) -> object:
    table = tomli.loads(content.decode("utf-8-sig"))
    table.pop("dependency-groups", None)
    tools = {name: each for name, each in table.get("tool", {}).items() if name not in _LINTERS}
    tools |= {name: _undescribed(tools.get(name, {})) for name in ("poetry", "uv")}
    return {**table, "project": _undescribed(table.get("project", {})), "tool": tools}


def _of_setup_cfg(content: bytes) -> object:
    parser = RawConfigParser()
    parser.read_string(content.decode("utf-8-sig"))
    sections = {
        name: _undescribed(section) if name in ("metadata", "options") else dict(section)
        for name, section in parser.items()
        if name.partition("-")[0] not in _LINTERS and name != "options.extras_require"
    }
    return {name: section for name, section in sections.items() if section}


def _of_setup_py(content: bytes) -> object:
    """Without the descriptive arguments of `setup`, and the variables that serve only those."""
    tree = ast.parse(content)
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("setup", "setuptools.setup"):
            node.keywords = [each for each in node.keywords if not _is_descriptive(each.arg or "")]
    names = {s: {n.id for n in ast.walk(s) if isinstance(n, ast.Name)} for s in tree.body}
    kept = {statement for statement in tree.body if not _only_assigns(statement)}
    while True:
        needed = set[str]().union(*(names[each] for each in kept))
        if not (more := {each for each in tree.body if names[each] & needed} - kept):
            return [ast.dump(each) for each in tree.body if each in kept]
        kept |= more


def _only_assigns(statement: ast.stmt) -> bool:
    acts = any(isinstance(each, (ast.Call, ast.Attribute)) for each in ast.walk(statement))
    return isinstance(statement, (ast.Assign, ast.AnnAssign, ast.AugAssign)) and not acts


PACKAGING_FILES: dict[str, Callable[[bytes], object]] = {
    "pyproject.toml": _of_pyproject,
    "setup.cfg": _of_setup_cfg,
    "setup.py": _of_setup_py,
}
