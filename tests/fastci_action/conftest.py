import os
import runpy
import subprocess
import sys
import threading
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest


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


@pytest.fixture
def quick_pytest(checkout, forked_python, monkeypatch):
    """For tests that are not about how pytest's process starts, forks or ends."""
    monkeypatch.setenv("PATH", str(Path(forked_python).parent), prepend=os.pathsep)
