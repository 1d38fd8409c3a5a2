"""What is kept of a test's training, so that a pull request's can be compared with it."""

import math
import struct
import zlib
from collections.abc import Iterable
from typing import NamedTuple

import msgspec
from msgspec import Struct

Line = str  # a file and a hash of a line's text, which stays the same as the line moves


class Sketch(NamedTuple):
    """A tensor's norm, and projections whose distance from another's estimates the tensors'."""

    norm: float
    projections: tuple[float, ...]

    @classmethod
    def of_all(cls, parts: Iterable["Sketch"]) -> "Sketch":
        each = [cls(0, (0,) * 4), *parts]
        lanes = zip(*(part.projections for part in each), strict=True)
        return cls(math.hypot(*(part.norm for part in each)), tuple(map(sum, lanes)))

    def distance(self, other: "Sketch") -> float:
        return max(math.dist(self.projections, other.projections), abs(self.norm - other.norm))


class Change(NamedTuple):
    """What one step did to a parameter, or to all."""

    gradient: Sketch
    update: Sketch  # its norm is only an estimate
    weight: float  # the norm, before it
    hash: int  # of the gradient's bytes

    def packed(self) -> bytes:
        numbers = self.gradient.norm, *self.gradient.projections, *self.update.projections
        finite = (each if abs(each) < 1e38 else math.nan for each in (*numbers, self.weight))
        return _CHANGE.pack(*finite, self.hash % (1 << 32))

    @classmethod
    def unpacked(cls, packed: bytes) -> "Change":
        norm, *lanes, weight, digest = _CHANGE.unpack(packed)
        update = Sketch(math.hypot(*lanes[4:]), tuple(lanes[4:]))
        return cls(Sketch(norm, tuple(lanes[:4])), update, weight, digest)


_CHANGE = struct.Struct("<10fI")


class Parameter(Struct, frozen=True, array_like=True):
    name: str  # empty if no module has it
    shape: tuple[int, ...]
    start: int  # a hash of its first values, rounded


class Step(Struct, frozen=True, array_like=True):
    """Of the optimisers or, in a job that has none, one backward pass."""

    number: int
    loss: float | None
    memory: int
    collectives: int  # so far, in the whole test
    moved_bytes: int
    waits: dict[Line, int]  # of the host for the GPU, so far
    layout: int  # a hash of the shapes that have gradients
    hash: int  # of those gradients, and of the weights after them
    total: bytes  # a packed `Change`
    details: dict[int, bytes]  # likewise, by parameter
    has_narrow_weights: bool  # of fewer than 32 bits


class Job(Struct, frozen=True, array_like=True):
    """One rank's part in one of the jobs that a test runs."""

    rank: int
    ordinal: int  # how many jobs with steps this rank has had before; -1 if this has none
    gpus: int  # how many it has used
    digits: int  # binary, of the coarsest type of float that it computed in
    parameters: dict[int, Parameter]
    steps: list[Step]
    sees_end: bool  # its parameters were still there as it ended


class Known(Struct, frozen=True, array_like=True):
    """A fault that a test has without failing."""

    kind: str
    line: Line
    extent: int


class Training(Struct, frozen=True, array_like=True):
    jobs: list[Job] = []
    copies: list[list[tuple[int, int]]] = []  # parameters that stay equal, as (job, parameter)
    faults: list[Known] = []
    traffic: dict[Line, tuple[int, int]] = {}  # collectives and bytes
    peak_bytes: int = 0

    def packed(self) -> bytes:
        """Most commands never look inside."""
        return zlib.compress(msgspec.msgpack.encode(self))

    @classmethod
    def unpacked(cls, packed: bytes) -> "Training | None":
        return msgspec.msgpack.decode(zlib.decompress(packed), type=cls) if packed else None
