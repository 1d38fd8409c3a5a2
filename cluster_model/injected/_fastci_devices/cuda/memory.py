"""Memory statistics and storages, on the counts of `csrc/memory.h`."""

from __future__ import annotations

import ctypes
import os
import uuid
from typing import Any

import torch

from _fastci_devices import settings, torch_private
from _fastci_devices.build import native

_FIGURES = "current", "peak", "allocated", "freed"
_TALLIES = "bytes", "requested_bytes", "blocks", "reserved_bytes"
_TALLY_OF = {
    **dict.fromkeys(("allocated_bytes", "active_bytes"), "bytes"),
    **dict.fromkeys(("allocation", "active", "segment"), "blocks"),
    "requested_bytes": "requested_bytes",
    "reserved_bytes": "reserved_bytes",
    "inactive_split": None,
    "inactive_split_bytes": None,
}


class _Tally(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in _FIGURES)


class _Ledger(ctypes.Structure):
    _fields_ = (*((name, _Tally) for name in _TALLIES), ("withheld", ctypes.c_int64))


def install() -> None:
    torch_private.replace_allocator(
        statistics=_statistics,
        free_and_total=lambda device: (
            settings.gpu().memory - _ledger(device).reserved_bytes.current,
            settings.gpu().memory,
        ),
        reset_peaks=_reset_peaks,
        reset_totals=_reset_totals,
        set_fraction=_set_fraction,
        empty_cache=_empty_cache,
    )
    torch_private.replace_storage_sharing(_share, _open_shared)
    _patch_storage()


def _ledger(device: int) -> _Ledger:
    if not 0 <= device < torch.cuda.device_count():
        raise RuntimeError(f"Invalid device argument {device}: did you call init?")
    return _Ledger.from_address(native.library.fastci_ledger(device))


def _tallies(device: int) -> list[_Tally]:
    return [getattr(_ledger(device), name) for name in _TALLIES]


def _statistics(device: int) -> dict[str, object]:
    ledger, none = _ledger(device), dict.fromkeys(_FIGURES, 0)
    statistics: dict[str, object] = {"oversize_allocations": none, "oversize_segments": none}
    for counter in ("alloc_retries", "ooms", "sync_all_streams", "device_alloc", "device_free"):
        statistics[f"num_{counter}"] = 0
    for name, tally in _TALLY_OF.items():
        figures = {key: getattr(getattr(ledger, tally), key) for key in _FIGURES} if tally else none
        statistics[name] = {"all": figures, "large_pool": figures, "small_pool": none}
    return {**statistics, "max_split_size": -1}


def _reset_peaks(device: int) -> None:
    for tally in _tallies(device):
        tally.peak = tally.current


def _reset_totals(device: int) -> None:
    for tally in _tallies(device):
        tally.allocated = tally.freed = 0


def _set_fraction(fraction: float, device: int) -> None:
    _ledger(device).withheld = int((1 - fraction) * settings.gpu().memory)


def _empty_cache() -> None:
    native.library.fastci_empty_cache()


def _share(storage: torch.UntypedStorage) -> bytes | None:
    path = os.fsencode(f"{settings.FOLDER}/{uuid.uuid4().hex}")
    return _move_to_file(storage, path, is_new=True) if storage.nbytes() else None


def _open_shared(device: int, path: bytes, size: int) -> torch.UntypedStorage:
    storage = torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
    _move_to_file(storage, path, is_new=False)
    return storage


def _move_to_file(storage: torch.UntypedStorage, path: bytes, *, is_new: bool) -> bytes:
    address = torch_private.storage_address(storage)
    file: bytes | None = native.library.fastci_share(address, path, is_new)
    if not file:
        raise RuntimeError(f"Cannot share a simulated GPU's tensor through {os.fsdecode(path)}")
    return file


def _patch_storage() -> None:
    """These two call CUDA directly on a CUDA wheel, and refuse on a CPU wheel."""
    storage: Any = torch.UntypedStorage
    new, resize = storage.__new__, storage.resize_

    def new_storage(cls: type, *arguments: Any, **options: Any) -> object:
        device = options.get("device")
        if device is None or torch.device(device).type != "cuda":
            return new(cls, *arguments, **options)
        content = arguments[0] if arguments else 0
        make: Any = torch.empty if isinstance(content, int) else torch.tensor
        with torch_private.plain_tensors():
            return make(content, dtype=torch.uint8, device=device).untyped_storage()

    def resize_(self: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        if self.device.type != "cuda":
            resize(self, size)
        elif not native.library.fastci_resize(torch_private.storage_address(self), size):
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        return self

    storage.__new__, storage.resize_ = staticmethod(new_storage), resize_
