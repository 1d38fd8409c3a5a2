"""Nothing outlives a run."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

TEST = """\
    import os, pathlib, subprocess, sys, time
    def test_it():
        code = "import os, time, lib; os.rename('../new', f'../{os.getpid()}.pid'); time.sleep(600)"
        pathlib.Path("../new").touch()
        subprocess.Popen([sys.executable, "-c", code], start_new_session=%s)
        while os.path.exists("../new"): time.sleep(0.01)
        time.sleep(%d)
    """


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def has_ended(pid_file):
    state = Path(f"/proc/{pid_file.stem}/stat")
    return not state.exists() or ") Z" in state.read_text()


def test_a_rank_that_left_the_process_group(checkout):
    checkout.record({"lib.py": "", "test_m.py": TEST % (True, 0)})
    (rank,) = checkout.root.parent.glob("*.pid")
    eventually(lambda: has_ended(rank))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "killed"])
def test_fastci_and_its_hub_are_stopped(checkout, tmp_path_factory, number):
    checkout.commit({"lib.py": "", "test_m.py": TEST % (False, 600)})
    temporary = tmp_path_factory.mktemp("t")
    command = [sys.executable, "-m", "fastci_action", "record", "--cluster=sim"]
    with subprocess.Popen(
        command,
        env={**os.environ, "TMPDIR": str(temporary)},
        # A shell's background job ignores Ctrl-C, and its children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as fastci:
        (rank,) = eventually(lambda: list(checkout.root.parent.glob("*.pid")))
        assert list(temporary.glob("*/hub"))
        fastci.send_signal(number)
        fastci.wait(timeout=60)
    eventually(lambda: has_ended(rank) and not list(temporary.glob("fastci-*")))


def test_a_stopped_sim_stops_what_its_script_started(checkout):
    script = "bash -c 'touch ../$$.pid; sleep 600'; echo done"
    command = [sys.executable, "-m", "fastci_action", "sim", "--", "bash", "-c", script]
    with subprocess.Popen(command) as fastci:
        (child,) = eventually(lambda: list(checkout.root.parent.glob("*.pid")))
        fastci.terminate()
        assert fastci.wait(timeout=60) == 130
    eventually(lambda: has_ended(child))
