"""The compiled part: the functions that it offers, and those that it calls back."""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import torch

from _fastci_devices import torch_private
from _fastci_devices.build import compiler, launches

library = ctypes.CDLL(str(compiler.library_path()))
library.fastci_set_gpus.argtypes = [c_int]
library.fastci_set_generated.argtypes = [c_bool]
library.fastci_set_generated.restype = c_bool
library.fastci_watch.argtypes = [c_int64, c_void_p, c_size_t, c_bool]
library.fastci_set_ahead.argtypes = [c_bool]
library.fastci_unwatch.argtypes = [c_int64]
library.fastci_add_backend.argtypes = [c_char_p, c_int64]
library.fastci_resize.argtypes = [c_void_p, c_size_t]
library.fastci_resize.restype = c_bool
library.fastci_map_meter.argtypes = [c_char_p]
library.fastci_ledger.argtypes = [c_int]
library.fastci_ledger.restype = c_void_p
library.fastci_share.argtypes = [c_void_p, c_char_p, c_bool]
library.fastci_share.restype = c_char_p
library.fastci_install.argtypes = library.fastci_want_sites.argtypes = [c_int64]
library.fastci_set_internal.argtypes = library.fastci_set_capturing.argtypes = [c_bool]
library.fastci_set_internal.restype = c_bool
library.fastci_check_training.argtypes = library.fastci_count_host_waits.argtypes = [c_bool]
library.fastci_take_fates.argtypes = [c_int64, c_int, c_void_p]
library.fastci_value.argtypes = [c_void_p]
library.fastci_value.restype = c_double
for name in (
    *("test", "seed_for", "peak_site", "bytes_in_use"),
    *("site_of_survivors", "garbage_in", "follow_gradients"),
):
    getattr(library, f"fastci_{name}").restype = c_int64
launches.intercept().value = ctypes.cast(library.fastci_refuse_launch, c_void_p).value

_operators: Any = torch.library.Library("_fastci", "DEF")  # type: ignore[no-untyped-call]


@contextmanager
def internal() -> Iterator[None]:
    """For what the simulator does to a program's tensors, which is on none of its streams."""
    was = library.fastci_set_internal(True)
    try:
        with torch_private.plain_tensors():
            yield
    finally:
        library.fastci_set_internal(was)


def serve(schema: str, function: Callable[..., object]) -> None:
    """Make `function` the answer to `call_python` in `csrc/python.h`."""

    @functools.wraps(function)
    def kernel(*arguments: object) -> object:
        with torch_private.plain_tensors():
            return function(*arguments)

    torch_private.hide_from_dynamo(kernel)
    _operators.impl(_operators.define(schema), kernel, "CPU")
