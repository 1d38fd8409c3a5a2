"""Collects only the files that are needed, and keeps the tests that FastCI then asks for."""

from __future__ import annotations

import os
import sys
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from _fastci import forkserver
from _fastci.plugin import channel, checkpoint, descriptions, other_plugins, ranks
from _fastci.plugin.commands import commands_of
from _fastci.plugin.context import Context, log, path_of
from _fastci.plugin.descriptions import MOST_OUTPUT, case_of, parameters_of
from _fastci.plugin.sparing import Sparing
from _fastci.plugin.startup_effects import StartupEffects, acts_as_it_is_imported
from _fastci.runtime import child_env
from _fastci.runtime.expectations import expects, files_to_collect
from _fastci.runtime.finalizers import freeze_unless_finalizing
from _fastci.secrets.masking import Names
from _fastci.trace import tracing
from _fastci.trace.recorder import SESSION
from _fastci.trace.recorder import current as recorder

PYTEST_COV = pytest.StashKey["dict[str, object] | None"]()
STARTUP_EFFECTS = pytest.StashKey[StartupEffects]()  # if a checkpoint is wanted


class Collection:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._want(files_to_collect())
        self._places: dict[str, int] = {}  # of the files, in pytest's order
        self._passed_over: list[pytest.Collector] = []
        self._imported = ""  # the file of tests that collection has just come to
        self._logged: list[tuple[str, dict[str, str]]] = []

    def _want(self, files: list[str] | None) -> None:
        self._files = None if files is None else set(files)

    def _log(self, kind: str, **details: str) -> None:
        self._logged.append((kind, details))
        log(kind, **details)

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Any:
        self._check_last_import()  # a file's classes are collected before its own report
        path = path_of(collector)
        self._places.setdefault(path, len(self._places))
        if report := passed_over(collector, self._files is None or path in self._files):
            self._passed_over.append(collector)
        self._imported = path if isinstance(collector, pytest.Module) and not report else ""
        return report

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        """A file of this kind may hold a test tomorrow, even if none does today."""
        if isinstance(collector, pytest.File) and type(collector) is not pytest.Module:
            recorder.note("probed", f"<searched> {collector.path.suffix}")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._check_last_import()
        if report.failed:
            [output] = descriptions.without_secrets(report.longreprtext)
            self._log("Broken", id=report.nodeid, output=output[-MOST_OUTPUT:])
        elif report.skipped:
            self._log("Skipped", id=report.nodeid)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None]:
        context, config = self._context, session.config
        forkserver.split_ranks()
        if context.watcher:
            context.watcher.note_instances(is_whole=self._files is None)
        if "torch" in sys.modules:
            with tracing.paused():
                freeze_unless_finalizing(recorder.paths)
        if effects := config.stash.get(STARTUP_EFFECTS, None):
            effects.stop()
            is_of_use = not hasattr(config, "workerinput") and not expects("no-tests")
            if is_of_use and (asked := checkpoint.take(effects, self._can_collect_late)):
                self._resume(session, items, asked)
        items += commands_of(session, context.launch["commands"])
        yield
        if context.watcher:
            context.watcher.note_instances(is_whole=False)  # of hooks, and of files collected late
        if tracing.reclaim():
            recorder.note("blind", "something else took Python's trace function at start-up")
        recorder.work_for(SESSION)
        secrets = Names(os.environ)
        cases = [case_of(item, path_of(item), secrets) for item in items]
        pytest_cov = config.stash.get(PYTEST_COV, None)
        size, has_torch = ranks.launched_together() or 1, "torch" in sys.modules
        log("Collected", cases=cases, pytest_cov=pytest_cov, ranks=size, has_torch=has_torch)
        context.request = channel.ask("AsksForTests")  # FastCI may plan meanwhile
        context.sparing = Sparing(context.request["sparing"], needs_every_line=bool(pytest_cov))
        if context.request["hash_seeds"]:
            child_env.export("FASTCI_HASH_SEEDS", str(context.request["hash_seeds"]))
        if not context.request["needs_every_file"]:
            config.option.continue_on_collection_errors = True
        if not context.request["shows_tracebacks"]:
            config.option.tbstyle = "no"
        self._keep_wanted(config, items)

    def _check_last_import(self) -> None:
        watcher, path, self._imported = self._context.watcher, self._imported, ""
        if watcher and path and watcher.has_changed_state():
            self._log("Stateful", path=path)

    def _can_collect_late(self, files: list[str] | None) -> bool:
        """pytest would have imported some of those before the files that are loaded already."""
        late = [each for each in self._passed_over if files is None or path_of(each) in files]
        last = max(
            map(self._places.__getitem__, self._places.keys() & (self._files or ())), default=0
        )
        early = (each for each in late if self._places[path_of(each)] < last)
        return not any(acts_as_it_is_imported(each.path) for each in early)

    def _resume(
        self, session: pytest.Session, items: list[pytest.Item], order: dict[str, Any]
    ) -> None:
        """In a fork of the checkpoint, which may need files that the first batch did not."""
        recorder.lead()
        self._context.lead()
        for kind, details in self._logged:
            log(kind, **details)
        if not order["is_traced"]:
            self._context.tracing = "nothing"
            tracing.stop()
        self._want(order["files"])
        waiting, self._passed_over = self._passed_over, []
        late = [item for file in waiting for item in _items_in(file, session)]
        if late:
            items[:] = sorted((*items, *late), key=lambda item: self._places.get(path_of(item), 0))

    def _keep_wanted(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        context, request = self._context, self._context.request
        wanted = _in_order_asked_for(items, request["tests"], set(request["left_out"]))
        if deselected := set(items).difference(wanted):
            config.hook.pytest_deselected(items=[item for item in items if item in deselected])
        if deselected or self._files is not None:
            other_plugins.excuse_absent_prerequisites()
        files = {item.path for item in wanted}
        siblings = [item for item in items if item.path in files]
        items[:] = wanted
        if items and context.tracing != "nothing" and context.sparing.watches:
            watcher = context.watch()
            watcher.has_changed_state()
            watcher.watch_imports()
            watcher.watch_parameters((path_of(each), parameters_of(each)) for each in siblings)


def _items_in(file: pytest.Collector, session: pytest.Session) -> Iterator[pytest.Item]:
    """As `session.genitems` would, had it not kept the empty report of this file."""
    report = file.ihook.pytest_make_collect_report(collector=file)
    for node in report.result if report.passed else ():
        yield from session.genitems(node)
    file.ihook.pytest_collectreport(report=report)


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


def passed_over(collector: pytest.Collector, is_wanted: bool) -> pytest.CollectReport | None:
    """Leaves a file without a wanted test unimported, also one named on the command line."""
    if is_wanted or not isinstance(collector, pytest.File):
        return None
    if any(f"{collector.path.name}::" in word for word in collector.config.args):
        return None
    other_plugins.mention_uncollected(collector)
    return pytest.CollectReport(collector.nodeid, "passed", None, [])
