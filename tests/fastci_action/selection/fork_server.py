"""Serves `python -m pytest` by a fork of a process that has imported pytest, which halves its cost.

    fork_server.py FOLDER    makes FOLDER/python, which acts as this Python does until stdin closes

The fork takes the caller's arguments, variables, working folder and streams. It then imports
`sitecustomize` as Python would, and asks the finders which that adds for the packages that it has
already. So FastCI's recorder misses only the variables that pytest reads as it is imported.
"""

import atexit
import fcntl
import gc
import marshal
import os
import runpy
import select
import shlex
import signal
import socket
import sys
from contextlib import suppress

from _pytest.config import default_plugins

CLIENT = """\
import _socket, marshal, posix, sys
server = _socket.socket(_socket.AF_UNIX)
server.connect(sys.argv[1])
streams = b"".join(each.to_bytes(4, sys.byteorder) for each in range(3))
request = marshal.dumps((posix.getcwd(), posix.environ, sys.argv[4:]))
server.sendmsg([request], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, streams)])
posix._exit((server.recv(1) or b"\\xff")[0])
"""
IMPORTED_ON_THE_WAY = ("faulthandler", "pdb", "pygments.lexers.diff", "readline", "unittest")


def serve(folder):
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"{folder}/socket")
    listener.listen()
    client = shlex.join([sys.executable, "-I", "-S", "-c", CLIENT, f"{folder}/socket"])
    with open(os.open(f"{folder}/python", os.O_WRONLY | os.O_CREAT, 0o700), "w") as script:
        print(f'#!/bin/sh\n[ "$1 $2" = "-m pytest" ] && exec {client} "$@"', file=script)
        print(f'exec {shlex.quote(sys.executable)} "$@"', file=script)
    print("ready", flush=True)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            if not os.fork():
                listener.close()
                run_pytest(connection)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def run_pytest(connection):
    request, streams, _, _ = socket.recv_fds(connection, 1 << 20, 3)
    folder, variables, arguments = marshal.loads(request)
    # It ends with its client, which is the process that the caller knows.
    signal.signal(signal.SIGIO, lambda *_: os._exit(1))
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.chdir(folder)
    os.environb.clear()
    os.environb.update(variables)
    added = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:1] = map(os.path.abspath, added)
    sys.dont_write_bytecode = "PYTHONDONTWRITEBYTECODE" in os.environ
    sys.modules.pop("sitecustomize", None)
    first_finder = sys.meta_path[0]
    with suppress(ModuleNotFoundError):
        import sitecustomize  # noqa: F401
    for finder in sys.meta_path[: sys.meta_path.index(first_finder)]:
        for package in PACKAGES:
            finder.find_spec(package, None)
    sys.path.insert(0, folder)
    sys.argv[1:] = arguments
    try:
        runpy.run_module("pytest", run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        leave, os._exit = os._exit, bool  # the status has yet to be sent
        atexit._run_exitfuncs()
        os._exit = leave
        sys.stdout.flush()
        connection.send(bytes([ending.code]))
    os._exit(0)


for name in ("pytest", *(f"_pytest.{each}" for each in default_plugins), *IMPORTED_ON_THE_WAY):
    __import__(name)
PACKAGES = {name for name in sys.modules if "." not in name} - sys.stdlib_module_names
gc.freeze()
serve(sys.argv[1])
