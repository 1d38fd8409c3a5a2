"""Finds the project's Python from inside a hook, where its environment may not be activated."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

_CONDA_NAME = re.compile(r"""^name:\s*["']?([^\s"'#]+)""", re.MULTILINE)


def leave_own_environment() -> None:
    """pre-commit has activated the hook's environment, and git has put its own programs first."""
    foreign = {os.environ.get("GIT_EXEC_PATH")}
    if not find_spec("pytest"):  # with it, FastCI is installed in the project's environment
        foreign.add(os.path.join(sys.prefix, "bin"))
        os.environ.pop("VIRTUAL_ENV", None)
    os.environ["PATH"] = os.pathsep.join(each for each in os.get_exec_path() if each not in foreign)


def activate_project_environment(version: str) -> None:
    """The first with pytest for that `version` of Python. Without one, PATH stays as it is."""
    for prefix in _candidates():
        if any(prefix.glob(f"lib/python{version}*/site-packages/pytest")):
            if (programs := str(prefix / "bin")) != os.get_exec_path()[0]:
                os.environ["PATH"] = os.pathsep.join([programs, *os.get_exec_path()])
            if (prefix / "pyvenv.cfg").exists():
                os.environ["VIRTUAL_ENV"] = str(prefix)
            return


def _candidates() -> Iterator[Path]:
    """The slow ones come last."""
    for name in filter(None, (os.environ.get("UV_PROJECT_ENVIRONMENT"), ".venv", "venv", "env")):
        yield Path(name).absolute()
    on_path = [Path(found).parents[1] for found in [shutil.which("python")] if found]
    yield from filter(_is_activated, on_path)
    yield from _named_in_conda_file()
    if Path("poetry.lock").exists() and shutil.which("poetry"):
        answer = subprocess.run(["poetry", "env", "info", "--path"], capture_output=True, text=True)
        yield from map(Path, answer.stdout.splitlines()[-1:])


def _is_activated(prefix: Path) -> bool:
    """conda's base environment does not count, as every shell starts in it."""
    is_named = os.environ.get("CONDA_DEFAULT_ENV") != "base"
    is_conda = is_named and os.environ.get("CONDA_PREFIX") == str(prefix)
    return is_conda or (prefix / "pyvenv.cfg").exists()


def _named_in_conda_file() -> Iterator[Path]:
    register = Path.home() / ".conda/environments.txt"  # mamba and micromamba keep it too
    for file in Path().glob("environment.y*ml") if register.exists() else ():
        names = _CONDA_NAME.findall(file.read_text(encoding="utf-8-sig", errors="replace"))
        known = map(Path, register.read_text(encoding="utf-8").splitlines())
        yield from (prefix for prefix in known if prefix.name in names)
