"""Which fork server each rank comes from. Sleeping processes stand in for ranks."""

import os
import subprocess
from itertools import count

import pytest

from fastci_action.project.environment import INJECTED_PATH


@pytest.fixture
def launch(monkeypatch):
    """Starts ranks together, and returns each one's fork server, or None for a new interpreter."""
    monkeypatch.syspath_prepend(INJECTED_PATH)
    from _fastci.forkserver import pool as module

    pool, numbers, ranks, sources = module.Pool(), count(), [], []

    def start(source, *_request):
        ranks.append(subprocess.Popen(["sleep", "60"]))
        sources.append(source)
        return ranks[-1].pid

    def run(size, known=True, **variables):
        sources.clear()
        request = module.Launch([], [], variables, os.getcwd(), {}, False)
        for _ in range(size):
            if not pool.fork(request, size if known else 1):
                pool.note_fresh(start(None))
        while ranks:
            ranks[-1].kill()
            ranks.pop().wait()
        return list(sources)

    monkeypatch.setattr(module, "_start_server", lambda _: (number := next(numbers), number))
    monkeypatch.setattr(module, "ask", start)
    return run


def test_no_two_ranks_share_a_seed_and_later_launches_start_no_more(launch):
    first, second = launch(4), launch(4)
    assert sorted(first) == sorted(second) == [0, 1, 2, 3]
    assert first[0] != second[0]


def test_the_size_of_an_unknown_launcher_is_learnt(launch):
    assert launch(4, known=False)[2:] == [None, None]
    assert sorted(launch(4, known=False)) == [0, 1, 2, 3]


def test_many_ranks_take_turns_so_that_neighbours_and_strides_differ(launch):
    sources = launch(32)
    assert len(set(sources)) == len(set(sources[8:16])) == 8
    assert len(set(sources[::8])) == 4


def test_with_two_seeds_ranks_a_power_of_two_apart_differ(launch):
    sources = launch(8, FASTCI_HASH_SEEDS="2")
    assert len(set(sources)) == 2
    assert all(sources[rank] != sources[rank ^ bit] for rank in range(8) for bit in (1, 2, 4))


def test_one_is_enough_when_the_user_has_set_the_seed(launch):
    assert launch(4, PYTHONHASHSEED="0") == [0] * 4
