"""`python -m fastci_action.action STEP`. Each step imports only what it needs."""

import os
import sys
from pathlib import Path

from fastci_action.action import supervision
from fastci_action.action.suite import input_text
from fastci_action.cli import exit_status
from fastci_action.project.environment import git_environment


def main(step: str) -> int:
    os.environ.update(git_environment(Path.cwd()))
    lock = Path(input_text("folder"), "lock")
    if step == "prepare":
        from fastci_action.action.prepare import prepare

        return prepare()
    if step == "test":
        from fastci_action.action.testing import test

        return supervision.supervise(lambda: exit_status(test), lock)
    if step == "comment":
        from fastci_action.action.commenting import comment

        return comment()
    supervision.stop(lock)
    return 0


if __name__ == "__main__":
    sys.exit(exit_status(lambda: main(sys.argv[1])))
