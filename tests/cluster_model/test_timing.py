import math
import subprocess
import sys

import pytest

from cluster_model._timing import Timer

GB = 10**9
ALL = tuple(range(16))


def test_a_slow_nic_slows_its_own_transfers_until_it_is_repaired():
    timer = Timer(16, "dgx-h100")
    healthy = timer.transfer(0, 8, GB), timer.seconds("all_gather", ALL, GB, None)
    assert healthy[0] == pytest.approx(1 / 50, rel=0.01)
    timer.slow_nic(8, 4)
    assert timer.transfer(0, 8, GB) == timer.transfer(8, 1, GB) == pytest.approx(4 / 50, rel=0.01)
    assert timer.transfer(0, 9, GB) == healthy[0]
    # The new schedule leans on the other seven NICs.
    assert 1 < timer.seconds("all_gather", ALL, GB, None) / healthy[1] < 1.15
    timer.slow_nic(8, 1)
    assert (timer.transfer(0, 8, GB), timer.seconds("all_gather", ALL, GB, None)) == healthy


def test_a_gpu_without_its_nic_borrows_its_neighbours_until_it_is_cut_off():
    timer = Timer(16)
    timer.slow_link(8, "ib", math.inf)
    assert timer.transfer(0, 8, GB) == pytest.approx(1 / 25, rel=0.01)
    assert timer.seconds("all_gather", (0, 8), GB, None) < 1 / 50
    timer.slow_link("b1.nvs", 8, math.inf)
    assert timer.transfer(0, 8, GB) == timer.seconds("barrier", ALL, 0, None) == math.inf
    assert timer.seconds("barrier", (0, 9), 0, None) < 1e-4


def test_in_one_server_the_nvlinks_stand_for_the_nic():
    timer = Timer(4)
    timer.slow_nic(2, 3)
    assert timer.transfer(2, 0, GB) == pytest.approx(3 / 300, rel=0.01)


def test_faults_that_cannot_be_are_refused():
    with pytest.raises(ValueError, match=r"no link joins 'b0.g0' to 'b0.g1'.*b0.nvs"):
        Timer(8).slow_link(0, 1, 2)
    with pytest.raises(ValueError, match=r"times slower, not 0\.5"):
        Timer(8).slow_nic(0, 0.5)


def test_libraries_are_imported_only_when_needed():
    program = """
import sys
from cluster_model._timing import Timer
timer = Timer(16)
assert timer.seconds("barrier", (3,), 0, None) == 0 and "forestcoll" not in sys.modules
assert timer.seconds("all_reduce", (0, 8), 64, None) > 0
assert not {"networkx", "scipy"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
