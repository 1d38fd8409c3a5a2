import math
import subprocess
import sys

import pytest

from cluster_model._hardware import Completed, Hardware

GB = 10**9
ALL = tuple(range(16))


def seconds(hardware, operation, gpus, size=GB):
    hardware.record(Completed("", 0, operation, gpus, gpus, size, None))
    return hardware.collectives()[-1].simulated_s


def transfer(hardware, *ends):
    return seconds(hardware, "send_recv", ends)


def test_a_slow_nic_slows_its_own_transfers_until_it_is_repaired():
    h100 = Hardware(16, "dgx-h100", spares=0)
    healthy = transfer(h100, 0, 8), seconds(h100, "all_gather", ALL)
    assert healthy[0] == pytest.approx(1 / 50, rel=0.01)
    h100.slow(8, 4)
    assert transfer(h100, 0, 8) == transfer(h100, 8, 1) == pytest.approx(4 / 50, rel=0.01)
    assert transfer(h100, 0, 9) == healthy[0]
    # The new schedule leans on the other seven NICs.
    assert 1 < seconds(h100, "all_gather", ALL) / healthy[1] < 1.15
    h100.repair()
    assert (transfer(h100, 0, 8), seconds(h100, "all_gather", ALL)) == healthy


def test_a_gpu_without_its_nic_borrows_its_neighbours_until_it_is_cut_off():
    a100 = Hardware(16, None, spares=0)
    a100.slow("b1.g0/ib", math.inf)
    assert transfer(a100, 0, 8) == pytest.approx(1 / 25, rel=0.01)
    assert seconds(a100, "all_gather", (0, 8)) < 1 / 50
    a100.slow("b1.nvs/b1.g0", math.inf)
    assert transfer(a100, 0, 8) == seconds(a100, "barrier", ALL, 0) == math.inf
    assert seconds(a100, "barrier", (0, 9), 0) < 1e-4


def test_in_one_server_the_nvlinks_stand_for_the_nic():
    server = Hardware(4, None, spares=0)
    server.slow(2, 3)
    assert transfer(server, 2, 0) == pytest.approx(3 / 300, rel=0.01)


def test_faults_that_cannot_be_are_refused():
    with pytest.raises(ValueError, match=r"no link joins 'b0.g0' to 'b0.g1'.*b0.nvs"):
        Hardware(8, None, spares=0).slow("b0.g0/b0.g1", 2)
    with pytest.raises(ValueError, match=r"times slower, not 0\.5"):
        Hardware(8, None, spares=0).slow(0, 0.5)


def test_libraries_are_imported_only_when_needed():
    program = """
import sys
from cluster_model._hardware import Completed, Hardware
hardware = Hardware(16, None, spares=0)
hardware.record(Completed("", 0, "barrier", (0,), (3,), 0, None))
assert hardware.collectives()[-1].simulated_s == 0 and "forestcoll" not in sys.modules
hardware.record(Completed("", 0, "all_reduce", (0, 1), (0, 8), 64, None))
assert hardware.collectives()[-1].simulated_s > 0
assert not {"networkx", "scipy"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
