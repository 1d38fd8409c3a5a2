"""Everything about the project that a command finds out once."""

import os
import re
import sys
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path

import cluster_model
from fastci_action.errors import UserError
from fastci_action.evidence.model import Suite
from fastci_action.evidence.store import Store, UnusableStore
from fastci_action.project import interpreter
from fastci_action.project.analyser import Analyser, outline_version
from fastci_action.project.environment import project_environment
from fastci_action.project.machine import cores, has_gpus
from fastci_action.project.repository import Repository
from fastci_action.project.settings import LONGEST_TEST_SECONDS, Settings

_OFF = "pass --cluster off"
NAMES_GPUS = re.compile(rb"cuda|gpu|nccl|accelerator", re.IGNORECASE)


class Project(ExitStack):
    """The one in the working directory, where its tests also run."""

    def __init__(self, settings: Settings, tracked_only: bool = False) -> None:
        super().__init__()
        if sys.platform == "win32":
            raise UserError("tests are traced with file locks that Windows lacks. Use WSL.")
        self.settings = settings
        self.notes: list[str] = []  # for the report
        try:
            self._find_out(settings, tracked_only)
        except BaseException:  # no `with` has been entered that would
            self.close()
            raise

    def _find_out(self, settings: Settings, tracked_only: bool) -> None:
        self.repository = Repository(Path.cwd())
        self.callback(self.repository.close)
        self.root = self.repository.root
        self.environment = project_environment()
        self._store_folder = Path(settings.store).resolve()
        if self._store_folder.is_file():
            raise UserError(f"the store {settings.store} must be a folder, and is a file")
        python = interpreter.find_python(settings.python)
        self.analyser = self.enter_context(Analyser(python, self.environment))
        if cores() > 1:
            self.analyser.get_ready()
        self.files = self.repository.files(self._store_folder, tracked_only)
        self.interpreter = interpreter.inspect(python, self.environment, self.root, self.files)
        self._launcher = interpreter.find_launcher(settings.launcher, python)
        self.python_command = self._launcher or [python]  # takes `-m pytest`
        self.outline_version = outline_version(self.interpreter)
        self._is_prepared = False

        self._open(settings.gpus if self.wants_simulation() else 0)
        if self.suite.simulated_gpus and settings.cluster == "auto" and not self._is_recorded():
            try:
                self.prepare_simulation()
            except UserError as error:
                if self._names_gpus():  # its GPU tests would skip, and the run be green
                    raise
                self.notes.append(f"GPUs are not simulated: {error.__cause__}")
                self._open(0)

    @property
    def may_fall_back(self) -> bool:
        """Whether a test that simulated GPUs are in the way of may run without them."""
        return bool(self.suite.simulated_gpus) and self.settings.cluster == "auto"

    def _names_gpus(self) -> bool:
        files = (self.root / path for path in self.files if path.endswith(".py"))
        return any(file.is_file() and NAMES_GPUS.search(file.read_bytes()) for file in files)

    def is_simulation_ready(self) -> bool:
        """Or else it would first have to be built."""
        python = self.interpreter.path
        self._is_prepared = self._is_prepared or cluster_model.is_prepared(python, self.environment)
        return self._is_prepared

    def prepare_simulation(self) -> None:
        if not self._is_prepared:
            try:
                cluster_model.prepare(self.interpreter.path, self.environment)
            except cluster_model.SimulationUnavailable as error:
                advice = "" if _OFF in str(error) else f" To run without simulated GPUs, {_OFF}."
                raise UserError(f"{error}{advice}") from error
        self._is_prepared = True

    def cluster(self) -> "cluster_model.Cluster":
        self.prepare_simulation()
        longest = self.settings.test_timeout or LONGEST_TEST_SECONDS
        try:
            return cluster_model.Cluster(
                self.suite.simulated_gpus,
                self.root,
                fork_ranks=self.settings.fork_ranks,
                # Before the test's own limit, which would show no rank's stack.
                stall_timeout=min(cluster_model.STALL_TIMEOUT, 0.8 * longest),
                topology=self.settings.topology,
                check_training=self.settings.check_training,
                stand_ins=self.settings.stand_ins,
                gpu_model=self.settings.gpu_model,
            )
        except cluster_model.SimulationUnavailable as error:
            raise UserError(str(error)) from error

    def modules_of(self, packages: Collection[str]) -> dict[str, tuple[str, ...]]:
        if not packages:
            return {}
        from fastci_action.project.packages import top_level_modules  # slow to import

        return {each: top_level_modules(self.interpreter.packages[each]) for each in packages}

    def wants_simulation(self) -> bool:
        if self.settings.cluster != "auto":
            return self.settings.cluster == "sim"
        is_refused = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
        return self.interpreter.has_torch and not is_refused and not has_gpus()

    def _open(self, simulated_gpus: int) -> None:
        self.suite = Suite(
            folder=Path.cwd().relative_to(self.root).as_posix(),
            pytest_args=self.settings.pytest_args,
            python="{}.{}".format(*self.interpreter.version),
            simulated_gpus=simulated_gpus,
            launcher=(Path(self._launcher[0]).name, *self._launcher[1:]) if self._launcher else (),
        )
        self.store = Store(self._store_folder, self.suite)
        self.callback(self.store.close)

    def _is_recorded(self) -> bool:
        try:
            return self.suite in self.store.recorded_suites()
        except UnusableStore:
            return False
