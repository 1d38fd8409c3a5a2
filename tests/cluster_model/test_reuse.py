"""No job leaves anything in the hub that the next, or its neighbour, can notice."""

import os
import socket
import time
from pathlib import Path

import pytest

from cluster_model import PYTEST_PLUGIN, Cluster, Collective

JOBS = Path(__file__).parent / "jobs"
OPTIONS = "-p", PYTEST_PLUGIN, "-p", "no:cacheprovider", "-c", os.devnull, "--noconftest"


@pytest.fixture
def variables(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    return address | {"FOLDER": tmp_path, "WORLD_SIZE": "2", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


def times(run, session):
    return [each.simulated_s for each in run.of(Collective, session)]


def test_a_job_runs_as_the_first_did_after_one_has_hung_or_been_killed(
    simulate, variables, tmp_path
):
    def start(session, test):
        arguments = "-m", "pytest", *OPTIONS, f"in_series.py::test_{test}"
        simulate.start(cluster, *arguments, FASTCI_SESSION=session, **variables)

    with Cluster(2, JOBS) as cluster:
        start("first", "healthy")
        simulate.finish(cluster)
        for session in "hung", "killed":
            start(session, "stuck")
            deadline = time.monotonic() + 300
            while len(marks := list(tmp_path.glob("stuck-*"))) < 2 and time.monotonic() < deadline:
                time.sleep(0.01)
            if session == "hung":
                cluster.end_jobs()
            simulate.kill()
            simulate.finish(cluster)
            for mark in marks:
                mark.unlink()
            start(f"after {session}", "healthy")
            run = simulate.finish(cluster)
            assert run.status == 0, run.output
            assert times(run, f"after {session}") == times(run, "first") != []
    assert [(found.kind, found.ranks) for found in run.diagnoses()] == [("hang", (0,))]
    assert run.diagnoses("hung") == run.diagnoses()


def test_a_marked_fault_spares_the_job_of_another_pytest(simulate, variables):
    run = simulate("in_series.py", *OPTIONS, "in_series.py", FASTCI_SESSION="armed", **variables)
    assert run.status == 0, run.output
    assert run.diagnoses("bystander") == []
    assert [found.kind for found in run.diagnoses("armed")] == ["crash"]
    assert times(run, "bystander")[-1] < times(run, "armed")[-1]
