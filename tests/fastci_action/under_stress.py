"""Kills, a full disk, a read-only store and two runs at once. Run it with scripts/try-stress."""

import os
import random
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress

import psutil
import pytest

FASTCI = [sys.executable, "-m", "fastci_action"]
RUN = ("run", "--base=main")
CHILD = """\
    import subprocess, sys
    def test_child():
        code = "import time, lib.ops; time.sleep(0.2); assert lib.ops.double(2) == 4"
        subprocess.run([sys.executable, "-c", code], check=True)
    """


@pytest.fixture
def broken(checkout, arithmetic, tmp_path_factory, monkeypatch):
    """Recorded, and then changed so that two tests fail."""
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("t")))
    checkout.record({**arithmetic, "tests/test_child.py": CHILD})
    checkout.edit("lib/ops.py", "x * 2", "x * 3")
    return checkout


def start(*arguments):
    quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([*FASTCI, *arguments], **quiet)


def ended(process):
    output = process.communicate(timeout=120)[0]
    assert "fault in FastCI" not in output, output
    return process.returncode


def still_running(folder):
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.cwd().startswith(str(folder)):
                yield process.cmdline()


def assert_whole(checkout):
    with closing(sqlite3.connect(checkout.root / ".fastci/evidence.sqlite")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    plan = checkout.plan()
    assert {"test_double", "test_child"} <= plan.decided("run"), plan.output
    assert plan.report["evidence"] == "recent"


@contextmanager
def mounted(folder, *how):
    subprocess.run(["mount", *how, folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", folder], check=True)


@pytest.mark.parametrize("command", [("record", "--full"), RUN], ids=["record", "run"])
def test_killed_at_any_moment(broken, command):
    rng, began = random.Random(0), time.monotonic()
    assert ended(start(*command)) == 1
    whole = time.monotonic() - began
    for _ in range(50):
        process = start(*command)
        time.sleep(rng.uniform(0, whole))
        process.send_signal(rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
        assert ended(process) != 0
        deadline = time.monotonic() + 15
        while left := list(still_running(broken.root)):
            assert time.monotonic() < deadline, left
            time.sleep(0.05)
        assert_whole(broken)


@pytest.mark.parametrize("free", [0, 4, 8, 16, 32, 64], ids=lambda size: f"{size} KiB")
@pytest.mark.parametrize("full", ["store", "temporary"])
def test_a_full_disk(broken, full, free):
    folder = broken.root / ".fastci" if full == "store" else broken.root / os.environ["TMPDIR"]
    files = {file: file.read_bytes() for file in folder.iterdir() if file.is_file()}
    with mounted(folder, "-t", "tmpfs", "-o", "size=1m", "none"):
        for file, content in files.items():
            file.write_bytes(content)
        (folder / "filling").write_bytes(bytes(psutil.disk_usage(str(folder)).free - 1024 * free))
        assert ended(start(*RUN)) in (1, 2)
        assert ended(start("record", "--full")) in (1, 2)
        (folder / "filling").unlink()
        assert_whole(broken)


def test_a_read_only_store(broken):
    with mounted(broken.root / ".fastci", "--bind", "-o", "ro", broken.root / ".fastci"):
        assert ended(start(*RUN)) == 1
        assert ended(start("record")) == 2
        broken.edit("lib/ops.py", "x * 3", "x + x")
        assert ended(start(*RUN)) == 0
    assert_whole(broken)


@pytest.mark.parametrize("delay", [0, 0.1, 0.3, 0.6])
def test_several_at_once(broken, delay):
    processes = []
    for command in ("record", "--full"), RUN, ("record",):
        processes.append(start(*command))
        time.sleep(delay)
    assert list(map(ended, processes)) == [1, 1, 1]
    assert_whole(broken)
