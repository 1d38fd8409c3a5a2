"""A process that imports torch once, and forks a rank for each request of `forking.py`."""

from __future__ import annotations

import atexit
import builtins
import copy
import ctypes
import fcntl
import gc
import io
import marshal
import os
import runpy
import socket
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

import _fastci_devices
from _fastci_devices import forking, settings
from _fastci_devices.forking import Launch

_READ_AFRESH = {"CUDA_VISIBLE_DEVICES"}
_SET_BY_PLUGIN = {"FASTCI_LAUNCHER", "FASTCI_SESSION"}  # for the rank's own children
_LARGEST_REQUEST = 1 << 20


class _Preloaded:
    """Libraries that stay out of `sys.modules` until the rank imports them."""

    def __init__(self, modules: list[str]) -> None:
        self.before_torch: Callable[[], None] = lambda: None
        self._on_reveal: dict[str, str] | None = None
        before, given = set(sys.modules), dict(os.environ)
        atexit.register(self._abandon)  # the first registered runs last
        with _variables_read() as read:
            for name in modules:
                import_module(name)
            self._with_torch = set(sys.modules)
            if "FASTCI_LOGS" in os.environ:  # a rank will import the test's module
                import_module("pytest")
        self._variables = {name: given.get(name) for name in read - _READ_AFRESH}
        self._exported = os.environ.items() - given.items()
        self._torch: Any = sys.modules["torch"]
        self._cuda: Any = sys.modules["_fastci_devices.cuda"]
        self.packages = {_package(name) for name in sys.modules.keys() - before}
        libraries = self.packages - sys.stdlib_module_names - set(map(_package, before))
        libraries = {name for name in libraries if getattr(sys.modules.get(name), "__spec__", None)}
        names = [name for name in sys.modules if _package(name) in libraries - {"__mp_main__"}]
        self._hidden = {name: sys.modules.pop(name) for name in names}
        self._all = dict(self._hidden)
        sys.meta_path.insert(0, self)

    def _abandon(self) -> None:
        """Taking them apart at exit would copy every page, and last longer than most tests."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._all))
        for name in self._all:
            sys.modules.pop(name, None)
        # Once Python has ended, nanobind would print a list of what was left.
        ctypes.pythonapi.Py_AtExit(self._cuda.native.library.fastci_close_stderr)

    def fits(self, environment: Any) -> bool:
        return all(environment.get(name) == value for name, value in self._variables.items())

    def is_outdated(self) -> bool:
        """Whether torch is yet to be imported, or a variable that was read has been set since."""
        if self._on_reveal is None:
            return True
        is_changed = any(os.environ.get(n) != self._on_reveal.get(n) for n in self._variables)
        return is_changed and not self._torch.distributed.is_initialized()

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        spec: Any = copy.copy(getattr(self._hidden.get(name), "__spec__", None))
        if spec:
            spec.loader = _Revealer(spec.loader, self._reveal)
        return spec  # type: ignore[no-any-return]

    def _reveal(self, package: str) -> None:
        if package == "torch":
            self.before_torch()
            os.environ.update(self._exported)
            self._on_reveal = dict(os.environ)
            self._torch.default_generator.seed()
            self._cuda.count_devices()
        also = self._with_torch if package == "torch" else ()
        names = [name for name in self._hidden if _package(name) == package or name in also]
        shown = {name: self._hidden.pop(name) for name in names}
        sys.modules.update(shown)
        if "numpy.random" in shown:
            shown["numpy.random"].seed()


class _Revealer:
    def __init__(self, loader: object, reveal: Callable[[str], None]) -> None:
        self._loader, self._reveal = loader, reveal

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, stand_in: ModuleType) -> None:
        self._reveal(_package(stand_in.__name__))


@contextmanager
def _variables_read() -> Iterator[set[str]]:
    """Those asked for by name. A copy of them all is only on its way to a child process."""
    variables: Any = type(os.environ)
    look_up, iterate = variables.__getitem__, variables.__iter__
    read: set[str] = set()
    listed: dict[int, str] = {}

    def noting(self: object, name: str) -> object:
        if id(name) not in listed:
            read.add(name)
        return look_up(self, name)

    variables.__getitem__ = noting
    variables.__iter__ = lambda self: (listed.setdefault(id(name), name) for name in iterate(self))
    yield read
    variables.__getitem__, variables.__iter__ = look_up, iterate


def _package(module: str) -> str:
    return module.partition(".")[0]


def main() -> None:
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
    preloaded = _Preloaded(sys.argv[1:])
    for finaliser in vars(weakref.finalize)["_registry"]:
        finaliser.atexit = False  # each rank would unregister thousands of torch's operators
    gc.freeze()  # or a collection in a rank would copy every page
    launch = _serve(preloaded)
    forking.is_rank = True
    _skip_preloaded_destructors()
    _run(launch, preloaded)


def _skip_preloaded_destructors() -> None:
    """Exit handlers run newest first, so those of libraries that the rank loads still do."""
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)  # is given the status
    libc.__cxa_atexit(libc.fflush, None, None)


def _serve(preloaded: _Preloaded) -> Launch:
    """Returns only in a rank."""
    channel = socket.socket(fileno=os.dup(0))
    while True:
        request, descriptors, _, _ = socket.recv_fds(channel, _LARGEST_REQUEST, 253)
        if not request:
            os._exit(0)
        launch = Launch(*marshal.loads(request))
        if preloaded.fits(launch.environment) and not _shadows(launch, preloaded.packages):
            if not (middle := os.fork()):
                channel.close()
                _leave_an_orphan()
                _take_on(launch, *descriptors)
                return launch
            os.waitpid(middle, 0)
        for descriptor in descriptors:
            os.close(descriptor)


def _leave_an_orphan() -> None:
    middle = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == middle:
        time.sleep(0.001)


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
    settings.reread()


def _run(launch: Launch, preloaded: _Preloaded) -> None:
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
        _allow_new_start(launch, preloaded, is_pytest=[entry, *arguments[:1]] == ["-m", "pytest"])
    if entry == "-c":
        exec(arguments[0], vars(program))
    elif entry == "-m":
        vars(runpy)["_run_module_as_main"](arguments[0])
    else:
        path = program.__file__ = os.path.join(launch.folder, entry)
        loader = program.__loader__ = SourceFileLoader("__main__", path)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(program))


def _allow_new_start(launch: Launch, preloaded: _Preloaded, is_pytest: bool) -> None:
    """The program may set a variable for torch to read as it loads, and it is loaded already."""
    captured = {number: os.dup(number) for number in range(3) if is_pytest}

    def start_again() -> None:
        for number, original in captured.items():
            os.dup2(original, number)
        os.chdir(launch.folder)
        os.execve(sys.executable, launch.command, launch.environment)

    def before_torch() -> None:
        changed = {name for name, _ in os.environ.items() ^ launch.environment.items()}
        changed -= _SET_BY_PLUGIN
        if any(map(forking.READ_AT_START.match, changed)) or not preloaded.fits(os.environ):
            start_again()

    def before_tests() -> None:
        if preloaded.is_outdated():  # once a test has run, it is too late
            start_again()

    preloaded.before_torch = before_torch
    if is_pytest:
        _fastci_devices.before_tests = before_tests
