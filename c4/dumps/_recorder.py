"""The format of PyTorch's Flight Recorder, as a pickle or as JSON."""

import io
import pickle
from typing import Any, NoReturn

import msgspec


class Unreadable(ValueError):
    """A file or folder that cannot be diagnosed. The message says why."""


class Entry(msgspec.Struct, gc=False):
    process_group: tuple[str, str]  # its name, which all ranks share, and its description
    collective_seq_id: int
    profiling_name: str
    pg_id: int = 0  # counts the groups of this process alone
    record_id: int = 0
    p2p_seq_id: int = 0
    is_p2p: bool = False
    input_sizes: tuple[tuple[int, ...], ...] = ()
    output_sizes: tuple[tuple[int, ...], ...] = ()
    input_dtypes: tuple[str, ...] = ()
    output_dtypes: tuple[str, ...] = ()
    state: str = "scheduled"
    retired: bool = False
    time_created_ns: int = 0
    time_discovered_completed_ns: int | None = None
    timeout_ms: int = 0
    frames: Any = ()  # innermost first; checking them all would cost more than everything else


class Config(msgspec.Struct):
    ranks: str | tuple[int, ...]  # torch writes a string, "[0, 8]"


class Status(msgspec.Struct):
    last_enqueued_collective: int
    last_completed_collective: int


class Recording(msgspec.Struct):
    version: str
    pg_config: dict[str, Config]
    pg_status: dict[int, Status] = {}
    entries: list[Entry] = []


class _DataOnly(pickle.Unpickler):
    """Code runs only through classes and functions that a pickle names, and a dump names none."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and a dump holds only data")


def from_pickle(content: bytes) -> Recording:
    try:
        # Without the buffer's `peek`, each opcode is a call to `read`, which takes 4 times as long.
        data = _DataOnly(io.BufferedReader(io.BytesIO(content))).load()
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise Unreadable(f"a damaged or foreign pickle ({error})") from error
    return _checked(msgspec.convert(data, Recording, strict=False))


def from_json(text: str) -> Recording:
    return _checked(msgspec.json.decode(text, type=Recording, strict=False))


def _checked(recording: Recording) -> Recording:
    if not recording.version.startswith("2."):
        raise Unreadable(f"a dump of version {recording.version}, and only 2.x can be read")
    return recording
