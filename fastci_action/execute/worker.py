"""One start of pytest: its first batch of tests, and those that are forked from its checkpoint."""

import json
import os
import re
import shutil
import signal
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path

import cluster_model
from fastci_action.evidence.footprints import Footprints
from fastci_action.evidence.joining import joined
from fastci_action.execute import cleanup, events
from fastci_action.execute.activity import Activity
from fastci_action.execute.batch import Batch, Request
from fastci_action.execute.channel import Channel, ForkOrder
from fastci_action.execute.dumps import Dumps
from fastci_action.execute.event_log import EventLog
from fastci_action.execute.events import Finished
from fastci_action.execute.options import RunOptions
from fastci_action.execute.processes import ForkedPytest, Launch, NewPytest
from fastci_action.execute.progress import Progress
from fastci_action.execute.results import Result, Results, Startup
from fastci_action.project.context import Project
from fastci_action.support.redaction import redacted

_POLL_SECONDS = 0.02
_STACK_SECONDS, _MOST_WAITS = 0.3, 7
_OUTPUT_KEPT = 4000
_OF_PYTEST = re.compile(r"/(_?pytest|pluggy|unittest|_fastci)/|<frozen ")
_fork_numbers = count(1)


class Worker(ExitStack):
    """Starts at once, imports the project once it may `go`, and collects once it is asked.

    Closing it stops all that is left.
    """

    def __init__(
        self,
        project: Project,
        launch: Launch,
        logs: Path,
        hub: cluster_model.Cluster | None,
        keeps_checkpoint: bool,
    ) -> None:
        super().__init__()
        self.launch, self.hub, self._logs = launch, hub, logs
        self.keeps_checkpoint = keeps_checkpoint
        self._root, self.only_collects = project.root, False
        self._has_every_file: bool | None = None  # until it is asked
        self._imports = Footprints()  # which a fork does not repeat
        logs.mkdir()
        self.callback(shutil.rmtree, logs, ignore_errors=True)
        self._channel = self.enter_context(Channel(logs / "channel"))
        has_real_gpus = project.interpreter.has_torch and not hub
        self._dumps = Dumps(logs / "dumps", project.root, is_on=has_real_gpus)
        for_plugin = {
            "commands": project.settings.commands,
            "shuffles": launch.shuffles,
            "keeps_checkpoint": keeps_checkpoint,
        }
        (logs / "launch.json").write_text(json.dumps(for_plugin))
        (logs / "held").touch()
        started = NewPytest(project, launch, logs, hub, self._dumps.environment)
        self._processes: NewPytest | ForkedPytest = self.enter_context(started)

    @property
    def has_checkpoint(self) -> bool:
        return bool(self._channel.ranks_to_fork)

    def can_fork(self, request: Request) -> bool:
        return self._channel.can_fork(request.files)

    def go(self, expects_tests: bool) -> None:
        if expects_tests:
            self.expect_tests()
        self._begin()
        (self._logs / "held").unlink()

    def expect_tests(self) -> None:
        """A shared start then gets ready for them before it becomes several ranks."""
        (self._logs / "expects-tests").touch()

    def expect_no_tests(self) -> None:
        """Its ranks then share one start, and so one hash seed, with which no test is to run."""
        (self._logs / "expects-no-tests").touch()
        self.only_collects = True

    def ask(self, request: Request) -> None:
        """The first request settles which files it collects."""
        self._request = request
        if self._has_every_file is None:
            self._has_every_file = request.files is None
            (self._logs / "files.new").write_text(json.dumps(request.files))
            (self._logs / "files.new").rename(self._logs / "files.json")
        self._channel.answer_with(None if request.waits else asdict(request))

    def fork(self, request: Request, is_traced: bool) -> None:
        for file in (*self._logs.glob("*.jsonl"), *self._logs.glob("*.stack")):
            file.unlink()
        os.truncate(self._logs / "output", 0)
        self._begin()
        self.ask(request)
        order = ForkOrder(request.files, next(_fork_numbers), is_traced)
        self._processes = self.enter_context(ForkedPytest(self._channel, self._logs, order))

    def _begin(self) -> None:
        self._log, self._began = EventLog(self._logs), time.monotonic()
        self._dumps.diagnoses.clear()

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
                self._dumps.after(started.id, failed=True, is_stuck=self._processes.status is None)
        except KeyboardInterrupt:  # what has finished is still of use
            was_interrupted = True
        status = self._processes.status
        self._processes.close()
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
                is_forked=isinstance(self._processes, ForkedPytest),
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
        )

    def _batch(self, results: Mapping[str, Result]) -> Batch:
        log, footprints = self._log, self._log.take_footprints()
        is_fork = isinstance(self._processes, ForkedPytest)
        if is_fork:
            footprints = joined(self._imports, footprints)
        else:
            others = {actor for actor in footprints.of if actor.kind not in ("import", "session")}
            self._imports = joined(self._imports, footprints, without=others)
        startup = Startup(
            log.startup_seconds if results and not is_fork else 0,
            log.uses_xdist and bool(results),
            log.pytest_cov,
            frozenset(log.stateful_files),
        )
        return Batch(
            dict(log.cases),
            dict(log.broken),
            frozenset(log.skipped_files),
            self._has_every_file or (is_fork and self._request.files is None),
            log.has_torch,
            Results(results, tuple(results.values()), (), footprints, startup),
        )

    def _activities(self) -> dict[str, Activity]:
        seen = self.hub.events() if self.hub else ()
        activities = self._log.activities((e for e in seen if e.at >= self._began), self._root)
        for test, diagnoses in self._dumps.diagnoses.items():
            activities[test] = replace(Activity.of(()), diagnoses=diagnoses)
        return activities

    def _stacks(self) -> str:
        """Where pytest's own processes are, with the innermost frame last as in a traceback."""
        files = sorted(self._logs.glob("*.stack"))
        sizes = {f: f.stat().st_size for f in files if cleanup.is_alive(f.with_suffix(".jsonl"))}
        for file in sizes:
            os.kill(cleanup.process_of(file), signal.SIGPROF)
        for _ in range(_MOST_WAITS):
            time.sleep(_STACK_SECONDS)
            if all(file.stat().st_size > size for file, size in sizes.items()):
                break
        dumps = (file.read_text(errors="replace").rpartition("first):\n")[2] for file in files)
        frames = (line for dump in dict.fromkeys(dumps) for line in reversed(dump.splitlines()))
        return "".join(f"\n{line}" for line in frames if not _OF_PYTEST.search(line))

    def _end_jobs(self) -> None:
        """The cluster then says where each rank was."""
        if self.hub:
            self.hub.end_jobs()
            time.sleep(_STACK_SECONDS)

    def _has_exited(self) -> bool:
        deadline = time.monotonic() + _POLL_SECONDS
        while self._processes.status is None and (left := deadline - time.monotonic()) > 0:
            self._channel.serve(left)
        return self._processes.status is not None


def _is_clean(log: EventLog, status: int | None) -> bool:
    """Whether pytest's tests and files account for how it ended."""
    failures = (each.outcome == "failed" for each in log.finished.values())
    explained = bool(log.broken) or any(failures)
    if log.was_stopped:  # ranks that a failure put out of step may not end in good order
        return explained or (log.has_ended and status in (0, 1, 2))
    return log.has_ended and (status == 0 or (explained and status in (1, 2, 4)))


def _cut_short(
    test: events.Started, failure: Finished | None, output: str, ending: str
) -> Finished:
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
