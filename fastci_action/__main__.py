"""The entry point of `fastci`."""

import gc
import os
import site
import sys


def forget_project_paths() -> None:
    """Keep PYTHONPATH for the tests alone: the project may be a library that FastCI imports."""
    own = [os.path.dirname(os.path.dirname(__file__)), *site.getsitepackages()]
    foreign = {os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep)}
    foreign.add(os.getcwd())
    sys.path[:] = [path for path in sys.path if path in own or os.path.abspath(path) not in foreign]


def main() -> int:
    forget_project_paths()
    gc.set_threshold(200_000)  # evidence is a great many objects, and none is in a cycle
    from fastci_action import cli

    status = cli.main(sys.argv[1:])
    gc.freeze()  # or Python would walk over all objects as it ends
    return status


if __name__ == "__main__":
    sys.exit(main())
