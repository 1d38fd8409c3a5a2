"""Runs each test, at the size that FastCI asks for, and reports how it went."""

from __future__ import annotations

import os
from collections.abc import Generator
from typing import Any

import pytest

from _fastci.plugin import channel, descriptions, other_plugins, ranks
from _fastci.plugin.collection import passed_over
from _fastci.plugin.context import HEAVY_SECONDS, Context, log
from _fastci.plugin.descriptions import function_of, parameters_of, verdict_of
from _fastci.plugin.fixtures import SharedFixtures
from _fastci.plugin.inputs import inputs_of
from _fastci.plugin.own_forks import OwnForks
from _fastci.runtime.real_os import real
from _fastci.trace import real_gpus, tracing
from _fastci.trace.recorder import SESSION
from _fastci.trace.recorder import current as recorder

Verdict = dict[str, object]


class _OneTestAtATime:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.reports: list[Any] = []  # of the test that runs in this process
        self.error: BaseException | None = None

    def run(self, item: pytest.Item) -> Generator[None, Any, Verdict | None]:
        """Lets pytest run the test."""
        self.reports, self.error = [], None
        with self.context.reducer.of(item, self.context.request["workloads"].get(item.nodeid)):
            ending = yield
        return verdict_of(self.reports) if self.reports and not ending.excinfo else None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)

    def pytest_exception_interact(self, call: pytest.CallInfo[object]) -> None:
        self.error = self.error or (call.excinfo.value if call.excinfo else None)


class SubprocessRank(_OneTestAtATime):
    """A rank that a test started with pytest's own command line. It runs that test alone."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._leader = channel.connect(f"{context.logs}/{recorder.session}.ranks")
        self._test = ranks.current_test(f"{context.logs}/{recorder.session}.jsonl")
        context.request = channel.ask("AsksForTests")

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Any:
        return passed_over(collector, is_wanted=self._test.startswith(f"{collector.nodeid}::"))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        yield
        items[:] = [item for item in items if item.nodeid == self._test]

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None]:
        if verdict := (yield from self.run(item)):
            ranks.report_to_leader(self._leader, verdict, self.error)


class Execution(_OneTestAtATime):
    def __init__(self, context: Context, fixtures: SharedFixtures) -> None:
        super().__init__(context)
        self._fixtures = fixtures
        self._launched = ranks.launched_together()
        self._is_traced, self._has_strayed = True, False  # the test in hand
        may_hasten = "FASTCI_HASTEN" in os.environ and context.tracing != "evidence"
        self._own_forks = OwnForks(context) if may_hasten else None

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None]:
        context = self.context
        self._begin(item)
        start = real.monotonic()
        verdict = yield from self.run(item)
        others = ranks.verdicts_of_subprocesses(context.subprocess_ranks, self.error)
        seconds = real.monotonic() - start
        if not context.gpu_memory:
            real_gpus.note_use(recorder)
        if tracing.reclaim():
            recorder.note("blind", "something else took Python's trace function")
        recorder.work_for(SESSION)
        has_failed = any(report.failed for report in self.reports)
        self._has_strayed = context.sparing.end(item.nodeid, has_failed)
        if verdict:
            failures = (each for each in (verdict, *others) if each["outcome"] == "failed")
            self._log_end(item, next(failures, verdict), seconds)
        if context.sparing.has_failed:
            context.watcher = tracing.around_imports = None
        can_go_on = self._can_go_on()
        self.error = None  # it holds the test's tensors
        if others or not can_go_on:  # a process that has been a rank cannot be one again
            log("Stopped")
            item.session.shouldstop = "FastCI runs the other tests later"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        super().pytest_runtest_logreport(report)
        if report.failed:  # Lightning kills this process if a rank has failed too
            failure = {"id": report.nodeid, "seconds": report.duration, **verdict_of([report])}
            log("Failing", test={"type": "Finished", **failure})

    def _begin(self, item: pytest.Item) -> None:
        if tracing.reclaim():
            recorder.note("blind", "something else took Python's trace function at start-up")
        if self._own_forks and self.context.request["shows_tracebacks"]:  # it is no retry
            self._own_forks.before_test()
        recorder.work_for(("test", item.nodeid, 0))
        self._is_traced = self.context.sparing.begin(item.nodeid)
        log("Started", id=item.nodeid, at=real.monotonic(), ranks=self._launched or 1)
        # A test depends on its own `def`, also when it is skipped and never called.
        if (function := function_of(item)) and (unit := recorder.unit_of(function.__code__)):
            recorder.note("defined", unit.path, unit.first)
        if descriptions.has_condition_in_a_string(item):
            recorder.note("probed", "<condition>")
        if self.context.gpu_memory:
            self.context.gpu_memory.start_test(self.context.request["seeds"].get(item.nodeid, 0))
        self._fixtures.requested = set()

    def _log_end(self, item: pytest.Item, verdict: Verdict, seconds: float) -> None:
        context, find_knobs = self.context, self.context.request["find_knobs"]
        is_heavy = find_knobs and seconds >= HEAVY_SECONDS
        together = self._fixtures.costly + ["<order>"] * other_plugins.has_its_place(item)
        start = real.monotonic()
        leftovers = context.watcher.leftovers() if context.watcher else []
        watch_seconds = round(real.monotonic() - start, 4)
        log(
            "Finished",
            id=item.nodeid,
            seconds=seconds,
            fixtures=sorted(self._fixtures.requested),
            costly_fixtures=sorted(together),
            is_traced=self._is_traced,
            has_strayed=self._has_strayed,
            is_watched=bool(context.watcher) or context.sparing.watches,
            leftovers=leftovers,
            watch_seconds=watch_seconds,
            draws=context.watcher.draws() if context.watcher else [],
            inputs=_inputs_of(item) if find_knobs else None,  # both are for a recording
            delegating=descriptions.lines_that_only_delegate(item),
            knobs=context.reducer.knobs_of(item, *find_knobs) if is_heavy else {},
            peak_gpu_bytes=context.gpu_memory.peak_bytes if context.gpu_memory else 0,
            seed=context.gpu_memory.seed if context.gpu_memory else 0,
            **verdict,
        )

    def _can_go_on(self) -> bool:
        request = self.context.request
        is_over = real.monotonic() > request["deadline"] or self.context.reducer.has_leaked
        is_over |= request["fail_fast"] and any(report.failed for report in self.reports)
        return ranks.barrier(self._launched, self.error, is_over) if self._launched else not is_over


def _inputs_of(item: pytest.Item) -> dict[str, float | str]:
    with tracing.paused():
        # Tests with checks of their own are equivalent only if they are one function.
        function = function_of(item) if descriptions.lines_that_only_delegate(item) else None
        return inputs_of(parameters_of(item), function, item.nodeid)
