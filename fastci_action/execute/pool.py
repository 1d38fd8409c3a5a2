"""Owns the logs, the hubs and every pytest process of one command."""

import os
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from threading import Lock

import cluster_model
from fastci_action.execute import cleanup
from fastci_action.execute.batch import Batch, Request
from fastci_action.execute.options import RunOptions, Tracing
from fastci_action.execute.processes import Launch
from fastci_action.execute.progress import Progress
from fastci_action.execute.results import Results
from fastci_action.execute.worker import Worker
from fastci_action.project import machine
from fastci_action.project.context import Project

_LONGEST_TEMPORARY_FOLDER = 60  # a socket's path holds 103 bytes


def _starts() -> int:
    """That ranks share. Each has a hash seed of its own, and so long as it has a core, is free."""
    return max(machine.cores(), 2)


class WorkerPool(ExitStack):
    """Starts nothing until it is asked to. Closing it stops all that is left."""

    def __init__(self, project: Project, progress: Progress) -> None:
        super().__init__()
        self.project, self.progress = project, progress
        self._lock, self._numbers = Lock(), count()  # parallel jobs ask from threads
        self._folder: Path | None = None
        self._idle_hubs: list[cluster_model.Cluster] = []
        self._waiting: list[Worker] = []  # for their first batch
        self._spare: Worker | None = None  # which may never be needed
        self._checkpoints: dict[bool, Worker] = {}  # by whether it is simulated
        # A real driver cannot be used in a fork of a process that has asked it anything.
        is_forkable = sys.platform == "linux" and not machine.has_gpus()
        self._can_fork = is_forkable and project.settings.fork_ranks

    @property
    def is_collecting(self) -> bool:
        return bool(self._waiting)

    def shares_starts(self, options: RunOptions) -> bool:
        return self._can_fork and options.shares_starts and bool(self.project.suite.launcher)

    def start_spare(self, options: RunOptions, simulated: bool) -> None:
        """It goes no further than to load pytest, until a start with these options is needed."""
        self._spare = self._held(options, simulated)

    def start_collecting(self, options: RunOptions, simulated: bool) -> None:
        """So that it is under way when `run` asks for it."""
        if all(each.launch.simulated != simulated for each in self._waiting):
            self._waiting.append(worker := self._start(options, simulated, expects_tests=False))
            worker.ask(Request(waits=True))

    def start_ahead(self, options: RunOptions, simulated: bool) -> None:
        """Of the plan, which is to say which files and tests."""
        if not self._waiting:
            self._waiting.append(self._start(options, simulated, expects_tests=True))

    def expect_tests(self) -> None:
        for worker in self._waiting:
            worker.expect_tests()

    def expect_no_tests(self, options: RunOptions) -> None:
        """Should there be some after all, they cost another start."""
        if self.shares_starts(options):
            self.start_collecting(options, bool(self.project.suite.simulated_gpus))
            for worker in self._waiting:
                worker.expect_no_tests()

    def run(self, request: Request, options: RunOptions, simulated: bool) -> Batch:
        """In a pytest that is waiting for this, in a fork of an earlier one, or in a new one."""
        settings, launch = self.project.settings, self._launch(options, simulated)
        knobs = (settings.knobs, settings.pinned_knobs) if options.is_recording else None
        request = replace(
            request,
            find_knobs=knobs,
            shows_tracebacks=options.shows_tracebacks,
            sparing=options.sparing,
            hash_seeds=_starts() if options.shares_starts else 0,
        )
        options = replace(options, time_limit=options.time_limit or settings.test_timeout)
        if worker := self._take_waiting(launch):
            is_unfit = worker.only_collects and not request.waits
            worker.ask(Request(tests=()) if is_unfit else request)
            batch = self._finish(worker, options)
            if not is_unfit or batch.was_interrupted:
                return batch
        if options.may_fork and not request.waits and (worker := self._checkpoint(request, launch)):
            worker.fork(request, is_traced=launch.tracing.depth != "nothing")
            return worker.wait(options, self.progress)
        is_whole = request.sparing and request.sparing.is_whole
        worker = self._start(options, simulated, bool(request.tests and not is_whole))
        worker.ask(request)
        return self._finish(worker, options)

    def release(self) -> Results:
        """Ends the first batch of those that wait, and returns what they ran besides tests."""
        waiting, self._waiting = self._waiting, []
        for worker in waiting:  # so that they end at the same time
            worker.ask(Request(tests=(), files=()))
        results = Results()
        for worker in waiting:
            batch = self._finish(worker, RunOptions())
            if batch.was_interrupted:
                raise KeyboardInterrupt
            results = results.then(batch.results)
        return results

    def _launch(self, options: RunOptions, simulated: bool) -> Launch:
        hastens = options.hastens and self.project.settings.hasten
        starts = _starts() if self.shares_starts(options) else 0
        return Launch(
            simulated, options.tracing, options.variables, hastens, options.shuffles, starts
        )

    def _take_waiting(self, launch: Launch) -> Worker | None:
        with self._lock:
            worker = next((each for each in self._waiting if each.launch == launch), None)
            if worker:
                self._waiting.remove(worker)
            return worker

    def _checkpoint(self, request: Request, launch: Launch) -> Worker | None:
        """One that traces lines will do where no tracing is needed."""
        worker = self._checkpoints.get(launch.simulated)
        if not worker or launch.variables:
            return None
        if launch.tracing == Tracing("nothing") and worker.launch.tracing.depth == "lines":
            launch = replace(launch, tracing=worker.launch.tracing)
        is_alike = worker.launch == replace(launch, shuffles=worker.launch.shuffles)
        return worker if is_alike and worker.can_fork(request) else None

    def _start(self, options: RunOptions, simulated: bool, expects_tests: bool) -> Worker:
        with self._lock:
            worker = self._held(options, simulated)
            self._spare = None if worker is self._spare else self._spare
        worker.go(expects_tests)
        return worker

    def _held(self, options: RunOptions, simulated: bool) -> Worker:
        keeps_checkpoint = self._can_fork and options.may_fork and not options.variables
        launch, spare = self._launch(options, simulated), self._spare
        if spare and (spare.launch, spare.keeps_checkpoint) == (launch, keeps_checkpoint):
            return spare
        logs = self._logs() / str(next(self._numbers))
        hub = self._take_hub() if self.project.suite.simulated_gpus else None
        return self.enter_context(Worker(self.project, launch, logs, hub, keeps_checkpoint))

    def _finish(self, worker: Worker, options: RunOptions) -> Batch:
        """Its first batch."""
        batch = worker.wait(options, self.progress)
        if batch.is_waiting:
            self._waiting.append(worker)
        elif worker.has_checkpoint:
            if earlier := self._checkpoints.get(worker.launch.simulated):
                self._close(earlier)
            self._checkpoints[worker.launch.simulated] = worker
        else:
            self._close(worker)
        return batch

    def _close(self, worker: Worker) -> None:
        worker.close()
        if worker.hub:
            self._idle_hubs.append(worker.hub)

    def _logs(self) -> Path:
        if not self._folder:
            is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMPORARY_FOLDER
            folder = tempfile.TemporaryDirectory(
                prefix="fastci-", dir=None if is_short else "/tmp", ignore_cleanup_errors=True
            )
            self._folder = Path(self.enter_context(folder))
            self.enter_context(cleanup.watchdog(None, [self._folder]))
        return self._folder

    def _take_hub(self) -> cluster_model.Cluster:
        """One serves any number of workers, but not two at once."""
        if self._idle_hubs:
            return self._idle_hubs.pop()
        hub = self.enter_context(self.project.cluster())
        self.enter_context(cleanup.watchdog(None, [hub.folder]))
        return hub
