"""A script that describes the interpreter it runs in. It imports none of the project's packages."""

import json
import os
import sys
from collections import defaultdict
from importlib.util import find_spec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def installed_copies(files: list[str], folders: list[str]) -> dict[str, str]:
    """What `pip install .` copied. Tests run the copy, and changes are made to the original."""
    listing = {name: folder for folder in reversed(folders) for name in os.listdir(folder)}
    present = defaultdict(list)
    for path in files:
        parts = path.split("/")
        for depth, name in enumerate(parts):
            if name in listing:
                copy = os.path.join(listing[name], name)
                exists = os.path.exists(os.path.join(copy, *parts[depth + 1 :]).rstrip(os.sep))
                present[copy, "/".join(parts[: depth + 1])].append(exists)
            if os.path.exists(os.path.join(*parts[: depth + 1], "__init__.py")):
                break  # anything deeper is part of this package
    ranked = sorted(present.items(), key=lambda item: sum(item[1]))
    return {copy: original for (copy, original), found in ranked if 2 * sum(found) > len(found)}


def is_project(distribution: str, root: str, copies: dict[str, str]) -> bool:
    """The project's own version often changes with every commit."""
    name = os.path.basename(distribution).partition("-")[0].lower()
    if any(os.path.basename(copy).removesuffix(".py").lower() == name for copy in copies):
        return True
    if not (origin := origin_of(distribution)):
        return False
    from urllib.parse import unquote

    return f"{unquote(origin['url'])}/".startswith(f"file://{root}/")


def origin_of(distribution: str) -> "dict[str, Any]":
    """Where it was installed from, unless that was an index."""
    path = os.path.join(distribution, "direct_url.json")
    if not os.path.exists(path):
        return {}
    with open(path, "rb") as file:
        return dict(json.load(file))


def identity_of(distribution: str, root: str, copies: dict[str, str]) -> str:
    """Many commits of a repository share one version, as may archives."""
    name = os.path.basename(distribution).removesuffix(".dist-info")
    if is_project(distribution, root, copies):
        return f"{name.partition('-')[0]}-local"
    origin = origin_of(distribution)
    archive = origin.get("archive_info", {}).get("hash", "").partition("=")[2]
    build = origin.get("vcs_info", {}).get("commit_id", archive)
    return f"{name}@{build:.9}" if build else name


def main() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"it is Python {sys.version.split()[0]}")
    question = json.load(sys.stdin.buffer)
    sys.path.append(os.getcwd())  # as `python -m pytest` has it
    has_pytest, has_torch = bool(find_spec("pytest")), bool(find_spec("torch"))
    folders = [os.path.realpath(folder) for folder in sys.path if os.path.isdir(folder)]
    sites = [folder for folder in folders if folder.endswith(("site-packages", "dist-packages"))]
    os.chdir(question["root"])
    copies = installed_copies(question["files"], sites)
    entries = (os.path.join(folder, name) for folder in folders for name in os.listdir(folder))
    packages = {
        identity_of(each, question["root"], copies): each
        for each in entries
        if each.endswith(".dist-info")
    }
    own = {each for each in folders if f"{each}/".startswith(f"{question['root']}/")} - {*sites}
    answer = {
        "version": sys.version_info[:2],
        "has_pytest": has_pytest,
        "has_torch": has_torch,
        "packages": packages,
        "copies": copies,
        "sites": sorted({*sites, *map(os.path.dirname, packages.values())} - own),
        "search_path": [each for each in folders if each not in own],
    }
    print("\n" + json.dumps(answer))


if __name__ == "__main__":
    main()
