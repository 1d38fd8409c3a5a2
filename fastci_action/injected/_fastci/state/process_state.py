"""The settings of a process and its libraries that one test can leave for the next."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from _fastci.runtime.real_os import real
from _fastci.state.parts import SCALARS, Node, is_mock, label_of
from _fastci.state.versions import Versions

# Reached through their parents, so no module of the project need hold them.
PATCHED_OFTEN = (
    *("builtins", "os.path", "torch.cuda", "torch.distributed", "torch.nn.functional"),
    *("torch.nn.init", "torch.optim"),
)
LOGGER, NEW_LOGGER = "the logger ", (0, False, True)
PATCHED_CLASSES = (("torch", "Tensor"), ("torch.nn", "Module"))
_recursion_limit = sys.getrecursionlimit  # out of reach of mocks
_environ = vars(os.environ)  # a test may replace the object, and a shared start does its data
# pytest's, and those that torch sets for itself on first use.
_NOT_LEFT = (b"PYTEST_", b"FASTCI_", b"TORCHINDUCTOR_CACHE_DIR", b"TRITON_", b"CUDA_MODULE_LOADING")


def variables() -> dict[bytes, bytes]:
    found: dict[bytes, bytes] = dict(dict.items(_environ["_data"]))
    found.pop(b"PYTEST_CURRENT_TEST", None)
    return found


def named(found: dict[bytes, bytes]) -> Node:
    return Node(
        (f"${os.fsdecode(name)}", os.fsdecode(value))
        for name, value in found.items()
        if not name.startswith(_NOT_LEFT)
    )


class _Modules:
    def __init__(self) -> None:
        self._table = sys.modules
        self._versions, self._has_mock = Versions([self._table]), False

    def has_mock(self) -> bool:
        if self._versions.may_have_changed() or sys.modules is not self._table:
            self._has_mock = any(map(is_mock, set(map(type, list(sys.modules.values())))))
        return self._has_mock


_modules = _Modules()


def settings() -> Node:
    found = Node(
        {
            "sys.argv": label_of(tuple(vars(sys).get("argv", ()))),
            # Not their order: pytest puts a package's root first again, for its first test.
            "sys.path": tuple(sorted({str(e) for e in sys.path if "-packages" not in str(e)})),
            "sys.modules": _modules.has_mock(),
            "the recursion limit": _recursion_limit(),
            "the working folder": None,
            "mock's patches": 0,
        }
    )
    with suppress(FileNotFoundError):
        found["the working folder"] = real.getcwd()
    for module, read in _READERS.items():
        if type(sys.modules.get(module)) is ModuleType:
            with suppress(Exception):  # it is half imported, or a test has left a mock in it
                found.update(read(sys.modules[module]))
    return found


def _of_logging(logging: Any) -> dict[str, object]:
    named = list(logging.root.manager.loggerDict.items())
    return {
        "logging's level": (logging.root.level, logging.root.manager.disable),
        **{
            LOGGER + name: (each.level, each.disabled, each.propagate)
            for name, each in named
            if type(each) is not logging.PlaceHolder
        },
    }


def _of_multiprocessing(context: Any) -> dict[str, object]:
    """The default is filled in on first use."""
    method = context._default_context.get_start_method(allow_none=True)
    return {"the start method": method or context._default_context._default_context._name}


def _of_numpy(numpy: Any) -> dict[str, object]:
    printing = numpy.get_printoptions()
    return {
        "numpy's handling of errors": tuple(numpy.geterr().values()),
        "numpy's print options": tuple(map(printing.get, _PRINT_OPTIONS)),
    }


def _of_decimal(decimal: Any) -> dict[str, object]:
    context = decimal.getcontext()
    return {"decimal's context": (context.prec, context.rounding)}


def _of_torch(torch: Any) -> dict[str, object]:
    """From its core, since tests mock the functions around that."""
    core, hooks = torch._C, torch.nn.modules.module
    groups = sys.modules.get("torch.distributed.distributed_c10d")
    return {
        "torch's default type": str(core.get_default_dtype()),
        "torch's default device": (core._get_default_device(), core._len_torch_function_stack()),
        "torch's grad mode": (core.is_grad_enabled(), core.is_anomaly_enabled()),
        "torch's autocast": (core.is_autocast_enabled("cpu"), core.is_autocast_enabled("cuda")),
        "torch's backends": tuple(getattr(core, name, bool)() for name in _BACKEND_FLAGS),
        "torch's precision of matmul": _precision_of_matmul(core),
        "torch's global hooks": len(hooks._global_forward_hooks)
        + len(hooks._global_forward_pre_hooks),
        "the default process group": bool(groups and groups._default_pg_init_method),
        "the current GPU": core._cuda_getDevice() if torch.cuda._initialized is True else 0,
    }


def _precision_of_matmul(core: Any) -> object:
    with suppress(RuntimeError):  # it was set both in the old way and in the new
        return core._get_float32_matmul_precision()
    return None


_BACKEND_FLAGS = (
    *("_get_deterministic_algorithms", "_get_cudnn_enabled", "_get_cudnn_deterministic"),
    *("_get_flash_sdp_enabled", "_get_mem_efficient_sdp_enabled", "_get_math_sdp_enabled"),
)
_PRINT_OPTIONS = ("precision", "threshold", "linewidth", "suppress")
_READERS: dict[str, Callable[[Any], Mapping[str, object]]] = {
    "_csv": lambda csv: {"csv's limit on a field": csv.field_size_limit()},
    "_decimal": _of_decimal,
    "_locale": lambda locale: {"the locale": locale.setlocale(locale.LC_ALL)},
    "_socket": lambda socket: {"the sockets' time-out": socket.getdefaulttimeout()},
    "logging": _of_logging,
    "multiprocessing.context": _of_multiprocessing,
    "numpy": _of_numpy,
    "torch": _of_torch,
    "unittest.mock": lambda mock: {"mock's patches": len(mock._patch._active_patches)},
}


def patches_in(namespace: dict[str, Any], own_modules: set[str]) -> Node:
    """A library's public flags, and what is a mock or the project's. The rest is its own affair."""
    found = Node()
    for name, value in list(namespace.items()):
        kind = type(value)
        is_flag = kind in SCALARS and kind not in (str, type(None)) and name[:1] != "_"
        is_own = kind is FunctionType and value.__globals__.get("__name__") in own_modules
        if is_flag or is_own or is_mock(kind):
            found[name] = label_of(value)
    return found
