"""Gives a test's rank that sets no seed the one that it had on the base, so that the two compare.

That seed was drawn at random, and differs from rank to rank and from job to job. So the test sees
nothing that it could not have seen without FastCI.
"""

from __future__ import annotations

import hashlib
import io
import itertools
import os
import sys
from collections.abc import Callable
from contextlib import suppress

import torch

from _fastci_devices import numpy_entropy, settings
from _fastci_devices.build import native

_LEAST_RANDOM_SEED = 1 << 48  # torch draws 64 bits, and people type few


def give_seed(find_rank: Callable[[], int]) -> None:
    """Outside a test it does not ask for the rank, which would end a start that ranks share."""
    test_seed, generator = native.library.fastci_seed_for(os.getpid()), torch.default_generator
    seed = generator.initial_seed()
    if not test_seed or seed < _LEAST_RANDOM_SEED:
        return
    if torch.equal(generator.get_state(), torch.Generator().manual_seed(seed).get_state()):
        rank = find_rank()
        text = f"{test_seed} {rank} {_claim_job(test_seed, rank)}"
        generator.manual_seed(int.from_bytes(hashlib.sha256(text.encode()).digest()[:5], "big"))
        numpy_entropy.derive_from(text)


def is_launched_by_test() -> bool:
    """As a rank. A fork server, a worker or a rank's own child only inherits a rank's variables."""
    is_helper = {"--multiprocessing-fork", "_fastci.forkserver"}.intersection(sys.orig_argv)
    if is_helper or "FASTCI_LAUNCHER" in os.environ:
        return False
    if "FASTCI_METER" not in os.environ or "LOCAL_RANK" not in os.environ:
        return False
    with suppress(OSError), io.FileIO(f"/proc/{os.getppid()}/environ") as of_parent:
        return b"\0LOCAL_RANK=" not in b"\0" + of_parent.readall()
    return False


def _claim_job(test_seed: int, rank: int) -> int:
    """How many of the test's processes have been this rank before."""
    stem = f"{settings.NOTES}/seed-{settings.session()}-{test_seed}-{rank}"
    for number in itertools.count():
        with suppress(FileExistsError), io.FileIO(f"{stem}-{number}", "x"):
            break
    return number
