import ast
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import fastci_action
from cluster_model import DEVICES_PATH, Cluster, Event, Fault, prepare

JOBS = Path(__file__).parent / "jobs"
START_UP_HOOK = Path(fastci_action.__file__).parent / "injected"


@dataclass
class Run:
    status: int
    output: str
    events: list[Event]
    tree_traffic: dict

    def of(self, kind, session=None):
        return [e for e in self.events if isinstance(e, kind) and session in (None, e.session)]

    def diagnoses(self, session=None):
        return [fault.diagnosis for fault in self.of(Fault, session)]

    def error(self, scenario):
        """What the scenario of a job raised, or None."""
        return json.loads(self.output.rpartition("errors: ")[2].splitlines()[0])[scenario]


@pytest.fixture(scope="session")
def simulate():
    """Runs Python with the given arguments on a new cluster."""
    own = {name: value for name, value in os.environ.items() if not name.startswith("FASTCI_")}
    own.pop("CUDA_VISIBLE_DEVICES", None)
    own.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", PYTHONDONTWRITEBYTECODE="1")
    prepare(sys.executable, own)
    path = os.pathsep.join(map(str, [START_UP_HOOK, DEVICES_PATH]))
    own.update(PYTHONPATH=path, FASTCI_PATH=path)

    def run(*arguments, root=JOBS, gpus=4, fork_ranks=True, options=None, **variables):
        with Cluster(gpus, root, fork_ranks=fork_ranks, **options or {}) as cluster:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=root,
                env={**own, **cluster.environment, **variables},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,
            )
            try:
                output, _ = process.communicate(timeout=300)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                pytest.fail(f"the job hung:\n{process.communicate()[0]}")
            return Run(process.returncode, output, cluster.events(), cluster.tree_traffic())

    return run


@pytest.fixture(scope="module")
def job(request, simulate):
    """One run of all the scenarios in the files of `jobs` that the test module names as JOB."""
    run = simulate("scenarios.py", *request.module.JOB.split())
    assert run.status == 0, run.output
    return run


def pytest_generate_tests(metafunc):
    if "scenario" in metafunc.fixturenames:
        files = [JOBS / f"{name}.py" for name in metafunc.module.JOB.split()]
        names = [
            node.name
            for file in files
            for node in ast.parse(file.read_text()).body
            if isinstance(node, ast.FunctionDef)
            and any(ast.unparse(mark).startswith("scenario") for mark in node.decorator_list)
        ]
        metafunc.parametrize("scenario", names)
