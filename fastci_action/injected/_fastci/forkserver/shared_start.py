"""Lets several of a launcher's ranks be one pytest, until something would tell them apart.

That is the first look at a rank's variables or at the process's id, the first thread, or the end
of collection. Up to there the imports are made once, in the order and under the settings that a
new pytest has. The process then forks a clone for each rank, in the middle of whatever it does.
"""

from __future__ import annotations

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
from _fastci.forkserver.pytest_ranks import OF_A_JOB, OF_A_RANK
from _fastci.runtime.finalizers import freeze_unless_finalizing
from _fastci.runtime.import_hooks import after_import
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
# These copy the variables only to hand them to a child, or to put them back at once.
_HARMLESS = ("_fastci", "_fastci_devices", "_pytest", "torch")
_OF_A_JOB, _OF_A_RANK = ({name.encode() for name in each} for each in (OF_A_JOB, OF_A_RANK))
_environment: Any = os.environb
_channel: socket.socket | None = None
_ranks = 0  # that this process stands for, once the launcher has said so
_watched: list[tuple[object, str, object]] = []


class _Variables(dict[bytes, bytes]):
    """What `os.environ` holds, which lacks the launcher's until they are asked for."""

    def __missing__(self, name: bytes) -> bytes:
        if not _reveal(name):
            raise KeyError(name)
        return bytes(_environment[name])

    def __iter__(self) -> Iterator[bytes]:
        """As it loads, a library may look through them for names of its own, but keep no copy."""
        asking = sys._getframe(2)
        is_search = asking.f_code is not KeysView.__iter__.__code__ and _is_loading_library(asking)
        if not is_search and (caller := _caller(asking)) and _package(caller) not in _HARMLESS:
            split()
        return iter(dict.keys(_environment._data))

    def __setitem__(self, name: bytes, value: bytes) -> None:
        if _reveal(name):
            _environment[name] = value
        super().__setitem__(name, value)

    def __delitem__(self, name: bytes) -> None:
        _environment.__delitem__(name) if _reveal(name) else super().__delitem__(name)


def _reveal(name: bytes) -> bool:
    """Whether it was one that this process lacked."""
    if _channel and name in _OF_A_RANK:
        split()
    elif _channel and name in _OF_A_JOB and not _ranks:
        _await_job()
    else:
        return False
    return True


def _await_job(_torch: object = None) -> None:
    """This process may have started before the launcher knew the job's variables."""
    global _ranks
    if _channel and not _ranks:
        variables, _ranks = marshal.loads(_channel.recv(1 << 16) or os._exit(0))
        os.environ.update(variables)


def start(descriptor: int) -> None:
    global _channel
    _channel = socket.socket(fileno=descriptor)
    _channel.set_inheritable(False)
    _hold(_Variables(_environment._data))
    forkserver.split_ranks = split
    after_import("torch", _await_job)  # compiled code may look for them from here on
    audit.listen(_OF_ONE_PROCESS, lambda _event, _arguments, frame: _split_for_project(frame))
    _watch(Thread, "start", lambda _: split())  # no fork can take a thread along
    for owner, name in ((os, "getpid"), (os, "urandom"), (random, "_urandom")):
        _watch(owner, name, _split_for_project)
    _watch(random.Random, "seed", _split_for_project, lambda _, a=None, *__, **___: a is None)
    _watch(os, "system", _split_for_project, _may_ask_for_rank)
    _watch(subprocess.Popen, "__init__", _split_for_project, _may_start_one_that_asks)


def split() -> None:
    """Returns in each rank, which the launcher has asked for and adopts."""
    global _channel
    _await_job()
    channel, _channel = _channel, None
    if not channel:
        return
    _hold(dict(dict.items(_environment._data)))
    for owner, name, function in _watched:
        if getattr(owner, name).__module__ == __name__:  # or the project has patched it since
            setattr(owner, name, function)
    with tracing.paused(), channel:
        was_leading, restore_generators = not recorder.is_child, random_state.save()
        recorder.work_for(recorder.actor)
        files = cloning.clonable_files(own={channel.fileno()}) if _ranks > 1 else None
        if files is None or random_state.has_drawn_unseeded():
            _become_rank(*_next_request(channel))  # and the launcher starts the others itself
            return
        for hook in forkserver.before_splitting:
            hook()
        freeze_unless_finalizing(recorder.paths)
        _leave_orphans(channel, lambda: cloning.reopen(files))
        restore_generators()
        _become_rank(*_next_request(channel))
        for hook in forkserver.after_cloning:
            hook()
        if was_leading:
            recorder.lead()
            for hook in forkserver.after_leading:
                hook()


def _leave_orphans(channel: socket.socket, prepare: Callable[[], None]) -> None:
    """Returns in one for each rank. This process ends when the launcher asks, and adopts them."""
    start = real.getpid()
    for _ in range(_ranks):
        if not os.fork():
            prepare()
            while os.getppid() == start:
                real.sleep(0.002)
            return
    channel.recv(1, socket.MSG_PEEK)
    os._exit(0)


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


def _watch(
    owner: object,
    name: str,
    action: Callable[[FrameType], None],
    applies_to: Callable[..., object] = lambda *_, **__: True,
) -> None:
    """Until the split. The action is given the caller, if it `applies_to` the arguments."""
    function = getattr(owner, name)

    def watched(*arguments: object, **options: object) -> object:
        if applies_to(*arguments, **options):
            action(sys._getframe(1))
        return function(*arguments, **options)

    _watched.append((owner, name, function))
    setattr(owner, name, watched)


def _may_ask_for_rank(command: object) -> bool:
    """One such as git or nvcc gives every rank the same answer."""
    return bool(re.search(r"RANK|python|\.(py|sh)\b|\benv\b", ascii(command)))


def _may_start_one_that_asks(_popen: object, args: object = (), *_: object, **__: object) -> bool:
    return _may_ask_for_rank(args)


def _split_for_project(frame: FrameType | None) -> None:
    caller = _caller(frame) if _channel else None
    if caller and recorder.owns(caller):
        split()


def _is_loading_library(frame: FrameType | None) -> bool:
    while frame and not recorder.owns(frame) and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return bool(frame and not recorder.owns(frame) and _package(frame) != "__main__")


def _caller(frame: FrameType | None) -> FrameType | None:
    """Outside the standard library, unless that is importing one of its own modules."""
    while frame and _package(frame) in sys.stdlib_module_names:
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back
    return frame


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
