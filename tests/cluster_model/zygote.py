"""Imports torch once, and runs each command that it reads in a fork, on that command's cluster.

It answers with the fork's id, and then with its exit status.
"""

import gc
import importlib
import json
import os
import runpy
import sys

import _fastci_devices
from _fastci import forkserver


def serve():
    """Returns only in a fork."""
    for line in sys.stdin:
        if not (pid := os.fork()):
            os.setsid()
            os.write(1, b"%d\n" % os.getpid())
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    os._exit(0)


def run(arguments, folder, variables, output):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(1, 2)
    os.chdir(folder)
    os.environ.update(variables)
    importlib.reload(_fastci_devices.settings)
    _fastci_devices.import_torch_again()
    if "FASTCI_FORK_RANKS" in variables:
        forkserver.install(None)
    sys.path[0] = folder
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")


gc.disable()
for name in "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor", "pytest":
    importlib.import_module(name)
gc.freeze()
gc.enable()
run(*serve())
