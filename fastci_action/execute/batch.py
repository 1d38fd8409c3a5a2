"""What a worker is asked to run, and what comes of it."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from fastci_action.evidence.model import Case, Workload
from fastci_action.execute.results import Results


@dataclass(frozen=True)
class ChangedFunction:
    path: str
    statements: Sequence[tuple[int, int]]  # the changed ones, by first and last line
    tests: Sequence[str]  # that are expected to enter it


@dataclass(frozen=True)
class Sparing:
    """Lets pytest trace and watch less, once that can tell little more."""

    functions: Sequence[ChangedFunction]
    unlike_base: Sequence[str]  # tests for which no passing run of the base can stand in
    has_failed: bool  # then what tests leave for others is of no more interest
    is_whole: bool  # likewise, since they all run after it anyway


@dataclass(frozen=True)
class Request:
    """What the plugin is to do. None means all."""

    tests: Sequence[str] | None = None  # in the order to run them
    files: Sequence[str] | None = None  # to collect
    left_out: Sequence[str] = ()
    needs_every_file: bool = False  # or else it runs no test, as plain pytest
    waits: bool = False  # after collection, for another request
    workloads: Mapping[str, Workload] = field(default_factory=dict)
    seeds: Mapping[str, int] = field(default_factory=dict)  # any other test draws a new one
    hash_seeds: int = 0  # among the ranks that a test starts, or 0 for one each
    deadline: float = math.inf  # once it has passed, pytest stops after the test in hand
    fail_fast: bool = False
    shows_tracebacks: bool = True
    sparing: Sparing | None = None
    find_knobs: tuple[Sequence[str], Sequence[str]] | None = None  # the declared, and the pinned


@dataclass(frozen=True)
class Batch:
    """What came of a request."""

    cases: Mapping[str, Case]  # as collected
    broken: Mapping[str, str]  # pytest's words, by file
    skipped_files: Collection[str]
    has_every_file: bool
    has_torch: bool  # then pytest may collect other tests where it sees no GPU
    results: Results
    problem: str = ""  # what went wrong that no test or file accounts for
    was_cut_short: bool = False  # by a test, so the others need a new pytest
    was_interrupted: bool = False
    is_waiting: bool = False
