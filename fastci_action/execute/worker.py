"""One pytest process, from its start to the end of all that it started."""

import json
import math
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from threading import Event
from typing import Literal

import cluster_model
from fastci_action.evidence.footprints import Footprints
from fastci_action.evidence.model import Workload
from fastci_action.execute import cleanup
from fastci_action.execute.activity import Activity
from fastci_action.execute.dumps import Dumps
from fastci_action.execute.event_log import Result, Transcript
from fastci_action.execute.events import Finished, Started
from fastci_action.project.context import Project
from fastci_action.project.environment import injected
from fastci_action.support.redaction import redacted

_POLL_SECONDS = 0.03
_STACK_SECONDS = 0.3
_OUTPUT_KEPT = 4000
_OF_PYTEST = re.compile(r"/(_?pytest|pluggy|_fastci)/|<frozen ")


@dataclass(frozen=True)
class Tracing:
    """What is noted as tests run. Coverage needs only lines, which costs far less than evidence."""

    depth: Literal["nothing", "lines", "evidence"]
    changed: Sequence[str] = ()  # files in which those lines are told apart by test


@dataclass(frozen=True)
class Request:
    """What the plugin is to do. None means all."""

    tests: Sequence[str] | None = None  # in the order to run them
    files: Sequence[str] | None = None  # to collect
    left_out: Sequence[str] = ()
    waits: bool = False  # after collection, for another request
    workloads: Mapping[str, Workload] = field(default_factory=dict)
    find_knobs: tuple[Sequence[str], Sequence[str]] | None = None  # the declared, and the pinned
    commands: Mapping[str, str] = field(default_factory=dict)
    deadline: float = math.inf  # once it has passed, pytest stops after the test in hand
    fail_fast: bool = False
    options: Sequence[str] = ()  # for pytest
    variables: Mapping[str, str] = field(default_factory=dict)
    tracing: Tracing = Tracing("evidence")
    hastens: bool = False
    shuffles: bool = False  # if the project has a plugin for that


@dataclass(frozen=True)
class Session:
    transcript: Transcript
    results: dict[str, Result]
    problem: str  # what went wrong that no test or file accounts for
    was_cut_short: bool  # by a test, so the others need a new pytest
    was_interrupted: bool = False
    is_waiting: bool = False


class Pytest(ExitStack):
    """Starts at once. Closing it stops all that is left."""

    def __init__(
        self, project: Project, request: Request, simulated: bool, footprints: Footprints
    ) -> None:
        super().__init__()
        self.simulated = simulated
        with ExitStack() as stack:
            folder = tempfile.TemporaryDirectory(prefix="fastci-", ignore_cleanup_errors=True)
            self._logs = Path(stack.enter_context(folder))
            self._cluster = stack.enter_context(project.cluster()) if simulated else None
            has_real_gpus = project.interpreter.has_torch and not simulated
            self._dumps = Dumps(self._logs / "dumps", project.root, is_on=has_real_gpus)
            self._transcript = Transcript(self._logs, footprints)
            self.ask(request)
            self._process = self._start(project)
            folders = [self._logs, self._cluster.folder] if self._cluster else [self._logs]
            stack.enter_context(cleanup.watchdog(-self._process.pid, folders))
            self._running = stack.enter_context(ExitStack())
            self._running.callback(cleanup.stop_strays, self._logs)
            self._running.callback(cleanup.stop_group, self._process)
            self.push(stack.pop_all())

    def ask(self, request: Request) -> None:
        self._request = request
        draft = self._logs / "request.new"
        draft.write_text(json.dumps(asdict(request)))
        draft.replace(self._logs / "request.json")

    def wait(
        self,
        on_finished: Callable[[Finished], None],
        time_limit_of: Callable[[str], float],
        stop: Event | None = None,
    ) -> Session:
        """Until pytest ends, or has collected its tests and waits."""
        transcript, was_interrupted = self._transcript, False
        overdue, stacks = None, ""

        def read() -> None:
            for finished in transcript.read():
                on_finished(finished)
                self._dumps.after(finished.id, failed=finished.outcome == "failed")

        try:
            while not self._has_exited():
                read()
                if overdue := transcript.overdue(time_limit_of):
                    stuck, stacks = transcript.unfinished, self._stacks()
                    self._end_jobs()
                    read()
                    if transcript.unfinished == stuck:  # or its ranks were all that held it up
                        break
                    overdue, stacks = None, ""
                if self._request.waits and transcript.has_collected:
                    return Session(transcript, {}, "", False, is_waiting=True)
                if transcript.waits_in_vain:
                    break
                if stop and stop.is_set():
                    raise KeyboardInterrupt
            for started in transcript.unfinished:
                self._dumps.after(started.id, failed=True, is_stuck=self._process.poll() is None)
        except KeyboardInterrupt:  # what has finished is still of use
            was_interrupted = True
        status = self._process.poll()
        with self:
            self._running.close()
            read()
            transcript.read_children()
            activities = transcript.activities(self._cluster.events() if self._cluster else ())
            output = (self._logs / "output").read_text(errors="replace")[-4 * _OUTPUT_KEPT :]
        for test, diagnoses in self._dumps.diagnoses.items():
            activities[test] = replace(Activity.of(()), diagnoses=diagnoses)

        ending = _ending(status, overdue)
        if transcript.unfinished or not _is_clean(transcript, status):
            output = redacted(output)[-_OUTPUT_KEPT:].strip()  # a cut could take a token's prefix
        cut_short = [
            _cut_short(each, transcript.first_failures.get(each.id), output + stacks, ending)
            for each in transcript.unfinished
            if not was_interrupted
        ]
        for finished in cut_short:
            on_finished(finished)
        results = {
            each.id: Result(
                each,
                activities.get(each.id) or Activity.of(()),
                self.simulated,
                started_at=transcript.started_at[each.id],
                process=transcript.process_of[each.id],
                variables=self._request.variables,
                timed_out=bool(overdue) and each in cut_short,
            )
            for each in (*transcript.finished.values(), *cut_short)
        }
        problem = "" if cut_short or _is_clean(transcript, status) else f"{ending}.\n{output}"
        if "" in activities and activities[""].diagnoses:
            problem = problem or f"Before the first test: {activities[''].diagnoses[0].message}"
        has_failed = any(each.test.outcome == "failed" for each in results.values())
        is_over = time.monotonic() > self._request.deadline or (
            self._request.fail_fast and has_failed
        )
        goes_on = bool(cut_short or transcript.was_stopped) and not is_over
        return Session(transcript, results, problem, goes_on, was_interrupted)

    def _start(self, project: Project) -> subprocess.Popen[bytes]:
        (self._logs / "changed.json").write_text(json.dumps(self._request.tracing.changed))
        environment = {
            **self._dumps.environment,
            **injected(project.environment, cluster_model.DEVICES_PATH),
            "FASTCI_LOGS": str(self._logs),
            "FASTCI_TRACING": self._request.tracing.depth,
            **({"FASTCI_HASTE": "1"} if self._request.hastens else {}),
            "FASTCI_ROOT": str(project.root),
            "FASTCI_COPIES": json.dumps(project.interpreter.copies),
            **(self._cluster.environment if self._cluster else {}),
            **({"FASTCI_LAUNCHER": "parent"} if project.suite.launcher else {}),
            **self._request.variables,
        }
        pytest = [
            *project.python_command,
            "-m",
            "pytest",
            "-p",
            "_fastci.plugin.hooks",
            "--color=no",
        ]
        pytest += ["-p", cluster_model.PYTEST_PLUGIN] if self._cluster else []
        with (self._logs / "output").open("wb") as output:
            return subprocess.Popen(
                [*pytest, *self._request.options, *project.suite.pytest_args],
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
        if self._cluster:
            self._cluster.end_jobs()
            time.sleep(_STACK_SECONDS)

    def _has_exited(self) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_POLL_SECONDS)
        return self._process.returncode is not None


def _is_clean(transcript: Transcript, status: int | None) -> bool:
    """Whether pytest's tests and files account for how it ended."""
    failures = (each.outcome == "failed" for each in transcript.finished.values())
    explained = bool(transcript.broken) or any(failures)
    if transcript.was_stopped:  # ranks that a failure put out of step may not end in good order
        return explained or (transcript.has_ended and status in (0, 1, 2))
    return transcript.has_ended and (status == 0 or (explained and status in (1, 2, 4)))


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
