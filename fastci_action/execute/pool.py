"""Owns the logs, the hubs and every pytest process of one command."""

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from threading import Lock

import cluster_model
from fastci_action.execute import cleanup
from fastci_action.execute.options import RunOptions
from fastci_action.execute.progress import Progress
from fastci_action.execute.results import Results
from fastci_action.execute.worker import Batch, Launch, Request, Worker
from fastci_action.project.context import Project


class WorkerPool(ExitStack):
    """Starts nothing until it is asked to. Closing it stops all that is left."""

    def __init__(self, project: Project, progress: Progress) -> None:
        super().__init__()
        self.project, self.progress = project, progress
        self._lock, self._numbers = Lock(), count()  # parallel jobs ask from threads
        self._folder: Path | None = None
        self._hubs: dict[cluster_model.Cluster, ExitStack] = {}
        self._idle_hubs: list[cluster_model.Cluster] = []
        self._idle_workers: list[Worker] = []  # each collects every file, and waits

    def start_collecting(self, options: RunOptions, simulated: bool) -> None:
        """So that it is under way when `run` asks for it."""
        launch = self._launch(options, simulated)
        self._idle_workers.append(self._start(launch, Request(waits=True)))

    def run(self, request: Request, options: RunOptions, simulated: bool) -> Batch:
        """In a pytest that is waiting for this, or else in a new one."""
        launch = self._launch(options, simulated, request.needs_every_file)
        if worker := self._take_idle(launch):
            worker.ask(request)
        else:
            worker = self._start(launch, request)
        if limit := self.project.settings.test_timeout:
            options = replace(options, time_limit=options.time_limit or limit)
        return self._finish(worker, options)

    def release(self) -> Results:
        """Ends the workers that wait, with what they did as they collected and ended."""
        idle, self._idle_workers = self._idle_workers, []
        for worker in idle:  # so that they end at the same time
            worker.ask(Request(tests=()))
        results = Results()
        for worker in idle:
            batch = self._finish(worker, RunOptions())
            if batch.was_interrupted:
                raise KeyboardInterrupt
            results = results.then(batch.results)
        return results

    def _launch(self, options: RunOptions, simulated: bool, is_strict: bool = False) -> Launch:
        settings = self.project.settings
        return Launch(
            simulated=simulated,
            tracing=options.tracing,
            pytest_options=(
                *["--continue-on-collection-errors"] * (not is_strict),
                *options.pytest_options,
            ),
            variables=options.variables,
            tunes_gc=options.tunes_gc and settings.hasten,
            shuffles=options.shuffles,
            commands=settings.commands,
            find_knobs=(settings.knobs, settings.pinned_knobs) if options.is_recording else None,
        )

    def _take_idle(self, launch: Launch) -> Worker | None:
        with self._lock:
            worker = next((each for each in self._idle_workers if each.launch == launch), None)
            if worker:
                self._idle_workers.remove(worker)
            return worker

    def _start(self, launch: Launch, request: Request) -> Worker:
        with self._lock:
            logs = self._logs() / str(next(self._numbers))
            hub = self._take_hub() if launch.simulated else None
            return self.enter_context(Worker(self.project, launch, request, logs, hub))

    def _finish(self, worker: Worker, options: RunOptions) -> Batch:
        batch = worker.wait(options, self.progress)
        if batch.is_waiting:
            self._idle_workers.append(worker)
        elif worker.hub and batch.has_ended_in_order:
            self._idle_hubs.append(worker.hub)
        elif worker.hub:  # a fault may still be armed in it
            self._hubs.pop(worker.hub).close()
        return batch

    def _logs(self) -> Path:
        if not self._folder:
            folder = tempfile.TemporaryDirectory(prefix="fastci-", ignore_cleanup_errors=True)
            self._folder = Path(self.enter_context(folder))
            self.enter_context(cleanup.watchdog(None, [self._folder]))
        return self._folder

    def _take_hub(self) -> cluster_model.Cluster:
        """One serves any number of workers, but not two at once."""
        if self._idle_hubs:
            return self._idle_hubs.pop()
        owner = self.enter_context(ExitStack())
        hub = owner.enter_context(self.project.cluster())
        owner.enter_context(cleanup.watchdog(None, [hub.folder]))
        self._hubs[hub] = owner
        return hub
