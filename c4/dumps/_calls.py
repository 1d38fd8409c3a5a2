"""What a recorded entry asked for, and from which line of the project."""

import math
import re
from functools import lru_cache
from operator import itemgetter
from pathlib import PurePath
from typing import NamedTuple

from c4._records import Stack
from c4.dumps._recorder import Entry

_FRAME = itemgetter("filename", "line", "name")
_LIBRARY = re.compile(r"/torch/(distributed|autograd|nn|optim|utils|_\w+)[/.]|/lib/python3\.\d+/")
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_TRANSFER = re.compile(r"send (\d+)->(\d+)|recv (\d+)<-(\d+)")
# Their members rightly give different sizes.
_UNEVEN = re.compile(r"all_to_all|_v$")
_ALIASES = {"all_reduce_barrier": "barrier", "allreduce_coalesced": "all_reduce_coalesced"}
_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
}


class Call(NamedTuple):
    name: str
    arguments: str
    ends: tuple[int, ...]  # a transfer's sender and receiver, as indices within the group
    location: str | None = None
    caller: str | None = None


def call_of(entry: Entry, root: str) -> Call:
    # Only the root of a scatter has an input.
    scatter = entry.profiling_name.endswith(":scatter")
    sizes = entry.output_sizes if scatter else entry.input_sizes
    dtypes = entry.output_dtypes if scatter else entry.input_dtypes
    return _call(entry.profiling_name, sizes, dtypes, *_lines(entry, root))


@lru_cache(maxsize=1 << 16)
def _call(
    title: str, sizes: tuple[tuple[int, ...], ...], dtypes: tuple[str, ...], *lines: str
) -> Call:
    title = title.partition(":")[2] or title
    ends: tuple[int, ...] = ()
    if match := _TRANSFER.fullmatch(title):
        ends = (int(match[1]), int(match[2])) if match[1] else (int(match[4]), int(match[3]))
    name = re.sub(r"^_|_base$|_single$", "", title.partition(" ")[0])
    types = [_DTYPES.get(dtype, dtype.lower()) for dtype in dtypes]
    # Elements are counted, since a backend does not see shapes.
    tensors = [f"{math.prod(size)} x {dtype}" for size, dtype in zip(sizes, types, strict=False)]
    arguments = ", ".join(types[:1] if _UNEVEN.search(name) else tensors)
    name = _ALIASES.get(name, name)
    return Call(name, "" if name == "barrier" else arguments, ends, *lines)


def _lines(entry: Entry, root: str) -> list[str]:
    """The project's two innermost lines. If all of it is installed, the innermost outside torch."""
    own: list[str] = []
    installed: list[str] = []
    for frame in entry.frames:
        if source := _source(frame["filename"], root):
            (installed if source[1] else own).append(f"{source[0]}:{frame['line']}")
            if len(own) == 2:
                break
    return own or installed[:1]


def stack_of(entry: Entry, root: str) -> Stack:
    return _stack(tuple(map(_FRAME, entry.frames)), root)


@lru_cache(maxsize=1 << 12)  # so that ranks share one copy
def _stack(frames: tuple[tuple[str, int, str], ...], root: str) -> Stack:
    sources = [(_source(filename, root), line, name) for filename, line, name in reversed(frames)]
    return tuple(f"{source[0]}:{line} in {name}" for source, line, name in sources if source)


@lru_cache(maxsize=1 << 12)
def _source(filename: str, root: str) -> tuple[str, bool] | None:
    """The name to show for a file of Python, and whether it is an installed package's."""
    path, (*folders, name) = PurePath(filename), _INSTALLED.split(filename)
    if path.suffix != ".py":
        return None
    if folders:
        return None if name.startswith("torch/") else (name, True)
    if _LIBRARY.search(filename):
        return None
    return str(path.relative_to(root) if path.is_relative_to(root) else path), False
