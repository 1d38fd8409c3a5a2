import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

import pytest

from fastci_action import cli

# They start first, so that both workers end together. One compiles the devices, and the other has
# no need of them meanwhile.
SLOWEST = "simulated", "selection", "ranks", "run", "scheduling", "libraries", "shared_state"


def pytest_collection_modifyitems(items):
    places = {f"test_{name}": place for place, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@dataclass
class Ended:
    status: int
    output: str
    report: dict | None = None
    comment: str = ""

    @property
    def tests(self):
        return {test["id"].partition("::")[2]: test for test in self.report["tests"]}

    def decided(self, decision):
        return {name for name, test in self.tests.items() if test["decision"] == decision}


class Checkout:
    """A real repository, which is also the working directory."""

    def __init__(self, root, capfd):
        self.root, self._capfd = root, capfd

    def git(self, *arguments):
        done = subprocess.run(["git", *arguments], cwd=self.root, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_bytes(
                text if isinstance(text, bytes) else dedent(text).encode()
            )

    def edit(self, name, old, new):
        content = (self.root / name).read_bytes()
        assert content.count(old.encode()) == 1, f"{old!r} must occur once in {name}"
        (self.root / name).write_bytes(content.replace(old.encode(), new.encode()))

    def commit(self, files=()):
        self.write(dict(files))
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message=Change")
        return self.git("rev-parse", "HEAD")

    def fastci(self, *arguments):
        self._capfd.readouterr()
        handlers = {each: signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGHUP)}
        status = cli.main([str(each) for each in arguments])
        for number, handler in handlers.items():
            signal.signal(number, handler)
        return Ended(status, "".join(self._capfd.readouterr()))

    def record(self, files, *options, status=0):
        """Commits the files on `main`, records them, and starts a branch."""
        self.commit(files)
        ended = self.fastci("record", *options)
        assert ended.status == status, ended.output
        self.git("switch", "--quiet", "--create", "topic")
        return ended

    def plan(self, *options):
        return self._reporting("plan", *options)

    def run(self, *options):
        comment = self.root.parent / "comment.md"
        ended = self._reporting("run", "--markdown", comment, *options)
        ended.comment = comment.read_text() if comment.exists() else ""
        return ended

    def _reporting(self, command, *options):
        file = self.root.parent / "report.json"
        file.unlink(missing_ok=True)
        ended = self.fastci(command, "--base", "main", "--json", file, *options)
        ended.report = json.loads(file.read_text()) if file.exists() else None
        return ended


@pytest.fixture
def checkout(tmp_path, monkeypatch, capfd):
    """Simulation is off and no pytest plugin is loaded, unless a test asks: both cost time."""
    root = tmp_path / "project"
    root.mkdir()
    monkeypatch.chdir(root)
    for name in [name for name in os.environ if name.startswith(("GITHUB_", "GIT_", "PYTEST_"))]:
        monkeypatch.delenv(name)
    variables = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
        "OMP_NUM_THREADS": "1",
        "GIT_CONFIG_GLOBAL": os.devnull,
        **{f"GIT_{who}_NAME": "Test" for who in ("AUTHOR", "COMMITTER")},
        **{f"GIT_{who}_EMAIL": "test@example.invalid" for who in ("AUTHOR", "COMMITTER")},
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    made = Checkout(root, capfd)
    made.git("init", "--quiet", "--initial-branch=main")
    return made


@pytest.fixture
def arithmetic():
    return {
        "lib/__init__.py": "",
        "lib/ops.py": "def double(x):\n    return x * 2\n\n\ndef negate(x):\n    return -x\n",
        "tests/test_ops.py": """\
            from lib.ops import double, negate
            def test_double(): assert double(2) == 4
            def test_negate(): assert negate(2) == -2
            """,
    }
