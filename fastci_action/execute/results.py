"""What runs of pytest have shown. These values are joined into new ones, and never edited."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from fastci_action.evidence.footprints import Footprints
from fastci_action.evidence.joining import joined
from fastci_action.evidence.model import Actor, Case, Outcome, PytestCov, Recording
from fastci_action.execute import needs_gpu
from fastci_action.execute.activity import Activity
from fastci_action.execute.events import Finished


@dataclass(frozen=True)
class Result:
    test: Finished
    activity: Activity
    simulated: bool
    simulated_failure: str = ""  # of a test that then passed without GPUs
    needs_gpu: bool = False  # a simulated one cannot show whether it passes
    started_at: float = 0.0  # on the monotonic clock
    variables: Mapping[str, str] = field(default_factory=dict)  # if others ran at the same time
    process: str = ""  # the same for tests that ran in one pytest
    is_forked: bool = False  # from a checkpoint
    timed_out: bool = False
    is_compared: bool = False  # its training, with the base's
    has_refused_change: bool = False  # there, of a kind that the project fails on

    @property
    def has_cluster_fault(self) -> bool:
        """A crash is the test's own failure, seen from the cluster. The others are more."""
        kinds = {found.kind for found in self.activity.diagnoses}
        return self.has_refused_change or bool(kinds - {"crash"})

    @property
    def is_unsupported(self) -> bool:
        """Whether it ended at a named limit of the simulation."""
        if self.test.outcome == "skipped":
            return self.simulated and needs_gpu.skips_for_gpu_library(self.test.message)
        return self.simulated and needs_gpu.is_past_simulation(self.test.message, self.test.output)

    def recording(self, case: Case) -> Recording:
        activity = self.activity
        return Recording(
            case,
            self.outcome,
            self.test.seconds,
            self.simulated,
            activity.gpus,
            activity.communication,
            activity.pattern,
            self.test.peak_gpu_bytes,
            leftovers=self.test.leftovers,
            watch_seconds=self.test.watch_seconds,
            draws=self.test.draws,
            inputs=self.test.inputs,
            seed=self.test.seed if activity.observation else 0,
            training=activity.observation.kept(self.test.peak_gpu_bytes),
        )

    @property
    def outcome(self) -> Outcome:
        if self.has_cluster_fault:
            return "failed"
        return "needs-gpu" if self.needs_gpu else self.test.outcome


@dataclass(frozen=True)
class Startup:
    """What pytest does before its first test."""

    seconds: float = 0.0
    uses_xdist: bool = False
    pytest_cov: PytestCov | None = None
    stateful_files: frozenset[str] = frozenset()  # of tests, whose import changes shared state

    def then(self, later: "Startup") -> "Startup":
        return Startup(
            max(self.seconds, later.seconds),
            self.uses_xdist or later.uses_xdist,
            later.pytest_cov or self.pytest_cov,
            self.stateful_files | later.stateful_files,
        )


@dataclass(frozen=True)
class Results:
    of: Mapping[str, Result] = field(default_factory=dict)  # the one that counts, by test
    attempts: tuple[Result, ...] = ()
    errors: tuple[str, ...] = ()  # each fails the run
    footprints: Footprints = field(default_factory=Footprints)
    startup: Startup = Startup()

    @property
    def failures(self) -> list[str]:
        return [test for test, each in self.of.items() if each.outcome == "failed"]

    @property
    def passes(self) -> list[str]:
        return [test for test, each in self.of.items() if each.outcome == "passed"]

    def then(self, later: "Results") -> "Results":
        """Where both have a result for a test, the later one counts."""
        return Results(
            {**self.of, **later.of},
            self.attempts + later.attempts,
            tuple(dict.fromkeys(self.errors + later.errors)),
            joined(self.footprints, later.footprints),
            self.startup.then(later.startup),
        )

    def with_retry(self, retry: "Results", accepted: Collection[str] = ()) -> "Results":
        """Takes its cost, and only the `accepted` results.

        A test that ran only to prepare another has no result, and so vouches for no line.
        """
        counted = {**self.of, **{test: retry.of[test] for test in accepted}}
        helpers = {Actor("test", test) for test in retry.of if test not in counted}
        footprints = joined(self.footprints, retry.footprints, without=helpers)
        return Results(
            counted, self.attempts + retry.attempts, self.errors, footprints, self.startup
        )

    def updated(self, results: Mapping[str, Result]) -> "Results":
        return replace(self, of={**self.of, **results})

    def without(self, tests: Collection[str]) -> "Results":
        return replace(self, of={t: each for t, each in self.of.items() if t not in tests})

    def with_errors(self, *errors: str) -> "Results":
        return replace(self, errors=tuple(dict.fromkeys(filter(None, self.errors + errors))))


class Interrupted(KeyboardInterrupt):
    """With what a recording had finished, which is still worth saving."""

    def __init__(self, results: Results, cases: Collection[Case] = ()) -> None:
        self.results, self.cases = results, cases
