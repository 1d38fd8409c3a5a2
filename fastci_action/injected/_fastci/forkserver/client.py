"""Turns a launcher's start of a rank into a request to a fork server.

A rank must not be able to tell. It seems the launcher's own child, with the arguments, variables,
folder and descriptors that the launcher gave. Whatever a fork cannot be given starts as usual.
"""

from __future__ import annotations

import _posixsubprocess
import ctypes
import itertools
import os
import re
import subprocess
import sys
import traceback
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from _fastci import forkserver
from _fastci.forkserver import lasting, pytest_ranks
from _fastci.forkserver.pool import Launch, Pool, seeds_for

_MOST_DESCRIPTORS = 200  # a message on a Unix socket holds 253
_libc = ctypes.CDLL(None)
_fork_exec: Any = _posixsubprocess.fork_exec


def _note_shared_seed() -> None:
    if "FASTCI_HASH_SEEDS" in os.environ and "PYTHONHASHSEED" not in os.environ:
        from _fastci.trace.recorder import current

        current.note("probed", "<shared seed>")


_pool = Pool(_note_shared_seed)


def install() -> None:
    vars(_posixsubprocess)["fork_exec"] = vars(subprocess)["_fork_exec"] = _start
    os.register_at_fork(after_in_child=_pool.disown)


def _start(*arguments: Any) -> Any:
    # A rank's own children are loaders and writers, too few to pay for a server.
    launch = None if forkserver.is_rank else _launch_of(*arguments)
    if launch and launch.command[1 + len(launch.flags) :][:2] == ["-m", "pytest"]:
        is_ours = launch.environment.get("FASTCI_LAUNCHER") == "parent"
        return (is_ours and pytest_ranks.fork_rank(launch)) or _fork_exec(*arguments)
    if not launch or "FASTCI_FORK_RANKS" not in os.environ:
        return _fork_exec(*arguments)
    if not _imports_torch_first(_argument_of("_launch", "process_obj")):
        return _fork_exec(*arguments)
    is_worker = "-c" in launch.command[: 2 + len(launch.flags)]
    if not is_worker and lasting.can_serve(launch):
        process = _argument_of("_execute_child", "self")
        return lasting.fork_rank(launch, process, _note_shared_seed) or _fork_exec(*arguments)
    if not is_worker and not _is_one_of_many(launch.environment):
        return _fork_exec(*arguments)
    expected = (
        _argument_of("start_processes", "nprocs") if is_worker else _ranks_in(launch.environment)
    )
    if not (pid := _pool.fork(launch, expected if isinstance(expected, int) else 1)):
        _pool.note_fresh(pid := _fork_exec(*arguments))
    return pid


def _argument_of(function: str, name: str) -> Any:
    """Of a call in progress."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((f.f_locals.get(name) for f in frames if f.f_code.co_name == function), None)


def _imports_torch_first(process: object) -> bool:
    """A worker that imports it later may first set variables that only a new one would heed."""
    if process is None:
        return True
    target = getattr(process, "_target", None) or type(process)
    module = sys.modules.get(getattr(getattr(target, "func", target), "__module__", ""))
    held = [module, *vars(module).values()] if module else []
    names = (each.__name__ for each in held if type(each) is ModuleType)
    return any(name.partition(".")[0] == "torch" for name in names)


def _launch_of(
    words: Any, programs: Any, closes: bool, kept: Any, folder: Any, variables: Any, *more: Any
) -> Launch | None:
    """From the arguments of `fork_exec`, if they start a rank in a way that a fork can copy."""
    stdin, _, _, stdout, _, stderr, _, error_pipe, _, new_session, *rare = more
    command = list(map(os.fsdecode, words))
    is_plain = all(each is None or isinstance(each, bool) or each == -1 for each in rare)
    if not (is_plain and closes) or list(map(os.fsdecode, programs)) != [sys.executable]:
        return None
    entries = (os.fsdecode(each).partition("=") for each in variables or _own_variables())
    environment = {name: value for name, _, value in entries}
    flags = list(itertools.takewhile(re.compile("-[uBOs]+").fullmatch, command[1:]))
    entry, argument, *_ = (*command[1 + len(flags) :], "", "")
    is_worker = re.match(r".*from multiprocessing\.(spawn|forkserver) import", argument)
    is_program = not argument.startswith("pytest") if entry == "-m" else entry.endswith(".py")
    is_rank = (entry, argument) == ("-m", "pytest") or (is_program and "LOCAL_RANK" in environment)
    if not (is_worker if entry == "-c" else is_rank):
        return None
    if variables == [] or len(kept) > _MOST_DESCRIPTORS:
        return None
    descriptors = {number: number for number in kept if number != error_pipe}
    descriptors |= {n: n if given < 0 else given for n, given in enumerate((stdin, stdout, stderr))}
    folder = os.path.abspath(os.fsdecode(folder or "."))
    return Launch(command, flags, environment, folder, descriptors, bool(new_session))


def _is_one_of_many(environment: dict[str, str]) -> bool:
    """Such a launcher starts its ranks once, so forks pay only if they share a server."""
    ranks = _ranks_in(environment)
    return ranks > max(seeds_for(ranks, environment), 2)


def _ranks_in(environment: dict[str, str]) -> int:
    ranks = environment.get("LOCAL_WORLD_SIZE") or environment.get("WORLD_SIZE", "")
    return int(ranks) if ranks.isdecimal() else 0


def _own_variables() -> Iterator[bytes]:
    """Unlike `os.environ`, these include what compiled code has set."""
    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(_libc, "environ")
    return itertools.takewhile(bool, (entries[index] for index in itertools.count()))
