"""Keeps FastCI in a child process, whatever environment the test gives it."""

from __future__ import annotations

import os

from _fastci.runtime.import_hooks import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

# As this process was started. A test may since have cleared `os.environ`.
_variables = {name: value for name, value in os.environ.items() if name.startswith("FASTCI_")}
for _own in ("FASTCI_SHARED_START", "FASTCI_PARENT"):  # of this process alone
    _variables.pop(_own, None)


def export(name: str, value: str) -> None:
    os.environ[name] = _variables[name] = value


def keep_variables() -> None:
    after_import("subprocess", _wrap_popen)
    _guard_inherited_environment()
    for name in ("execve", "posix_spawn", "posix_spawnp"):
        _wrap_starter(name)


def _guard_inherited_environment() -> None:
    """`os.environ` shows what a test has set, and the process's own environment keeps ours."""
    putenv, unsetenv = os.putenv, os.unsetenv

    def guarded_putenv(name: Any, value: Any) -> None:
        is_path = os.fsdecode(name) == "PYTHONPATH"
        putenv(name, _with_fastci({name: value})["PYTHONPATH"] if is_path else value)

    def guarded_unsetenv(name: Any) -> None:
        if os.fsdecode(name) == "PYTHONPATH":
            guarded_putenv(name, "")
        elif os.fsdecode(name) not in _variables:
            unsetenv(name)

    os.putenv, os.unsetenv = guarded_putenv, guarded_unsetenv


def _wrap_starter(name: str) -> None:
    start = getattr(os, name)

    def start_with_fastci(path: Any, argv: Any, env: Any, **options: Any) -> Any:
        return start(path, argv, env if env is None else _with_fastci(env), **options)

    setattr(os, name, start_with_fastci)


def _with_fastci(environment: Mapping[Any, Any]) -> dict[str, str]:
    given = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
    if given.get("FASTCI_PATH"):
        own = given["FASTCI_PATH"]  # left as it is, for a FastCI that a test runs
    else:
        given.update(_variables)
        own = _variables["FASTCI_PATH"]
    folders = own.split(os.pathsep)
    others = given["PYTHONPATH"].split(os.pathsep) if given.get("PYTHONPATH") else []
    given["PYTHONPATH"] = os.pathsep.join(folders + [f for f in others if f not in folders])
    return given


def _wrap_popen(subprocess: Any) -> None:
    execute = subprocess.Popen._execute_child
    position = execute.__code__.co_varnames.index("env")

    def execute_child(*arguments: Any) -> Any:
        given = arguments[position]
        environment = _with_fastci(os.environ if given is None else given)
        # With none given, a child also inherits what C code and os.putenv have set.
        if given is None and environment == dict(os.environ):
            return execute(*arguments)
        return execute(*arguments[:position], environment, *arguments[position + 1 :])

    subprocess.Popen._execute_child = execute_child
