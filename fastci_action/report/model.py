"""The report. Its fields are those of the JSON, which docs/formats.md describes."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from c4 import Diagnosis
from fastci_action.compare.model import Difference, Numerics, Point
from fastci_action.evidence.model import Blame, Communication, Outcome, Workload
from fastci_action.execute.activity import Step
from fastci_action.shards.model import Shard

FORMAT = 1
Spared = Literal["unaffected", "pruned", "shrunk", "deferred"]
Standing = Literal["planned", "passed", "failed", "unchecked", "partly-checked"]
_Bits = Annotated[bytes, Meta(max_length=1 << 17)]  # lines, as `source.lines` packs them


class Suspect(Struct, frozen=True):
    """The changed line or file that best accounts for a failure."""

    location: str
    is_removal: bool = False  # code was taken out there
    code: str = ""


class Entry(Struct, frozen=True, kw_only=True):
    """One test, selected or not."""

    id: str
    suite: str = ""  # in a report that merges several
    decision: Literal["run", "pruned", "unaffected"]
    reason: str
    changed: str | None = None  # the function, name or file that selected it
    evidence_path: tuple[str, ...] = ()  # the steps from that change to the test
    stand_in: str | None = None  # for a pruned test
    spared: Spared | None = None  # in shadow mode: why it would not have run in full
    risk: float = 0.0
    risk_factors: tuple[str, ...] = ()
    outcome: Outcome | Literal["missing", "deferred"] | None = None
    blame: Blame | None = None  # of a failure that was confirmed; "order" ended as a pass
    allowed: bool = False  # by the setting allow-failures
    escaped: bool = False  # this failure would have been hidden by pruning or reducing
    escapes: int = 0  # before this run
    base_outcome: Outcome | None = None
    seconds: float | None = None
    base_seconds: float | None = None
    simulated: bool = False  # it used simulated GPUs
    gpus: int = 0
    simulated_libraries: tuple[str, ...] = ()  # that stand-ins took the place of
    without_gpus: bool = False  # the suite simulates them, and its outcome is of a run without
    simulated_failure: str = ""  # its message, where the test then passed without GPUs
    message: str = ""
    output: str = ""
    location: str | None = None  # the test's file, or where it failed, as in "lib/sync.py:14"
    suspect: Suspect | None = None
    command: str = ""  # that reproduces a failure, from the repository's root
    diagnoses: tuple[Diagnosis, ...] = ()
    known_diagnoses: tuple[Diagnosis, ...] = ()  # faults of training that the base has too
    changes: tuple[Difference, ...] | None = None  # None if its training was not compared
    numerics: Numerics | None = None
    curve: tuple[Point, ...] = ()
    workload: Workload = field(default_factory=dict)
    communication: Communication | None = None
    base_communication: Communication | None = None
    timeline: tuple[Step, ...] = ()  # its last collectives
    peak_gpu_bytes: int | None = None  # simulated, on the fullest GPU
    base_peak_gpu_bytes: int | None = None

    @property
    def fails_the_run(self) -> bool:
        return self.outcome in ("failed", "missing") and not self.allowed

    @property
    def is_old_failure(self) -> bool:
        return self.fails_the_run and self.outcome == self.base_outcome

    @property
    def is_new_failure(self) -> bool:
        return self.fails_the_run and not self.is_old_failure

    @property
    def has_result(self) -> bool:
        return self.outcome in ("passed", "failed", "xfailed")

    @property
    def needs_gpu(self) -> bool:
        return self.outcome == "needs-gpu"

    @property
    def was_missed(self) -> bool:
        """In shadow mode: FastCI alone would not have seen this failure of the change's."""
        return bool(self.spared) and self.fails_the_run and self.blame not in ("base", "flaky")

    @property
    def sort_key(self) -> tuple[bool, bool, bool, float]:
        return not self.fails_the_run, self.is_old_failure, self.decision != "run", -self.risk

    @property
    def newly_skips(self) -> bool:
        return self.base_outcome == "passed" and self.outcome in ("skipped", "xfailed")

    @property
    def is_comparable(self) -> bool:
        """With the base: both runs were whole and at full size."""
        return self.outcome == self.base_outcome == "passed" and not self.workload


class FileDelta(Struct, frozen=True):
    base_percent: float | None = None
    head_percent: float | None = None
    patch_percent: float | None = None


class FileLines(Struct, frozen=True, omit_defaults=True):
    """What it takes to merge one suite's coverage of a file with another's."""

    statements: _Bits = b""
    changed: _Bits = b""
    ran: _Bits | None = None  # None if as on the base
    base_statements: _Bits = b""
    base_ran: _Bits = b""


class Floor(Struct, frozen=True):
    """The least coverage that the project accepts, and what counts towards it."""

    percent: float
    setting: str
    precision: int
    files: dict[str, tuple[int, tuple[str, ...]]]  # its statements and branches; those not run


class Coverage(Struct, frozen=True):
    base_percent: float | None = None
    head_percent: float | None = None
    patch_percent: float | None = None
    uncovered: dict[str, list[int]] = field(default_factory=dict)
    files: dict[str, FileDelta] = field(default_factory=dict)  # those that changed or moved
    lines: dict[str, FileLines] | None = None
    floor: Floor | None = None  # of a shard, since only all of them together can be judged


class Cost(Struct, frozen=True):
    """Seconds in tests. GPU time is a test's seconds times its GPUs."""

    seconds: float = 0.0
    gpu_seconds: float = 0.0


class Shadow(Struct, frozen=True):
    """What FastCI alone did, before the other tests ran."""

    verdict: Literal["passed", "failed"]
    spent: Cost
    missed: int  # failures and errors that only the other tests showed
    elapsed_seconds: float | None = None


class Reached(Struct, frozen=True):
    """A changed line or file that a selected test reaches."""

    location: str
    checked: bool  # such a test came to a result


class Report(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    verdict: Literal["planned", "passed", "failed"]
    name: str = ""  # of the suite, which has a comment of its own
    base: str  # commits
    head: str
    recorded_at: str | None = None
    evidence: Literal["none", "stale", "recent"] | None = None
    shard: Shard | None = None  # then it has only that shard's tests
    shadow: Shadow | None = None
    simulated_gpus: int = 0
    notes: tuple[str, ...] = ()
    errors: tuple[str, ...] = ()  # that belong to no one test
    coverage: Coverage = Coverage()
    reached: tuple[Reached, ...] = ()
    elapsed_seconds: float | None = None  # from the command's start; of merged reports, the sum
    full_suite_seconds: float | None = None  # what pytest alone would take, with its start-up
    startup_seconds: float = 0.0  # of those
    spent: Cost | None = None
    first_failure_seconds: float | None = None  # from the start of the first test
    full_suite: Cost | None = None  # as recorded; in shadow mode, as it ran
    tests: tuple[Entry, ...]  # failures first, then by risk

    @property
    def for_real_gpus(self) -> list[Entry]:
        return [entry for entry in self.tests if entry.needs_gpu]

    @property
    def unchecked(self) -> list[str]:
        return [each.location for each in self.reached if not each.checked]

    @property
    def standing(self) -> Standing:
        """The verdict, but a pass stands only for what the tests could check."""
        selected = [entry for entry in self.tests if entry.decision == "run"]
        if self.verdict != "passed" or all(entry.has_result for entry in selected):
            return self.verdict
        if (
            not any(entry.has_result for entry in selected)
            or (self.reached and not any(each.checked for each in self.reached))
            # A test that stops for want of a GPU never shows what it would have reached.
            or (self.for_real_gpus and self.coverage.patch_percent == 0)
        ):
            return "unchecked"
        return "partly-checked" if self.unchecked else "passed"
