"""Runs pytest in a fork of this process, which has imported the suite's heavy libraries once."""

import json
import os
import resource
import signal
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field

import pytest


@dataclass
class Run:
    selected: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    failed: list[str] = field(default_factory=list)
    collects: bool = False
    cpu_seconds: dict[str, float] = field(default_factory=dict)  # a busy machine changes them less


class _Observer:
    def __init__(self, only: set[str] | None, runs: bool, test_limit: float) -> None:
        self.run, self._only, self._runs, self._limit = Run(), only, runs, test_limit
        self.save = lambda: None

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if self._only is None or item.nodeid in self._only]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        self.run.selected = [item.nodeid for item in session.items]
        self.run.collects = not session.testsfailed
        if not self._runs:
            self.save()

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.run.cpu_seconds[nodeid] = -_cpu_seconds()
        signal.signal(signal.SIGALRM, lambda *_: pytest.fail("it hangs"))
        signal.setitimer(signal.ITIMER_REAL, self._limit)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self.run.cpu_seconds[nodeid] += _cpu_seconds()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            signal.setitimer(signal.ITIMER_REAL, 0)
        self.run.seconds[report.nodeid] = self.run.seconds.get(report.nodeid, 0) + report.duration
        if report.failed:
            self.run.failed.append(report.nodeid)


def _cpu_seconds() -> float:
    uses = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(each.ru_utime + each.ru_stime for each in uses)


def run_pytest(
    arguments: list[str],
    only: set[str] | None = None,
    runs: bool = True,
    test_limit: float = 0,
    limit: float = 3600,
) -> Run | None:
    """None if it crashed or ran past `limit`. Without `runs`, it ends once tests are selected."""
    with tempfile.TemporaryFile("w+") as result:
        child = os.fork()
        if not child:
            observer = _Observer(only, runs, test_limit)

            def save() -> None:
                json.dump(vars(observer.run), result)
                result.flush()
                os._exit(0)

            observer.save = save
            try:
                os.setsid()
                for stream in (0, 1, 2):
                    os.dup2(os.open(os.devnull, os.O_RDWR), stream)
                pytest.main(["--tb=no", *arguments], [observer])
                save()
            finally:
                os._exit(1)
        deadline = time.monotonic() + limit
        while not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if time.monotonic() > deadline:
                break
            time.sleep(0.02)
        with suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)
        os.waitpid(child, 0)
        result.seek(0)
        text = result.read()
    return Run(**json.loads(text)) if text else None
