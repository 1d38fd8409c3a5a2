"""Runs plain pytest for each line of input, in a fork, which spares a start of Python.

A line is JSON: the folder, the environment and the file for pytest's output.
"""

import json
import os
import sys

import pytest
from _pytest.config import default_plugins

for plugin in default_plugins:
    __import__(f"_pytest.{plugin}")

for line in sys.stdin:
    folder, environment, output = json.loads(line)
    if not (child := os.fork()):
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        added = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
        sys.path[:1] = [folder, *map(os.path.abspath, added)]
        sys.dont_write_bytecode = True
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT), 1)
        status = pytest.main(["-rfE", "--tb=line"])
        sys.stdout.flush()
        os._exit(status)
    print(os.waitpid(child, 0)[1], flush=True)
