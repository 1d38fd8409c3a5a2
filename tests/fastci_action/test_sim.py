"""`fastci sim`'s choice of interpreter, and its last words."""

import os
import subprocess
import sys


def sim(folder, *command):
    """With no Python on PATH."""
    ended = subprocess.run(
        [sys.executable, "-m", "fastci_action", "sim", "--python", sys.executable, "--", *command],
        cwd=folder,
        env=os.environ | {"PATH": os.defpath},
        capture_output=True,
        text=True,
    )
    return ended.returncode, ended.stdout.strip(), ended.stderr.splitlines()[-1]


def test_the_named_interpreter_is_the_one_that_a_script_finds(tmp_path):
    ending = sim(tmp_path, "sh", "-c", "python -c 'import sys; print(sys.prefix)'")
    assert ending == (0, sys.prefix, "fastci: the command passed on simulated GPUs")


def test_the_last_words_say_how_a_command_failed(tmp_path):
    assert sim(tmp_path, "sh", "-c", "exit 7")[::2] == (
        1,
        "fastci: the command failed: sh exited with status 7",
    )
    assert sim(tmp_path, "sh", "-c", "kill -9 $$")[2].endswith("was ended by signal 9 (Killed)")
