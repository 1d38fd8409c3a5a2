"""How tests are to be run."""

import math
import time
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from threading import Event
from typing import Literal

from fastci_action.evidence.model import Recording
from fastci_action.execute.batch import Sparing
from fastci_action.execute.results import Results
from fastci_action.project.settings import LONGEST_TEST_SECONDS

_LEAST_LIMIT_SECONDS, _SLOWDOWN = 60, 10


@dataclass(frozen=True)
class Tracing:
    """What is noted as tests run. Coverage needs only lines, which costs far less than evidence."""

    depth: Literal["nothing", "lines", "evidence"]
    changed: Sequence[str] = ()  # files in which those lines are told apart by test


@dataclass(frozen=True)
class RunOptions:
    # What is known of the suite
    recordings: Mapping[str, Recording] = field(default_factory=dict)
    changed_tests: Container[str] = ()  # the recording says little of how they run now
    also_collected: Collection[str] | None = ()  # files, besides the tests'; None for all
    known_broken: Container[str] = ()  # files that are an error already, or fine the other way
    shares_starts: bool = False  # a launcher's ranks need not each have a hash seed of their own
    # How each pytest runs
    tracing: Tracing = Tracing("lines")
    sparing: Sparing | None = None
    is_recording: bool = False
    simulated: bool | None = None  # whether every test is, if not each as it needs
    starts_afresh: bool = False  # on simulated GPUs, also a test that was recorded without
    variables: Mapping[str, str] = field(default_factory=dict)
    shows_tracebacks: bool = True
    may_fork: bool = True  # or else it is a new interpreter
    hastens: bool = True  # if the settings allow it
    repeats_seeds: bool = False  # the recorded ones, for ranks that set none
    shuffles: bool = False  # if the project has a plugin for that
    is_shown: bool = True
    # When to stop
    time_limit: float | None = None  # for every test, in place of the setting
    deadline: float = math.inf  # on the monotonic clock: no test starts after it
    fail_fast: bool = False
    tolerated: frozenset[str] = frozenset()  # failures that do not stop it
    cancelled: Event = field(default_factory=Event)

    def for_retry(self) -> "RunOptions":
        """For further runs of some of the tests, which no budget or failure cuts short."""
        return RunOptions(
            self.recordings,
            self.changed_tests,
            self.also_collected,
            self.known_broken,
            self.shares_starts,
            self.tracing,
        )

    def has_failed_fast(self, results: Results) -> bool:
        return self.fail_fast and not self.tolerated.issuperset(results.failures)

    def must_stop(self, results: Results) -> bool:
        is_late = time.monotonic() > self.deadline and bool(results.attempts)  # one always runs
        return is_late or self.cancelled.is_set() or self.has_failed_fast(results)

    def time_limit_of(self, test: str) -> float:
        """Run with fewer others, it may have to do what the slowest of them did for all."""
        known = self.recordings.get(test)
        if self.time_limit or not known or test in self.changed_tests:
            return self.time_limit or LONGEST_TEST_SECONDS
        limit = _LEAST_LIMIT_SECONDS + _SLOWDOWN * known.seconds + 2 * self._slowest
        return limit if known.outcome == "passed" else max(limit, LONGEST_TEST_SECONDS)

    @cached_property
    def _slowest(self) -> float:
        return max(each.seconds for each in self.recordings.values())
