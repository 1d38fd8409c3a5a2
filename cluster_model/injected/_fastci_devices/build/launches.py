"""Loads `csrc/launches.cpp`, without importing torch."""

import ctypes
from pathlib import Path

from _fastci_devices import settings
from _fastci_devices.build import cache_key


def library_path() -> Path:
    return Path(settings.CACHE, cache_key.driver_folder_name(), "launches.so")


def intercept() -> ctypes.c_void_p:
    """Returns the place for the function that every launch will call."""
    library = ctypes.CDLL(str(library_path()), ctypes.RTLD_GLOBAL)
    return ctypes.c_void_p.in_dll(library, "fastci_on_launch")
