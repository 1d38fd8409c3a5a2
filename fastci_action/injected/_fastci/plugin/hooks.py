"""The pytest plugin: runs the tests that FastCI asks for, in its order, and logs what happens.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import faulthandler
import json
import os
import signal
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from _fastci import forkserver
from _fastci.plugin import coverage_floor, descriptions, other_plugins
from _fastci.plugin.commands import commands_of
from _fastci.plugin.descriptions import MOST_OUTPUT, case_of, function_of, parameters_of, verdict_of
from _fastci.plugin.gpu_memory import Meter
from _fastci.plugin.inputs import inputs_of
from _fastci.plugin.ranks import Lockstep, Reruns
from _fastci.plugin.reduction import MARKER, Shrinking
from _fastci.runtime import child_env, gc_tuning
from _fastci.runtime.real_os import real
from _fastci.state.leftovers import Watcher
from _fastci.trace import real_gpus, tracing
from _fastci.trace.recorder import SESSION
from _fastci.trace.recorder import current as recorder

Wrapper = Generator[None, Any, None]

# Only a test this slow is worth shrinking, and only such a fixture worth setting up once.
_HEAVY_SECONDS = 0.5
_POLL_SECONDS = 0.01
_LASTING = ("session", "package")  # such a fixture is still there for tests that do not use it
_PYTEST_COV = pytest.StashKey["dict[str, object] | None"]()


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> Wrapper:
    if os.environ.get("FASTCI_LAUNCHER") == "parent":
        child_env.export("FASTCI_LAUNCHER", "ancestor")
        recorder.lead()
    options = coverage_floor.take_over(early_config.known_args_namespace, args)
    early_config.stash[_PYTEST_COV] = options
    yield


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> None:
    """What these options hide after an earlier failure would be taken for deleted tests."""
    for option in ("lf", "stepwise", "stepwise_skip", "stepwise_reset"):
        setattr(config.option, option, False)
    config.option.maxfail = 0  # pytest cannot know whether a failure will stand


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):
        recorder.lead()
    logs = os.environ["FASTCI_LOGS"]
    config.addinivalue_line("markers", f"{MARKER}(declare, pin): sizes that FastCI may reduce")
    kind = _Rerun if recorder.is_child else _Leader
    request = _request_in(logs)
    if not request["shuffles"]:
        other_plugins.keep_order(config)
    config.pluginmanager.register(kind(config, request, logs), "fastci-session")


def _request_in(logs: str) -> Any:
    return json.loads(Path(logs, "request.json").read_bytes())


class _Session:
    def __init__(self, config: pytest.Config, request: dict[str, Any], logs: str) -> None:
        self.config, self.request, self.logs = config, request, logs
        self.shrinking = Shrinking(recorder)
        self.reruns = Reruns(logs, recorder.session)
        self.reports: list[Any] = []  # of the test that runs in this process
        self.error: BaseException | None = None

    def run(self, item: pytest.Item) -> Generator[None, Any, dict[str, object] | None]:
        """Lets pytest run the test, and returns its verdict."""
        self.reports, self.error = [], None
        with self.shrinking.of(item, self.request["workloads"].get(item.nodeid)):
            ending = yield
        return verdict_of(self.reports) if self.reports and not ending.excinfo else None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)

    def pytest_exception_interact(self, call: pytest.CallInfo[object]) -> None:
        self.error = self.error or (call.excinfo.value if call.excinfo else None)


class _Rerun(_Session):
    """A rank that a test started with pytest's own command line. It runs that test alone."""

    def __init__(self, config: pytest.Config, request: dict[str, Any], logs: str) -> None:
        super().__init__(config, request, logs)
        self.test = self.reruns.join()

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Any:
        return _passed_over(collector, is_wanted=self.test.startswith(f"{collector.nodeid}::"))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Wrapper:
        yield
        items[:] = [item for item in items if item.nodeid == self.test]

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Wrapper:
        if verdict := (yield from self.run(item)):
            self.reruns.report(verdict, self.error)


class _Leader(_Session):
    def __init__(self, config: pytest.Config, request: dict[str, Any], logs: str) -> None:
        super().__init__(config, request, logs)
        self.files = None if request["files"] is None else set(request["files"])
        self.meter = (
            Meter(f"{logs}/{recorder.session}.meter") if "FASTCI_HUB" in os.environ else None
        )
        self.lockstep = Lockstep(logs) if "FASTCI_LAUNCHER" in os.environ else None
        self.costly: set[tuple[str, str, int]] = set()  # fixtures that a reordering sets up again
        self.imported = ""  # the file of tests that collection has just come to
        self.watcher: Watcher | None = None
        if request["tracing"]["depth"] == "evidence":
            self.watcher = Watcher(recorder)
        stack = real.open(f"{logs}/{recorder.session}.stack", os.O_WRONLY | os.O_CREAT, 0o600)
        faulthandler.register(signal.SIGPROF, stack)  # FastCI asks, once a test's time is up

    def log(self, kind: str, **details: object) -> None:
        recorder.log.write({"type": kind, **details})

    def path_of(self, node: Any) -> str:
        return recorder.paths.relative(str(node.path)) or ""

    # Collection

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Any:
        path = self.path_of(collector)
        report = _passed_over(collector, self.files is None or path in self.files)
        self.imported = path if isinstance(collector, pytest.Module) and not report else ""
        return report

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        """A file of this kind may hold a test tomorrow, even if none does today."""
        if isinstance(collector, pytest.File) and type(collector) is not pytest.Module:
            recorder.note("probed", f"<searched> {collector.path.suffix}")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if self.watcher and self.imported:
            if any(not str(name).endswith("()") for _, name, *_ in self.watcher.leftovers()):
                self.log("Stateful", path=self.imported)
            self.imported = ""
        if report.failed:
            [output] = descriptions.without_secrets(report.longreprtext)
            self.log("Broken", id=report.nodeid, output=output[-MOST_OUTPUT:])
        elif report.skipped:
            self.log("Skipped", id=report.nodeid)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Wrapper:
        items += commands_of(session, self.request["commands"])
        yield
        forkserver.before_tests()
        recorder.work_for(SESSION)
        cases = [case_of(item, self.path_of(item)) for item in items]
        self.log("Collected", cases=cases, pytest_cov=self.config.stash.get(_PYTEST_COV, None))
        while self.request["waits"]:  # FastCI plans meanwhile, which saves a second start
            real.sleep(_POLL_SECONDS)
            self.request = _request_in(self.logs)
        wanted = _in_order_asked_for(items, self.request["tests"], set(self.request["left_out"]))
        if deselected := set(items).difference(wanted):
            self.config.hook.pytest_deselected(items=[item for item in items if item in deselected])
        if deselected or self.files is not None:
            other_plugins.excuse_absent_prerequisites()
        files = {item.path for item in wanted}
        siblings = [item for item in items if item.path in files]
        items[:] = wanted
        if items and self.request["tracing"]["depth"] != "nothing":
            self.watcher = self.watcher or Watcher(recorder)
            self.watcher.leftovers()
            self.watcher.watch_imports()
            self.watcher.watch_parameters((self.path_of(i), parameters_of(i)) for i in siblings)

    # Running

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Wrapper:
        if tracing.reclaim():
            recorder.note("blind", "something else took Python's trace function at start-up")
        recorder.work_for(("test", item.nodeid, 0))
        ranks = self.lockstep.size if self.lockstep else 1
        self.log("Started", id=item.nodeid, at=real.monotonic(), ranks=ranks)
        self.note_definition(item)
        if self.meter:
            self.meter.start_test()
        self.requested: set[tuple[str, str, int]] = set()
        start = real.monotonic()
        verdict = yield from self.run(item)
        others = self.reruns.verdicts(self.error)
        seconds = real.monotonic() - start
        if not self.meter:
            real_gpus.note_use(recorder)
        if tracing.reclaim():
            recorder.note("blind", "something else took Python's trace function")
        recorder.work_for(SESSION)
        if verdict:
            failures = (each for each in (verdict, *(others or ())) if each["outcome"] == "failed")
            wanted = self.request["find_knobs"] if seconds >= _HEAVY_SECONDS else None
            together = [name for _, name, _ in self.requested & self.costly]
            together += ["<order>"] * other_plugins.has_its_place(item)
            self.log(
                "Finished",
                id=item.nodeid,
                seconds=seconds,
                fixtures=sorted(self.requested),
                costly_fixtures=sorted(together),
                leftovers=self.watcher.leftovers() if self.watcher else [],
                inputs=self.inputs_of(item),
                delegating=descriptions.lines_that_only_delegate(item),
                knobs=self.shrinking.knobs_of(item, *wanted) if wanted else {},
                peak_gpu_bytes=self.meter.peak_bytes if self.meter else 0,
                **next(failures, verdict),
            )
        is_late = real.monotonic() > self.request["deadline"] or self.shrinking.has_leaked
        is_late |= self.request["fail_fast"] and any(report.failed for report in self.reports)
        is_in_step = not self.lockstep or self.lockstep.can_go_on(self.error, is_late)
        self.error = None  # it holds the test's tensors
        # A process that has been a rank of its own reruns cannot be one again.
        if others is not None or not is_in_step or (is_late and not self.lockstep):
            self.log("Stopped")
            item.session.shouldstop = "FastCI runs the other tests later"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        super().pytest_runtest_logreport(report)
        if report.failed:  # Lightning kills this process if a rank has failed too
            failure = {"id": report.nodeid, "seconds": report.duration, **verdict_of([report])}
            self.log("Failing", test={"type": "Finished", **failure})

    def inputs_of(self, item: pytest.Item) -> dict[str, float | str] | None:
        if self.request["find_knobs"] is None:  # it is no recording
            return None
        with tracing.paused():
            # Tests with checks of their own are equivalent only if they are one function.
            function = function_of(item) if descriptions.lines_that_only_delegate(item) else None
            return inputs_of(parameters_of(item), function, item.nodeid)

    def note_definition(self, item: pytest.Item) -> None:
        """A test depends on its own `def`, also when it is skipped and never called."""
        if (function := function_of(item)) and (unit := recorder.unit_of(function.__code__)):
            recorder.note("defined", unit.path, unit.first)
        if descriptions.has_condition_in_a_string(item):
            recorder.note("probed", "<condition>")

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[object]) -> Wrapper:
        if fixturedef.scope == "function":
            yield
            return
        actor = _actor_of(fixturedef)
        interrupted: list[tuple[str, str, int]] = []
        is_lasting = fixturedef.scope in _LASTING

        def start_work() -> None:
            interrupted.append(recorder.work_for(actor))
            if self.watcher:
                self.watcher.start_fixture(actor[1])

        def end_work(is_over: bool, value: object = None) -> None:
            if self.watcher:
                self.watcher.end_fixture(actor[1], is_over, value)
            recorder.work_for(interrupted.pop())

        # It is torn down during some later test, which need not use it. Finalizers run last first.
        fixturedef.addfinalizer(lambda: end_work(is_over=not is_lasting))
        start_work()
        start = real.monotonic()
        with self.shrinking.suspended():  # it serves other tests too
            yield
        fixturedef.addfinalizer(start_work)
        is_slow = real.monotonic() - start >= _HEAVY_SECONDS
        if is_slow and (fixturedef.scope == "package" or fixturedef.params):
            self.costly.add(actor)
        end_work(is_lasting, (fixturedef.cached_result or [None])[0])

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        # These include the fixtures that were asked for by `getfixturevalue`.
        active = getattr(getattr(item, "_request", None), "_fixture_defs", {})
        self.requested |= {_actor_of(each) for each in active.values() if each.scope != "function"}
        for name in active.keys() - getattr(item, "fixturenames", ()):
            recorder.note("probed", f"<fixture> {name}")  # collection cannot show an override

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK  # or a launcher would make a failure of it
        if "FASTCI_TUNE_GC" in os.environ:
            gc_tuning.spare_pytest_its_collections(self.config)
        recorder.work_for(SESSION)
        self.log(
            "Ended",
            has_torch="torch" in sys.modules,
            uses_xdist=hasattr(self.config, "workerinput"),
        )

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        recorder.work_for(SESSION)  # the project's last hooks can fail a run too
        tracing.stop()


def _in_order_asked_for(
    items: list[pytest.Item], tests: list[str] | None, left_out: set[str]
) -> list[pytest.Item]:
    items = [item for item in items if item.nodeid not in left_out]
    if tests is None:
        return items
    place = {test: number for number, test in enumerate(tests)}
    # An id may differ from run to run. Then every parameter of the function runs.
    absent = place.keys() - {item.nodeid for item in items} - left_out
    functions = {test.partition("[")[0]: place[test] for test in absent}
    for item in items:
        if (function := item.nodeid.partition("[")[0]) in functions:
            place.setdefault(item.nodeid, functions[function])
    return sorted((item for item in items if item.nodeid in place), key=lambda i: place[i.nodeid])


def _passed_over(collector: pytest.Collector, is_wanted: bool) -> pytest.CollectReport | None:
    """Leaves a file without a wanted test unimported, also one named on the command line."""
    if is_wanted or not isinstance(collector, pytest.File):
        return None
    if any(f"{collector.path.name}::" in word for word in collector.config.args):
        return None
    other_plugins.mention_uncollected(collector)
    return pytest.CollectReport(collector.nodeid, "passed", None, [])


def _actor_of(fixture: pytest.FixtureDef[object]) -> tuple[str, str, int]:
    return "fixture", f"{fixture.baseid}::{fixture.argname}", 0
