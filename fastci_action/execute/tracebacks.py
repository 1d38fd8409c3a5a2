"""Finds what a child process raised, behind the error that its launcher makes of it."""

import re

_CHILD_FAILED = re.compile(r"ProcessRaised|ChildFailed|CalledProcessError|exited with|returncode")
# The first line after a traceback's frames. Launchers put the rank before each.
_RAISED = re.compile(r"^((?:E +|stderr: )?(?:\[rank\d+\]: )?) +\S.*\n\1([\w.]+(?::.*)?)$", re.M)


def first_line(message: str) -> str:
    return message.strip().partition("\n")[0]


def is_of_a_child(message: str) -> bool:
    return bool(_CHILD_FAILED.search(first_line(message) + message.strip().rpartition("\n")[2]))


def is_relayed(message: str) -> bool:
    """Whether it holds the child's traceback, as torch.multiprocessing's does."""
    return "ProcessRaised" in first_line(message)


def last_raised(text: str) -> str:
    raised = (line for _, line in reversed(_RAISED.findall(text)))
    return next((line for line in raised if not _CHILD_FAILED.search(line)), "")
