"""The fork server: imports torch once, and forks a rank for each request of a launcher."""

from __future__ import annotations

import atexit
import builtins
import fcntl
import gc
import io
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import time
import weakref
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import ModuleType

from _fastci import forkserver
from _fastci.forkserver.pool import READ_AT_START, Launch
from _fastci.forkserver.preload import Preloaded

_LARGEST_REQUEST = 1 << 20
_IDLE_SECONDS = 60
_POLL_SECONDS, _LONGEST_WAIT_SECONDS = 0.005, 10  # a destructor may wait for another rank's
_socket, _sleep = socket.socket, time.sleep  # a test may leave them mocked


def main() -> None:
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
    _close_inherited()
    if "FASTCI_LOGS" in os.environ:
        from _fastci.trace.recorder import current

        current.load()  # FastCI stops the processes that have a log
    atexit.register(_wait_for_turn_to_exit)
    gc.disable()
    # A rank will import the test's module.
    preloaded = Preloaded(sys.argv[1:] + ["pytest"] * ("FASTCI_LOGS" in os.environ))
    for finaliser in vars(weakref.finalize)["_registry"]:
        finaliser.atexit = False  # each rank would unregister thousands of torch's operators
    gc.freeze()  # or a collection in a rank would copy every page
    gc.enable()
    if "triton" in preloaded.packages:  # its bindings would list all that was frozen as leaked
        atexit.register(gc.unfreeze)
    launch = _serve(preloaded)
    forkserver.is_rank = True
    _run(launch, preloaded)


def _close_inherited() -> None:
    """A test may wait for the end of a pipe that it gave the launcher, or for a lock."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # the listing's own
            if descriptor > 2 and os.get_inheritable(descriptor):
                os.close(descriptor)


def _wait_for_turn_to_exit() -> None:
    """Tearing torch down copies most of the server's pages, so each core does one rank at a time.

    A turn is the name of a socket, which is free again when its process has gone.
    """
    turns = [f"\0fastci-exit-{os.getppid()}-{core}" for core in os.sched_getaffinity(0)]
    held = _socket(socket.AF_UNIX)
    for turn in turns * int(_LONGEST_WAIT_SECONDS / _POLL_SECONDS / len(turns)):
        try:
            held.bind(turn)
            break
        except OSError:
            _sleep(_POLL_SECONDS)
    held.detach()


def _serve(preloaded: Preloaded) -> Launch:
    """Returns only in a rank."""
    channel = socket.socket(fileno=os.dup(0))
    is_lasting = channel.type == socket.SOCK_DGRAM  # so no launcher's end closes it
    if is_lasting:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        if is_lasting and not select.select([channel], [], [], _IDLE_SECONDS)[0]:
            os._exit(0)
        request, descriptors, _, _ = socket.recv_fds(channel, _LARGEST_REQUEST, 253)
        if not request:
            os._exit(0)
        launch = Launch(*marshal.loads(request))
        if preloaded.fits(launch.environment) and not _shadows(launch, preloaded.packages):
            if not (middle := os.fork()):
                channel.close()
                _stand_by_for_status(*descriptors) if is_lasting else _leave_an_orphan()
                _take_on(launch, *descriptors)
                return launch
            if not is_lasting:
                os.waitpid(middle, 0)
        for descriptor in descriptors:
            os.close(descriptor)


def _leave_an_orphan() -> None:
    middle = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == middle:
        time.sleep(0.001)


def _stand_by_for_status(answer: int, *given: int) -> None:
    """Returns only in the rank."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (rank := os.fork()):
        return
    try:
        for descriptor in (0, *given):
            os.close(descriptor)
        os.write(answer, b" %d" % os.waitstatus_to_exitcode(os.waitpid(rank, 0)[1]))
    finally:
        os._exit(0)


def _first_on_path(launch: Launch) -> str:
    entry = launch.command[1 + len(launch.flags)]
    if entry in ("-c", "-m"):
        return launch.folder if entry == "-m" else ""
    return os.path.dirname(os.path.realpath(os.path.join(launch.folder, entry)))


def _shadows(launch: Launch, packages: set[str]) -> bool:
    folder = _first_on_path(launch) or launch.folder
    present = {name.removesuffix(".py") for name in os.listdir(folder)} & packages
    endings = ".py", "/__init__.py"
    return any(os.path.isfile(f"{folder}/{name}{end}") for name in present for end in endings)


def _take_on(launch: Launch, answer: int, *given: int) -> None:
    if launch.new_session:
        os.setsid()
    os.chdir(launch.folder)
    os.write(answer, str(os.getpid()).encode())
    clear = max(*given, *launch.descriptors) + 1
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, clear) for descriptor in given]
    for descriptor in (answer, *given):
        os.close(descriptor)
    for descriptor, number in zip(moved, launch.descriptors, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    if isinstance(sys.stdout, io.TextIOWrapper) and os.isatty(1):
        sys.stdout.reconfigure(line_buffering=True)
    os.environ.clear()
    os.environ.update(launch.environment)
    if launch.parent:
        forkserver.take_for_parent(launch.parent)
    for hook in forkserver.after_fork:
        hook()


def _run(launch: Launch, preloaded: Preloaded) -> None:
    entry, *arguments = launch.command[1 + len(launch.flags) :]
    sys.orig_argv = launch.command
    sys.argv = [entry, *arguments[entry in ("-c", "-m") :]]
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, _first_on_path(launch))
    program = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    vars(program)["__builtins__"] = builtins
    sys.audit("fastci.new_program")
    # A worker's parent ran the same modules, so the variables that they set were in the request.
    if entry != "-c":
        _allow_new_start(launch, preloaded)
    if entry == "-c":
        exec(arguments[0], vars(program))
    elif entry == "-m":
        vars(runpy)["_run_module_as_main"](arguments[0])
    else:
        path = program.__file__ = os.path.join(launch.folder, entry)
        loader = program.__loader__ = SourceFileLoader("__main__", path)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(program))


def _allow_new_start(launch: Launch, preloaded: Preloaded) -> None:
    """The program may set a variable for torch to read as it loads, and it is loaded already."""

    def before_torch() -> None:
        changed = {name for name, _ in os.environ.items() ^ launch.environment.items()}
        if any(map(READ_AT_START.match, changed)) or not preloaded.fits(os.environ):
            os.chdir(launch.folder)
            parent = {"FASTCI_PARENT": str(launch.parent)} if launch.parent else {}
            os.execve(sys.executable, launch.command, launch.environment | parent)

    preloaded.before_torch = before_torch
