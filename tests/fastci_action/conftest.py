import os
import runpy
import subprocess
import sys
import threading
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from fastci_action.project import context, interpreter
from fastci_action.project.analyser import Analyser

PROBED = {}


@pytest.fixture
def api(checkout, monkeypatch):
    """A fake of GitHub's REST API on loopback, and the variables that point at it."""
    server = runpy.run_path(str(Path(__file__).with_name("fake_github.py")))["FakeGitHub"]()
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
    monkeypatch.setenv("GITHUB_API_URL", server.url)
    monkeypatch.setenv("GITHUB_REPOSITORY", "o/r")
    monkeypatch.setenv("GITHUB_TOKEN", "dummy")
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="session")
def forked_python():
    """An interpreter whose `-m pytest` is a fork, at half the cost."""
    with TemporaryDirectory() as folder:  # pytest's own are too long a path for a socket
        command = [sys.executable, Path(__file__).parent / "selection/fork_server.py", folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
            assert server.stdout.readline() == b"ready\n"
            yield f"{folder}/python"


@pytest.fixture(scope="session")
def lasting_analyser():
    class Lasting(Analyser):
        def get_ready(self):
            pass

        def __exit__(self, *_):
            pass

    analyser = Lasting(sys.executable, {})
    yield analyser
    Analyser.__exit__(analyser, None, None, None)


@pytest.fixture
def started_once(monkeypatch, lasting_analyser):
    """One probe of the interpreter and one analyser serve all cases, as they would answer alike."""
    inspect = interpreter.inspect

    def inspect_once(python, environment, root, files):
        if "PYTHONPATH" in environment:
            return inspect(python, environment, root, files)
        if python not in PROBED:
            PROBED[python] = inspect(python, environment, root, [])
        return PROBED[python]

    monkeypatch.setattr(interpreter, "inspect", inspect_once)
    monkeypatch.setattr(context, "Analyser", lambda *_: lasting_analyser)


@pytest.fixture
def quick_pytest(checkout, forked_python, started_once, monkeypatch):
    """For tests that are not about how pytest's process starts, forks or ends."""
    monkeypatch.setenv("PATH", str(Path(forked_python).parent), prepend=os.pathsep)
