"""One pytest process, from its start to the end of all that it started."""

import json
import math
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import cluster_model
from fastci_action.evidence.model import Case, Workload
from fastci_action.execute import cleanup
from fastci_action.execute.activity import Activity
from fastci_action.execute.dumps import Dumps
from fastci_action.execute.event_log import EventLog
from fastci_action.execute.events import Finished, Started
from fastci_action.execute.options import RunOptions, Tracing
from fastci_action.execute.progress import Progress
from fastci_action.execute.results import Result, Results, Startup
from fastci_action.project.context import Project
from fastci_action.project.environment import injected
from fastci_action.support.redaction import redacted

_POLL_SECONDS = 0.03
_STACK_SECONDS = 0.3
_OUTPUT_KEPT = 4000
_OF_PYTEST = re.compile(r"/(_?pytest|pluggy|_fastci)/|<frozen ")


@dataclass(frozen=True)
class Launch:
    """What is fixed once pytest has started."""

    simulated: bool
    tracing: Tracing
    pytest_options: Sequence[str]
    variables: Mapping[str, str]
    tunes_gc: bool
    shuffles: bool
    commands: Mapping[str, str]
    find_knobs: tuple[Sequence[str], Sequence[str]] | None  # the declared, and the pinned


@dataclass(frozen=True)
class Request:
    """What the plugin is to do. None means all."""

    tests: Sequence[str] | None = None  # in the order to run them
    files: Sequence[str] | None = None  # to collect
    left_out: Sequence[str] = ()
    needs_every_file: bool = False  # or else it runs no test, as plain pytest
    waits: bool = False  # after collection, for another request
    workloads: Mapping[str, Workload] = field(default_factory=dict)
    deadline: float = math.inf  # once it has passed, pytest stops after the test in hand
    fail_fast: bool = False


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
    has_ended_in_order: bool = False
    is_waiting: bool = False


class Worker(ExitStack):
    """Starts at once. Closing it stops all that is left."""

    def __init__(
        self,
        project: Project,
        launch: Launch,
        request: Request,
        logs: Path,
        hub: cluster_model.Cluster | None,
    ) -> None:
        super().__init__()
        self.launch, self.hub, self._logs = launch, hub, logs
        self._has_every_file, self._began = request.files is None, time.monotonic()
        logs.mkdir()
        has_real_gpus = project.interpreter.has_torch and not hub
        self._dumps = Dumps(logs / "dumps", project.root, is_on=has_real_gpus)
        self._log = EventLog(logs)
        self.ask(request)
        self._process = self._start(project)
        self.callback(shutil.rmtree, logs, ignore_errors=True)
        self._running = self.enter_context(ExitStack())
        folders = [logs.parent, hub.folder] if hub else [logs.parent]
        self._running.enter_context(cleanup.watchdog(-self._process.pid, folders))
        self._running.callback(cleanup.stop_strays, logs)
        self._running.callback(cleanup.stop_group, self._process)

    def ask(self, request: Request) -> None:
        self._request = request
        draft = self._logs / "request.new"
        draft.write_text(json.dumps(asdict(self.launch) | asdict(request)))
        draft.replace(self._logs / "request.json")

    def wait(self, options: RunOptions, progress: Progress) -> Batch:
        """Until pytest ends, or has collected its tests and waits."""
        log, was_interrupted = self._log, False
        overdue, stacks = None, ""

        def read() -> None:
            for finished in log.read():
                if options.is_shown:
                    progress.finished(finished)
                self._dumps.after(finished.id, failed=finished.outcome == "failed")

        try:
            while not self._has_exited():
                read()
                if overdue := log.overdue(options.time_limit_of):
                    stuck, stacks = log.unfinished, self._stacks()
                    self._end_jobs()
                    read()
                    if log.unfinished == stuck:  # or its ranks were all that held it up
                        break
                    overdue, stacks = None, ""
                if self._request.waits and log.has_collected:
                    return replace(self._batch({}), is_waiting=True)
                if log.has_stranded_ranks:
                    break
                if options.cancelled.is_set():
                    raise KeyboardInterrupt
            for started in log.unfinished:
                self._dumps.after(started.id, failed=True, is_stuck=self._process.poll() is None)
        except KeyboardInterrupt:  # what has finished is still of use
            was_interrupted = True
        status = self._process.poll()
        with self:
            self._running.close()
            read()
            log.read_children()
            activities = self._activities()
            output = (self._logs / "output").read_text(errors="replace")[-4 * _OUTPUT_KEPT :]

        ending, is_clean = _ending(status, overdue), _is_clean(log, status)
        if log.unfinished or not is_clean:
            output = redacted(output)[-_OUTPUT_KEPT:].strip()  # a cut could take a token's prefix
        cut_short = [
            _cut_short(each, log.first_failures.get(each.id), output + stacks, ending)
            for each in log.unfinished
            if not was_interrupted
        ]
        for finished in cut_short if options.is_shown else ():
            progress.finished(finished)
        results = {
            each.id: Result(
                each,
                activities.get(each.id) or Activity.of(()),
                self.launch.simulated,
                started_at=log.started_at[each.id],
                process=log.process_of[each.id],
                variables=self.launch.variables,
                timed_out=bool(overdue) and each in cut_short,
            )
            for each in (*log.finished.values(), *cut_short)
        }
        problem = "" if cut_short or is_clean else f"{ending}.\n{output}"
        if "" in activities and activities[""].diagnoses:
            problem = problem or f"Before the first test: {activities[''].diagnoses[0].message}"
        has_failed = any(each.test.outcome == "failed" for each in results.values())
        is_over = time.monotonic() > self._request.deadline or (
            self._request.fail_fast and has_failed
        )
        return replace(
            self._batch(results),
            problem=problem,
            was_cut_short=bool(cut_short or log.was_stopped) and not is_over,
            was_interrupted=was_interrupted,
            has_ended_in_order=is_clean and not (log.unfinished or log.was_stopped),
        )

    def _batch(self, results: Mapping[str, Result]) -> Batch:
        log = self._log
        startup = Startup(
            log.startup_seconds if results else 0,
            log.uses_xdist and bool(results),
            log.pytest_cov,
            frozenset(log.stateful_files),
        )
        return Batch(
            dict(log.cases),
            dict(log.broken),
            frozenset(log.skipped_files),
            self._has_every_file,
            log.has_torch,
            Results(results, tuple(results.values()), (), log.take_footprints(), startup),
        )

    def _activities(self) -> dict[str, Activity]:
        events = self.hub.events() if self.hub else ()
        activities = self._log.activities(each for each in events if each.at >= self._began)
        for test, diagnoses in self._dumps.diagnoses.items():
            activities[test] = replace(Activity.of(()), diagnoses=diagnoses)
        return activities

    def _start(self, project: Project) -> subprocess.Popen[bytes]:
        launch = self.launch
        (self._logs / "changed.json").write_text(json.dumps(launch.tracing.changed))
        environment = {
            **self._dumps.environment,
            **injected(project.environment, cluster_model.DEVICES_PATH),
            "FASTCI_LOGS": str(self._logs),
            "FASTCI_TRACING": launch.tracing.depth,
            **({"FASTCI_TUNE_GC": "1"} if launch.tunes_gc else {}),
            "FASTCI_ROOT": str(project.root),
            "FASTCI_COPIES": json.dumps(project.interpreter.copies),
            **(self.hub.environment if self.hub else {}),
            **({"FASTCI_LAUNCHER": "parent"} if project.suite.launcher else {}),
            **launch.variables,
        }
        plugins = ["_fastci.plugin.hooks", *[cluster_model.PYTEST_PLUGIN] * bool(self.hub)]
        pytest = [*project.python_command, "-m", "pytest", "--color=no"]
        pytest += [word for plugin in plugins for word in ("-p", plugin)]
        with (self._logs / "output").open("wb") as output:
            return subprocess.Popen(
                [*pytest, *launch.pytest_options, *project.suite.pytest_args],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def _stacks(self) -> str:
        """Where pytest's own processes are, with the innermost frame last as in a traceback."""
        files = sorted(self._logs.glob("*.stack"))
        for file in files:
            if cleanup.is_alive(file.with_suffix(".jsonl")):
                os.kill(cleanup.process_of(file), signal.SIGPROF)
        time.sleep(_STACK_SECONDS)
        dumps = (file.read_text(errors="replace").rpartition("first):\n")[2] for file in files)
        frames = (line for dump in dict.fromkeys(dumps) for line in reversed(dump.splitlines()))
        return "".join(f"\n{line}" for line in frames if not _OF_PYTEST.search(line))

    def _end_jobs(self) -> None:
        """The cluster then says where each rank was."""
        if self.hub:
            self.hub.end_jobs()
            time.sleep(_STACK_SECONDS)

    def _has_exited(self) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_POLL_SECONDS)
        return self._process.returncode is not None


def _is_clean(log: EventLog, status: int | None) -> bool:
    """Whether pytest's tests and files account for how it ended."""
    failures = (each.outcome == "failed" for each in log.finished.values())
    explained = bool(log.broken) or any(failures)
    if log.was_stopped:  # ranks that a failure put out of step may not end in good order
        return explained or (log.has_ended and status in (0, 1, 2))
    return log.has_ended and (status == 0 or (explained and status in (1, 2, 4)))


def _cut_short(test: Started, failure: Finished | None, output: str, ending: str) -> Finished:
    message, output = (failure.message, failure.output) if failure else (ending, output)
    seconds = time.monotonic() - test.at
    return Finished(test.id, "failed", seconds, message=message, output=f"{output}\n{ending}")


def _ending(status: int | None, overdue: float | None) -> str:
    if overdue:
        return f"It was stopped after {overdue:.0f} s. The setting test-timeout gives it longer"
    if status is None:
        return "It was stopped, since another rank had failed"
    if status < 0:
        return f"pytest was killed by {signal.Signals(-status).name}"
    return f"pytest exited with status {status}"
