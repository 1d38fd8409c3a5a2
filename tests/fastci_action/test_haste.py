"""The collections of garbage that a process is spared change no result."""

import os
import subprocess
import sys

import pytest

from fastci_action.project.environment import injected

# The callback of a weak reference shows whether the last collections took place.
PROGRAM = """\
import gc, os, sys, weakref
from _fastci import haste
haste.start()
import torch
assert gc.isenabled() and not torch.had_collections
class Cycle:
    def __init__(self, held):
        self.held, self.own = held, self
class Closing:
    def __del__(self, write=os.write):
        write(1, b"finished")
def waiting(write=os.write):
    try:
        yield
    finally:
        write(1, b"finished")
def started(generator):
    next(generator)
    return generator
def unflushed():
    file = open(os.dup(1), "wb", buffering=0)
    file.close = lambda write=os.write: write(1, b"finished")
    return file
gc.disable()
watch = weakref.ref(Cycle({held}), lambda _, write=os.write: write(2, b"collected"))
gc.enable()
"""


@pytest.mark.parametrize("held", ["None", "Closing()", "started(waiting())", "unflushed()"])
def test_only_idle_collections_are_skipped_at_exit(tmp_path, held):
    (tmp_path / "torch.py").write_text("import gc\nhad_collections = gc.isenabled()\n")
    program = PROGRAM.format(held=held)
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=tmp_path,
        env=injected(os.environ),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert (done.stdout, done.stderr) == (("", "") if held == "None" else ("finished", "collected"))


def test_a_wrapper_of_stdout_is_flushed(tmp_path):
    (tmp_path / "torch.py").write_text("had_collections = False")
    program = PROGRAM.format(held="None") + 'own = open(1, "w", closefd=False); own.write("done")'
    command, environment = [sys.executable, "-c", program], injected(os.environ)
    assert subprocess.check_output(command, cwd=tmp_path, env=environment) == b"done"


def test_a_leak_that_a_filter_makes_an_error_fails_the_run(checkout):
    checkout.record(
        {
            "pytest.ini": "[pytest]\nfilterwarnings = error",
            "lib.py": """\
                import gc
                def read():
                    gc.disable()
                    held = [open(__file__)]
                    held.append(held)
                    held[0].close()
                """,
            "test_m.py": "import lib\ndef test_read(): lib.read()",
        }
    )
    checkout.edit("lib.py", "held[0].close()", "pass")
    ended = checkout.run()
    assert (ended.status, len(ended.report["errors"])) == (1, 1), ended.output


@pytest.mark.parametrize("hasten", [True, False])
def test_the_setting(checkout, hasten):
    checkout.commit(
        {
            "pyproject.toml": f"[tool.fastci]\nhasten = {str(hasten).lower()}",
            "sympy.py": "import gc\nhad_collections = gc.isenabled()",
            "test_m.py": f"""\
                import gc, sympy
                def test_it(): assert gc.isenabled() and sympy.had_collections != {hasten}
                """,
        }
    )
    assert checkout.run().tests["test_it"]["outcome"] == "passed"
