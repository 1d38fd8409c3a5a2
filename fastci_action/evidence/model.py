"""The evidence graph: actors on one side, the project's files on the other."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from fastci_action.source.lines import Lines
from fastci_action.source.statements import Statements

Outcome = Literal["passed", "failed", "skipped", "xfailed", "needs-gpu"]
Blame = Literal["change", "base", "flaky", "order"]
Workload = dict[str, tuple[int, int]]  # a knob's full and reduced value
How = Literal[
    "ran", "ran-on-cpu", "ran-in-pytest", "defined", "compiled", "inspected",
    "loaded", "opened", "listed", "probed", "wrote", "branched", "branched-on-cpu",
]  # fmt: skip
AS_SCRIPT: Lines = 1  # line 0: the actor itself ran the file's top level, which it did not import
FILE = -1  # in place of a function's line: the "call" reads, lists or looks for the file itself
WRITTEN = "written"  # in place of the fingerprint of a file that tests write
_RUNS_REMEMBERED = 20


class Actor(NamedTuple):
    """Whom a piece of work is booked to. All but a test work on behalf of several tests.

    - `fixture`: one that is wider than a function.
    - `import`: what the statement at `line` of the module `name` called as it was imported.
      Line 0 stands for the module's own top-level lines.
    - `compiler`: torch.compile, whose cache serves every test that calls compiled code.
    - `session`: pytest's start-up and collection.
    - `former`: what tests once did and no test has been seen to do since. See `update.py`.
    """

    kind: Literal["test", "fixture", "import", "compiler", "session", "former"]
    name: str = ""
    line: int = 0


FORMER = Actor("former")


def package_path(module: str) -> str:
    """Stands for a top-level module wherever the graph has a file's path."""
    return f"<package> {module}"


def pickled_path(name: str) -> str:
    """Likewise for a class or function that a pickle names."""
    return f"<name> {name}"


class Use(NamedTuple):
    """An edge from an actor to a file.

    Lines count without being run where a test is `defined`, where torch.compile `compiled` them,
    and where they were `inspected` as source, which is what TorchScript does. Lines that
    `ran-on-cpu` did so only when the GPUs were taken away, or may act otherwise then. Those that
    `ran-in-pytest`, and not only in its children, are kept if the suite has a floor on coverage.
    """

    actor: Actor
    how: How
    lines: Lines = 0
    # For each function run, its first line and a hash of its caller and kinds of argument.
    # Where it `branched`, its arcs: see arcs.py.
    contexts: tuple[tuple[int, int], ...] = ()


class Function(NamedTuple):
    path: str
    line: int  # its first, which is that of its first decorator


class Communication(Struct, frozen=True):
    collectives: int = 0
    bytes: int = 0
    simulated_s: float = 0.0

    def __str__(self) -> str:
        return (
            f"{self.collectives:,} collectives, {self.bytes:,} bytes, "
            f"{self.simulated_s * 1000:.3f} ms simulated"
        )


class Case(Struct, frozen=True):
    """A test as pytest collects it."""

    id: str
    path: str  # of the file that it was collected from
    setup: int  # a hash of its fixtures, marks and parameters
    is_spelled_out: bool = False  # those are plain data, so `setup` shows any change to them
    is_doctest: bool = False
    is_cpu_only: bool = False  # collected only where there is no GPU


class Leftover(Struct, frozen=True, array_like=True):
    """A piece of its process's state that a test did not put back."""

    path: str  # of the module that holds it; empty for a fixture's value and for all else
    name: str  # as in `DEFAULTS`, `Trainer.count`, `$WORLD_SIZE` or `<fixture> conftest::model`
    slot: int  # a hash of its place within that
    before: int  # a hash of its value; 0 if there was none
    after: int
    fixture: str = ""  # the broader-scoped one that did it, or "<import> PATH", if not the test
    step: int = 0  # a hash of what it added to a number or a list, whatever that held before


class Draw(Struct, frozen=True, array_like=True):
    """What a test did to a global random generator of its process."""

    generator: str
    rank: int
    fixture: str  # the broader-scoped one that did it, if not the test
    effect: Literal["advanced", "seeded", "randomised", "restored"]
    amount: int  # how far it advanced, or else a hash of the state that it left
    inherits: bool  # it drew before it seeded
    was_seeded: bool  # with a definite seed, before it began


class Recording(Struct, frozen=True, omit_defaults=True):
    """One full-size run of a test."""

    case: Case
    outcome: Outcome | None  # None until it has run
    seconds: float
    simulated: bool = False
    gpus: int = 0
    communication: Communication = Communication()
    pattern: tuple[str, ...] = ()  # the kinds of collective, and their groups
    peak_gpu_bytes: int = 0
    real_gpus: int = 0
    processes: int = 0  # that it starts
    may_fix_a_port: bool = False  # it names one or has ranks, and did not ask for a free one
    writes_shared: bool = False  # a file or folder whose name another test may use
    costly_fixture: str = ""  # that its neighbours share, and that does not last the session
    route: int = 0  # a hash of all the lines that it ran, but for those that only delegate
    shared: tuple[Actor, ...] = ()  # whose work it benefits from
    blind_spot: str = ""  # why its evidence is incomplete
    programs: tuple[str, ...] = ()  # started by it, and not Python
    scripts: tuple[str, ...] = ()  # of the project, that it runs as programs
    runs_unknown_code: bool = False  # Python that is in none of the project's files
    leftovers: tuple[Leftover, ...] = ()
    watch_seconds: float = 0.0  # that it took to find those
    draws: tuple[Draw, ...] = ()
    # Its parameters and literals: numbers as they are, anything else as a hash. None if unknown.
    inputs: dict[str, int | float | str] | None = None
    passes_on_cpu: bool = False  # it runs on simulated GPUs, and needs none to pass
    fails_on_cpu: bool = False  # for want of a GPU, where it could have skipped
    seed: int = 0  # from which its ranks got theirs, if they set none
    training: bytes = b""  # a packed `Training`


class Calibration(Struct, frozen=True):
    """A smaller workload that was seen to prove the same; or an empty one, if none did."""

    workload: Workload
    seconds: float  # at that size
    aliases: dict[str, tuple[str, ...]]  # for each knob, the names that it is passed as
    # For each function, as "path name": hashes of the values that it ended with at this size.
    values: dict[str, tuple[int, ...]] = {}
    unsteady: tuple[str, ...] = ()  # functions whose values differ from run to run
    training: bytes = b""  # as in a `Recording`, at this size
    tried: tuple[Workload, ...] = ()  # in vain, where the workload is empty


class History(Struct, frozen=True, omit_defaults=True):
    """What a test's runs have shown. Each run has a bit, of which the lowest is the last."""

    failures: int = 0
    flakes: int = 0  # it failed, and passed on a retry
    escapes: int = 0  # a count: it failed at full size, after being pruned or reduced
    after: tuple[str, ...] | None = None  # it depends on order: the tests that must come first

    def then(self, run: "History") -> "History":
        return History(
            (self.failures * 2 + run.failures) % (1 << _RUNS_REMEMBERED),
            (self.flakes * 2 + run.flakes) % (1 << _RUNS_REMEMBERED),
            self.escapes + run.escapes,
            self.after if run.after is None else run.after,
        )


class FileCoverage(Struct, frozen=True, array_like=True):
    statements: Statements
    covered: int


class Suite(Struct, frozen=True):
    """A way to run the tests. Evidence from one says nothing about another."""

    folder: str
    pytest_args: tuple[str, ...]
    python: str  # major.minor
    simulated_gpus: int
    launcher: tuple[str, ...] = ()


class PytestCov(Struct, frozen=True):
    """The options of pytest-cov, in a suite where it enforces a floor."""

    counting: dict[str, list[str] | bool]  # the settings of coverage.py that decide what counts
    floor: float
    setting: str  # that gives the floor
    precision: int
    branch: bool
    sees_children: bool


class Snapshot(Struct, frozen=True):
    """The project as it was recorded."""

    commit: str
    time: float
    is_partial: bool  # the recording was cut short, perhaps before it had seen every test
    packages: dict[str, tuple[str, ...]]  # name-version, and its top-level modules
    variables: dict[str, str]  # those that tests may read, and a fingerprint of each value
    files: dict[str, str]  # path to git's hash of the content, sealed unless it is committed
    binary: frozenset[str]
    resident: frozenset[str]  # the modules that pytest's own process imported
    coverage: dict[str, FileCoverage]
    startup_seconds: float  # from pytest's start to the end of its collection
    uses_xdist: bool
    startup_writes: bool = False  # to a file of the project's choice, so two starts may collide
    pytest_cov: PytestCov | None = None
    stateful_files: frozenset[str] = frozenset()  # of tests, whose import changes shared state
    pace: float | None = None  # the share of the recorded time that plain pytest would take
    # Fingerprints of what tests read and git does not list. None in format 1, which had none.
    inputs: dict[str, str] | None = None
    scanned: tuple[str, ...] = ()  # patterns of the variables that a scan of them all may seek
    is_sealed: bool = False  # no guess at a secret can be checked against it: see sealing.py

    @property
    def is_of_format_1(self) -> bool:
        """It still selects, but lacks the variables and the outside files that tests read."""
        return self.inputs is None


class Evidence(Struct, frozen=True):
    """The store reads `uses` and `calls` a file at a time. Both answer for any path."""

    snapshot: Snapshot
    tests: Mapping[str, Recording]  # in pytest's order
    calibrations: Mapping[str, Calibration]
    uses: Mapping[str, Sequence[Use]]
    calls: Mapping[str, Sequence[tuple[int, Function]]]  # a function's first line, and a caller
    files_used_by: Callable[[Collection[Actor]], Iterable[str]] = lambda _: ()

    def is_unused(self, path: str) -> bool:
        """Whether it is sure that the suite neither loads nor reads that file."""
        return not (self.snapshot.is_partial or self.snapshot.is_of_format_1 or self.uses[path])
