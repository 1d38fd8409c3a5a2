"""Wherever a test keeps its sizes, they are found, turned and put back."""

import pytest

from fastci_action import reduce

pytestmark = pytest.mark.usefixtures("quick_pytest")
LIB = """\
import sys, time
def fit(count):
    time.sleep(count * 0.008)
    done = True
    return done
if __name__ == "__main__":
    fit(int(sys.argv[-1].rpartition("=")[2]))
"""
TESTS = """\
import dataclasses, multiprocessing, subprocess, sys
import pytest
from lib import fit
NUM_EPOCHS = 64
@dataclasses.dataclass(frozen=True)
class Config:
    num_layers: int = 64
def train(max_steps=64): return fit(max_steps)
def worker():
    iterations = 64
    fit(iterations)
@pytest.fixture(scope="module")
def shared(): return NUM_EPOCHS

def test_default(): assert train()
def test_positional(): assert train(64)
def test_constant(shared): assert fit(NUM_EPOCHS) and shared == 64
def test_config(): assert fit(Config().num_layers)
@pytest.mark.parametrize("config", [Config(64)], ids=["a"])
def test_given_config(config): assert fit(config.num_layers)
def test_loop():
    for step in range(64): fit(1)
def test_flag(): subprocess.check_call([sys.executable, "lib.py", "--seq-len", "64"])
def test_spawned():
    process = multiprocessing.get_context("spawn").Process(target=worker)
    process.start()
    process.join()
@pytest.mark.fastci_knobs(declare=["count"])
def test_declared(): assert fit(count=64)
@pytest.mark.fastci_knobs(pin="max_steps")
def test_pinned(): assert train()
def build(dim, depth, max_seq_len): return max_seq_len >= 64 and fit(dim * depth // 256)
def test_limited(): assert build(dim=256, depth=64, max_seq_len=64)
def test_put_back(): assert fit(0) and train.__defaults__ == (NUM_EPOCHS,) == (Config().num_layers,) == (64,)
"""


def test_every_kind_of_knob(checkout, monkeypatch):
    monkeypatch.setattr(reduce, "_LEAST_SPEED_UP", 0)  # whether it is faster is up to the machine
    checkout.record({"lib.py": LIB, "test_m.py": TESTS})
    checkout.edit("lib.py", "done = True", "done = not False")
    ended = checkout.run("--no-prune")
    assert ended.status == 0, ended.output
    turned = {name: each["workload"] for name, each in ended.tests.items() if each["workload"]}
    knobs = {
        "test_default": "max_steps",
        "test_positional": "max_steps",
        "test_constant": "num_epochs",
        "test_config": "num_layers",
        "test_given_config[a]": "num_layers",
        "test_loop": "steps",
        "test_flag": "seq_len",
        "test_spawned": "iterations",
        "test_declared": "count",
    }
    assert turned.pop("test_limited") == {"dim": [256, 32], "depth": [64, 8]}
    assert turned == {test: {knob: [64, 8]} for test, knob in knobs.items()}

    # Only a knob that really reached `fit` is known there as `count`.
    checkout.edit("lib.py", "not False", "count is not None")
    assert {
        name for name, each in checkout.plan("--no-prune").tests.items() if each["workload"]
    } == {"test_loop", "test_limited"}


def test_looking_for_knobs_is_no_dependency(checkout, arithmetic):
    slow = "import time\nfrom lib.ops import double\ndef test_slow(): time.sleep(0.5); double(2)\n"
    checkout.record({**arithmetic, "tests/test_slow.py": slow}, "--no-reduce")
    checkout.edit("lib/ops.py", "double(x)", "double(x, unused=0)")
    checkout.edit("tests/test_slow.py", "double(2)", "double(3)")
    assert checkout.plan().decided("unaffected") == {"test_negate"}


def test_a_search_is_not_paid_for_twice(checkout):
    tests = """\
        import time, lib
        def note(*words): print(*words, file=open("../tried", "a"))
        def test_waits(steps=64, batch_size=64):
            note("waits", steps, batch_size)
            time.sleep(0.5 * lib.fit(0))
        def test_pins_steps(steps=64, batch_size=64):
            note("pins", steps, batch_size)
            assert len(range(steps)) == 64 and lib.fit(batch_size)
        """
    log = checkout.root.parent / "tried"

    def tried(*arguments):
        log.write_text("")
        checkout.commit()
        assert checkout.fastci("record", *arguments).status == 0
        return [line for line in sorted(log.read_text().splitlines()) if "64 64" not in line]

    checkout.write({"lib.py": LIB, "test_m.py": tests})
    search = ["pins 64 8", "pins 64 8", "pins 8 64", "pins 8 8", "waits 8 8"]
    assert tried() == search
    checkout.edit("lib.py", "done = True", "done = not False")
    workloads = {name: each["workload"] for name, each in checkout.plan().tests.items()}
    assert workloads == {"test_waits": {}, "test_pins_steps": {"batch_size": [64, 8]}}
    assert tried() == ["pins 64 8", "pins 64 8"]
    checkout.edit("lib.py", "not False", "True")
    assert tried("--full") == search
    checkout.edit("test_m.py", "0.5 *", "0.6 *")
    assert tried() == ["waits 8 8"]


def test_starting_pytest_counts_against_the_calibration_budget(checkout):
    files = {
        "lib.py": LIB,
        "test_m.py": "import lib, time\ntime.sleep(2)\ndef test_fit(steps=64): lib.fit(steps)\n",
        "pyproject.toml": "[tool.fastci]\ncalibration-budget = 1.9",
    }
    assert "smaller" not in checkout.record(files).output
    checkout.edit("pyproject.toml", "1.9", "120")
    checkout.commit()
    assert "Trying 1 test at a reduced size" in checkout.fastci("record").output
