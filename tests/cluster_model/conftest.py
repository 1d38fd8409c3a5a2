import ast
import json
import os
import select
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from cluster_model import DEVICES_PATH, Cluster, Event, Fault, prepare
from fastci_action.project.environment import INJECTED_PATH

JOBS = Path(__file__).parent / "jobs"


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


class Simulator:
    """Runs Python with the given arguments, in a fork that has imported torch already."""

    def __init__(self, zygote, output, variables):
        self._zygote, self._output, self.variables = zygote, output, variables

    def __call__(self, *arguments, root=JOBS, gpus=4, fork_ranks=True, options=None, **variables):
        with Cluster(gpus, root, fork_ranks=fork_ranks, **options or {}) as cluster:
            self.start(cluster, *arguments, root=root, **variables)
            return self.finish(cluster)

    def start(self, cluster, *arguments, root=JOBS, **variables):
        self._output.write_text("")
        command = arguments, root, cluster.environment | variables, self._output
        self._zygote.stdin.write(json.dumps(command, default=str).encode() + b"\n")
        self._pid = int(self._zygote.stdout.readline())

    def kill(self):
        os.killpg(self._pid, signal.SIGKILL)

    def finish(self, cluster):
        has_ended = select.select([self._zygote.stdout], [], [], 300)[0]
        if not has_ended:
            self.kill()
        status, output = int(self._zygote.stdout.readline()), self._output.read_text()
        assert has_ended, f"the job hung:\n{output}"
        return Run(status, output, cluster.events(), cluster.tree_traffic())


@pytest.fixture(scope="session")
def simulate(tmp_path_factory):
    own = {name: value for name, value in os.environ.items() if not name.startswith("FASTCI_")}
    own.pop("CUDA_VISIBLE_DEVICES", None)
    own.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", PYTHONDONTWRITEBYTECODE="1")
    prepare(sys.executable, own)
    path = os.pathsep.join(map(str, [INJECTED_PATH, DEVICES_PATH]))
    own.update(PYTHONPATH=path, FASTCI_PATH=path)
    with Cluster(4, JOBS, fork_ranks=False) as first:
        own.update(first.environment)
    command, pipe = [sys.executable, JOBS.with_name("zygote.py")], subprocess.PIPE
    with subprocess.Popen(command, env=own, stdin=pipe, stdout=pipe, bufsize=0) as zygote:
        yield Simulator(zygote, tmp_path_factory.mktemp("simulate") / "output", own)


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
