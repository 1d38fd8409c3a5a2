"""Lets several of a launcher's ranks be one pytest, until something would tell them apart.

That is the first look at a rank's variables or at the process's id, the first thread, or the end
of collection. Up to there the imports are made once, in the order and under the settings that a
new pytest has. The process then forks a clone for each rank, in the middle of whatever it does.
"""

from __future__ import annotations

import gc
import marshal
import os
import random
import re
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, KeysView
from threading import Thread
from types import FrameType
from typing import Any

from _fastci import forkserver
from _fastci.forkserver import cloning, random_state
from _fastci.forkserver.pytest_ranks import OF_A_RANK
from _fastci.runtime.real_os import real
from _fastci.trace import audit, tracing
from _fastci.trace.recorder import current as recorder

# These concern the ranks only if the project asks for them, and not a library for itself.
_OF_ONE_PROCESS = (
    "os.fork",
    "socket.bind",
    "socket.connect",
    "tempfile.mkdtemp",
    "tempfile.mkstemp",
)
_WATCHED = {
    (owner, name): getattr(owner, name)
    for owner, name in (
        *((os, "getpid"), (os, "urandom"), (random, "_urandom")),
        *((Thread, "start"), (subprocess.Popen, "__init__"), (os, "system")),
    )
}
# Of a command. One such as git or nvcc gives every rank the same answer.
_MAY_ASK_FOR_RANK = re.compile(r"RANK|python|\.(py|sh)\b|\benv\b")
_MACHINERY = ("_fastci", "_fastci_devices", "_pytest")
_HIDDEN = {name.encode() for name in OF_A_RANK}
_environment: Any = os.environb
_channel: socket.socket | None = None


class _Variables(dict[bytes, bytes]):
    """What `os.environ` holds, which lacks a rank's own until they are asked for."""

    def __missing__(self, name: bytes) -> bytes:
        if name not in _HIDDEN or not _channel:
            raise KeyError(name)
        split()
        return bytes(_environment[name])

    def __iter__(self) -> Iterator[bytes]:
        """A library may scan them for a prefix of its own, but not keep a copy."""
        asking = sys._getframe(2)
        if (caller := _caller(asking)) and asking.f_code is KeysView.__iter__.__code__:
            if _package(caller) not in _MACHINERY:
                split()
        else:
            _split_for_project(asking)
        return iter(dict.keys(_environment._data))

    def __setitem__(self, name: bytes, value: bytes) -> None:
        if name in _HIDDEN and _channel:
            split()
            _environment[name] = value
        super().__setitem__(name, value)


def start(descriptor: int) -> None:
    global _channel
    _channel = socket.socket(fileno=descriptor)
    _channel.set_inheritable(False)
    _hold(_Variables(_environment._data))
    forkserver.split_ranks = split
    audit.listen(_OF_ONE_PROCESS, lambda _event, _arguments, frame: _split_for_project(frame))
    for (owner, name), function in _WATCHED.items():
        setattr(owner, name, _splitting(name, function))


def split() -> None:
    """Returns in each rank, which the launcher has asked for and adopts."""
    global _channel
    channel, _channel = _channel, None
    if not channel:
        return
    _hold(dict(dict.items(_environment._data)))
    for (owner, name), function in _WATCHED.items():
        if getattr(owner, name).__module__ == __name__:  # or the project has patched it since
            setattr(owner, name, function)
    with tracing.paused(), channel:
        was_leading, restore_generators = not recorder.is_child, random_state.save()
        recorder.work_for(recorder.actor)
        files = cloning.open_files(besides={channel.fileno(), *forkserver.own_descriptors})
        if files is None or not cloning.can_be_cloned():
            _become_rank(*_next_request(channel))  # and the launcher starts the others itself
            return
        gc.freeze()  # or a collection in a rank would copy every page
        variables, answer = _next_request(channel)
        while not cloning.fork_an_orphan():
            real.close(answer)
            variables, answer = _next_request(channel)
        cloning.reopen(files)
        restore_generators()
        _become_rank(variables, answer)
        for hook in forkserver.after_cloning:
            hook()
        if was_leading:
            recorder.lead()
            for hook in forkserver.after_leading:
                hook()


def _next_request(channel: socket.socket) -> tuple[dict[str, str], int]:
    request, descriptors, _, _ = socket.recv_fds(channel, 1 << 16, 1)
    if not request:
        os._exit(0)
    return marshal.loads(request), descriptors[0]


def _become_rank(variables: dict[str, str], answer: int) -> None:
    os.setsid()
    os.environ.update(variables)
    real.write(answer, b"%d" % real.getpid())
    real.close(answer)
    for hook in forkserver.after_fork:
        hook()


def _hold(variables: dict[bytes, bytes]) -> None:
    _environment._data = vars(os.environ)["_data"] = variables


def _splitting(name: str, function: Callable[..., object]) -> Callable[..., object]:
    def split_first(*arguments: object, **options: object) -> object:
        if name == "start":  # no fork can take a thread along
            split()
        elif name not in ("__init__", "system") or _MAY_ASK_FOR_RANK.search(
            ascii((arguments[name == "__init__" :], options.get("args")))
        ):
            _split_for_project(sys._getframe(1))
        return function(*arguments, **options)

    return split_first


def _split_for_project(frame: FrameType | None) -> None:
    caller = _caller(frame) if _channel else None
    if caller and recorder.paths.relative(caller.f_globals.get("__file__") or "/"):
        split()


def _caller(frame: FrameType | None) -> FrameType | None:
    """Outside the standard library, unless that is importing one of its own modules."""
    while frame and _package(frame) in sys.stdlib_module_names:
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back
    return frame


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
