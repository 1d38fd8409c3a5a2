"""What processes tell the hub. `_fastci_devices.hub.connection` is the other end.

A message is one frame of JSON, followed by as many frames of raw bytes as its `blobs` says.
"""

from typing import Literal

import msgspec

from c4 import Failure, Group


class _Message(msgspec.Struct, tag_field="verb", tag=str.lower, kw_only=True):
    session: str
    at: float
    blobs: int = 0


class Use(_Message):
    device: int


class Exit(_Message):
    """A launcher's worker has ended, so no world that lacks it will see it join."""

    launch: str
    index: int
    failure: Failure | None


class Death(_Message):
    """A launcher found one of its workers dead."""

    pid: int
    failure: Failure


class Arm(_Message):
    """A test asks for faults, until `Disarm` or the connection's end. Both are answered."""

    test: str
    pid: int
    injections: list[str]


class Disarm(_Message):
    pass


class StackDump(msgspec.Struct):
    """On `signal`, a rank writes its stack to `file` and dies."""

    signal: int
    file: str
    foreign: list[str]  # for `stacks.Sources`


class Join(_Message):
    world: str
    rank: int
    size: int
    pid: int
    launch: str | None  # set if this is the launcher's worker with the index `rank`
    reusable: bool  # whether a later, unrelated world may have the same name
    on_gloo: bool  # its default group has no NCCL
    stack_dump: StackDump


class Create(_Message):
    group: Group
    timeout: float  # seconds
    backend: Literal["nccl", "gloo"]


class Issue(_Message):
    work: int
    name: str
    group: str
    members: tuple[int, ...]
    location: str | None = None
    caller: str | None = None
    stack: tuple[str, ...] = ()
    unwinding: Failure | None = None
    arguments: str = ""
    backend: Literal["nccl", "gloo", "store"] = "nccl"
    needs: tuple[int, ...] | None = None
    connects: bool = False
    is_batched: bool = False
    is_internal: bool = False  # a part of moving a collective along trees
    after: tuple[int, ...] = ()  # works that its stream waits for
    register: str | None = None  # for a store, the folder that lists the processes which opened it
    device: int | None = None
    root: int | None = None
    bytes: int = 0
    buffers: dict[int, int] = {}  # receiving rank -> index of its blob
    sent: tuple[int, ...] = ()
    expected: tuple[int, ...] = ()
    # Of the tensors that move as they lie in memory: the shape, and the order of its dimensions.
    layouts: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...] = ()
    is_garbled: bool = False  # whatever the other ranks' layouts are


class Wait(_Message):
    """Asks for the result of a work. A rank that waits on a store repeats it after each look."""

    work: int
    waiter: Literal["host", "stream", "kernel", "nothing"]  # what would wait on a real GPU
    stack: tuple[str, ...] | None = None  # None if another thread of the rank may yet communicate
    is_alone: bool = False  # no other Python thread runs at all


class Resume(_Message):
    """A wait has ended without the hub: it timed out, or its key came."""

    work: int


class Step(_Message):
    """While faults are armed: the rank is about to begin an optimiser step, or to communicate."""

    work: int
    gpu: int
    busy: float | None  # for a step, the seconds of computing since the last


class Touch(_Message):
    """A kernel used a buffer of a work that was not waited for."""

    work: int
    location: str | None
    stack: tuple[str, ...]


class Pause(_Message):
    """Where each rank is a pytest: this one has finished a test, and waits for the others to."""

    failure: Failure | None
    is_alone: bool


class Leave(_Message):
    failure: Failure | None
    work: int  # answered once no rank of the world is running
    is_alone: bool


class Find(_Message):
    """The training checks have found a fault, and the rank goes on."""

    test: int  # its number in the session, or 0
    kind: Literal["race", "uninitialised", "lost-update", "out-of-bounds"]
    rank: int
    location: str | None
    stack: tuple[str, ...]
    deed: str  # completes "Rank 1 ..." and "Ranks 0 and 1 ..."
    is_whole: bool = True  # or else a later one for this line may say more
    needs_base: bool = False
    extent: int = 0


class Call(_Message):
    """A test has used the stand-in for a library."""

    library: str


class Accept(_Message):
    """A test has ended whose marker accepts these kinds of fault and of change."""

    since: float
    kinds: tuple[str, ...]  # "*" for all


class Sample(_Message):
    """A moment of a training loop. Counts are since the process began this job in this test."""

    process: str
    rank: int
    moment: Literal["backward", "step", "end"]  # each once it is over
    step: int
    passes: int
    names: tuple[str, ...]  # of parameters; empty for one that no module has
    shapes: tuple[tuple[int, ...], ...]
    has_narrow_weights: bool
    location: str | None
    loss: float | None  # the sum of what this step's backward passes began from
    loss_location: str | None
    digits: int  # binary, of the coarsest type of float so far
    memory: int
    growth_location: str | None
    peak_location: str | None
    waits: dict[str, int]  # of the host for a GPU, by line
    gpus: dict[int, str | None]  # with the line that first used each
    problem: str  # why there will be no more
    # Its blobs: of each parameter's weights before the moment, its gradient, and its weights after.
    sketches: tuple[bytes, ...] = ()


InWorld = Create | Issue | Wait | Resume | Touch | Pause | Leave
Message = Use | Exit | Death | Arm | Disarm | Join | Step | Call | Find | Accept | Sample | InWorld


class Reply(msgspec.Struct):
    work: int
    done: bool = True  # or else the host is to go on without it
    error: str | None = None
    slowdown: float = 1  # of the rank's GPU, in answer to `Step`
    sources: tuple[int, ...] = ()  # the rank that each of the following blobs comes from
