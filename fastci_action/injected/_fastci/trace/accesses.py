"""Notes the files and packages that the project opens, lists or looks for."""

from __future__ import annotations

import os
import sys

from _fastci.runtime.paths import MACHINERY
from _fastci.trace import audit, variables
from _fastci.trace.programs import (
    is_called_by_project,
    note_own_entry,
    note_program,
    note_replacement,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from _fastci.trace.recorder import Recorder

# Parts of those that also read a data file for whoever calls them.
_GO_BETWEENS = {"_pytest._py.error", "_pytest._py.path", "_pytest.pytester", "linecache", "runpy"}
_PY_PATH = ("_pytest._py.",)
_AUDITED = {
    *("exec", "open", "os.listdir", "os.scandir", "sqlite3.connect", "socket.bind"),
    *("os.system", "subprocess.Popen", "pickle.find_class", "fastci.new_program"),
    *("os.exec", "os.mkdir", "os.putenv", "import", "ctypes.dlopen"),
}
# Parts of paths that no two tests share: those of tmp_path and tempfile, and devices.
_PRIVATE = ("/pytest-of-", "/tmp/tmp", "/dev/")
# What a library reads there describes the machine.
_SYSTEM = ("/etc/", "/usr/", "/lib", "/bin/", "/sbin/", "/var/")
_LOADERS = ("importlib._bootstrap", "_frozen_importlib")
_PASS_A_NAME_ON = ("importlib", "_frozen_importlib", "unittest.mock")
_METADATA = ("importlib.metadata", "importlib_metadata")
_DESCRIPTIONS = (".dist-info/METADATA", ".egg-info/PKG-INFO")


def start(recorder: Recorder) -> None:
    def touch(how: str, target: Any, caller: FrameType | None) -> None:
        if caller is None or not isinstance(target, (str, bytes, os.PathLike)):
            return
        name = os.fsdecode(target)
        is_data = how == "opened" and not name.endswith(".py") and ".pyc" not in name
        if is_data and name.endswith(_DESCRIPTIONS) and _is_for_test(caller, is_data, _METADATA):
            package = name.split("/")[-2].removesuffix(".egg-info").partition("-")[0]
            recorder.touch(how, f"<metadata> {package}", caller)
        if "\0" not in name and _is_for_test(caller, is_data, () if how == "opened" else _PY_PATH):
            path = recorder.paths.relative(name)
            if path is None and (path := recorder.paths.outside(name)):
                is_machine = path.startswith(_SYSTEM) and not is_called_by_project(recorder, caller)
                path = None if is_machine else path
            if path is not None:
                recorder.touch(how, path, caller)

    def load(file: Any, is_traced: bool) -> None:
        """Code in a file that git may not list."""
        if isinstance(file, str) and "/" in file and "\0" not in file and file[0] != "<":
            path = recorder.paths.relative(file)
            if path is None and (outside := recorder.paths.outside(file)):
                recorder.load(outside)
            elif path and not is_traced:
                recorder.load(path)
            elif file.endswith("/pytest_randomly/__init__.py"):  # pytest's finder answers first
                recorder.load("<package> pytest_randomly")

    def write(target: Any, caller: FrameType | None) -> None:
        """Another test may use the same name, if it is the project's choice."""
        if caller and isinstance(target, (str, bytes, os.PathLike)):
            name = os.fsdecode(target)
            if "\0" in name or any(part in name for part in _PRIVATE):
                return
            is_ours = recorder.unit_of(caller.f_code) or recorder.paths.relative(name) is not None
            if is_ours and _is_for_test(caller, is_data=False):
                recorder.note("writes", "")

    def on_audit(event: str, arguments: tuple[Any, ...], caller: FrameType | None) -> None:
        if event == "open":
            if arguments[2] & os.O_ACCMODE != os.O_WRONLY:
                touch("opened", arguments[0], caller)
            if arguments[2] & os.O_ACCMODE != os.O_RDONLY:
                write(arguments[0], caller)
        elif event == "os.mkdir":
            write(arguments[0], caller)
        elif event == "os.putenv":
            if arguments[0] == b"MASTER_PORT":
                recorder.note("port", "")
        elif event == "exec":
            load(getattr(arguments[0], "co_filename", None), is_traced=True)
        elif event in ("import", "ctypes.dlopen"):  # the first has a file only for an extension
            load(arguments[event == "import"], is_traced=False)
        elif event == "sqlite3.connect":
            touch("opened", arguments[0], caller)
        elif event == "socket.bind":
            if isinstance(arguments[1], tuple):
                recorder.note("free-port" if arguments[1][1:2] == (0,) else "port", "")
        elif event == "subprocess.Popen":
            note_program(recorder, arguments[1], arguments[2], caller)
        elif event == "os.system":
            note_program(recorder, ["/bin/sh", "-c", arguments[0]], None, caller)
        elif event == "os.exec":
            note_replacement(recorder, arguments[0])
        elif event == "fastci.new_program":  # a rank that was forked, and now has its own script
            note_own_entry(recorder)
        elif event == "pickle.find_class":
            recorder.note("opened", f"<name> {arguments[1].partition('.')[0]}")
        else:
            touch("listed", arguments[0] or ".", caller)

    class LookUp:
        """Stands in for a function that has no audit event. In a class it is no method."""

        def __init__(self, name: str) -> None:
            self.__name__, self.__module__, self.__wrapped__ = name, "os", getattr(os, name)

        def __call__(self, path: Any, *more: Any, **options: Any) -> Any:
            touch("probed", path, sys._getframe().f_back)
            return self.__wrapped__(path, *more, **options)

        def __reduce__(self) -> str:
            return self.__name__

    searched: list[str] = []

    class PackageWatcher:
        """Sees failed imports too: installing an optional package changes what runs."""

        @staticmethod
        def find_spec(name: str, path: object = None, _target: object = None) -> None:
            if path is None and name not in sys.stdlib_module_names:
                recorder.load(f"<package> {name}")
            if path is None and sys.path != searched:
                searched[:] = sys.path
                folders = (recorder.paths.relative(str(each)) for each in searched)
                recorder.load(*(f"<path> {each}" for each in folders if each is not None))

    class LastResort:
        """Is asked for a module that the other finders lack, and that a change may add."""

        @staticmethod
        def find_spec(name: str, path: Any = None, _target: object = None) -> None:
            if any(recorder.paths.relative(str(each)) is not None for each in path or ()):
                recorder.load(f"<missed> {name.rpartition('.')[2]}")
            folders = () if name in sys.stdlib_module_names else sys.path
            for folder in map(str, folders if path is None else path):
                stem = os.path.join(folder, name.rpartition(".")[2])
                for file in (f"{stem}.py", f"{stem}/__init__.py"):
                    if found := recorder.paths.relative(file) or recorder.paths.outside(file):
                        recorder.note("probed", found)

    _watch_import_module(recorder)
    sys.meta_path.insert(0, PackageWatcher)
    sys.meta_path.append(LastResort)
    audit.listen(_AUDITED, on_audit)
    variables.start(recorder)
    for look_up in map(LookUp, ("stat", "lstat", "access")):
        for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if look_up.__wrapped__ in abilities:
                abilities.add(look_up)
        setattr(os, look_up.__name__, look_up)
    if recorder.is_child:
        note_own_entry(recorder)


def _watch_import_module(recorder: Recorder) -> None:
    """No finder hears of a module that is loaded already. This hook adds no frame to an import."""
    bootstrap = vars(sys.modules["_frozen_importlib"])
    check, noted = bootstrap["_sanity_check"], set()

    def check_and_note(name: Any, package: Any, level: int) -> None:
        check(name, package, level)
        caller: FrameType | None = sys._getframe(1)
        while caller and str(caller.f_globals.get("__name__")).startswith(_PASS_A_NAME_ON):
            caller = caller.f_back
        if caller and (path := recorder.paths.relative(caller.f_globals.get("__file__") or "/")):
            whole = bootstrap["_resolve_name"](name, package, level) if level else name
            fact = f"<fetched> {path} {whole.rpartition('.')[2]}"
            if (key := (str(recorder.actor), fact)) not in noted:
                noted.add(key)
                recorder.load(fact)

    bootstrap["_sanity_check"] = check_and_note


def _is_for_test(frame: FrameType | None, is_data: bool, through: tuple[str, ...] = ()) -> bool:
    """Judged by the nearest caller outside the standard library."""
    while frame:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if (is_data and module in _GO_BETWEENS) or module.startswith(through):
            frame = frame.f_back
            continue
        if package in MACHINERY or module.startswith(_METADATA):
            return False
        if module.startswith(_LOADERS):
            return is_data  # as pkgutil.get_data reads it
        if package not in sys.stdlib_module_names:
            break
        frame = frame.f_back
    return True
