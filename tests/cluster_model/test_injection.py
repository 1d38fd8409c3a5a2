import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cluster_model import PYTEST_PLUGIN, Cluster, Collective, Fault, SimulationUnavailable
from fastci_action.execute.activity import Activity

TRAINER = Path(__file__).parents[2] / "examples" / "tiny_trainer"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("injection")
    (folder / "pairs.toml").write_text("server = 2")
    return folder


@pytest.fixture(scope="module")
def run(simulate, folder):
    return simulate(
        *["-m", "pytest", "-p", PYTEST_PLUGIN, "-p", "no:cacheprovider", "-c", os.devnull],
        *["-o", f"pythonpath={TRAINER}", "--noconftest", "--strict-markers", "-rA", "injected.py"],
        options={"topology": str(folder / "pairs.toml")},
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        UNDISTURBED=str(folder / "undisturbed.pt"),
    )


@pytest.mark.parametrize(
    ("test", "kind", "ranks", "words"),
    [
        ("test_kill", "crash", (1,), "Rank 1 was killed"),
        ("test_kill_when_nobody_waits", "crash", (3,), "Rank 3 was killed"),
        ("test_hang", "hang", (2,), "Nothing moved for 2 s"),
        ("test_hang_when_nobody_waits", "hang", (1,), "rank 1 running at injected.py"),
        ("test_slow_gpu", "slow", (2,), "Rank 2 computes for"),
        ("test_slow_nic", "slow", (3,), "rank 3's NIC"),
        ("test_cut_off", "hang", (1,), "never arrive"),
    ],
)
def test_a_marked_fault_fires_and_is_located_but_fails_no_test(run, test, kind, ranks, words):
    assert re.search(rf"^PASSED \S*::{test}$", run.output, re.M), run.output
    (found,) = run.diagnoses(test)
    assert (found.kind, found.ranks) == (kind, ranks)
    assert words in found.message
    assert Activity.of(run.of(Fault, test)).diagnoses == ()


def test_a_slow_part_excuses_no_bug(run):
    (found,) = Activity.of([*run.of(Fault, "test_own_bug")] * 2).diagnoses  # a repeat is told once
    assert (found.kind, found.ranks) == ("hang", (3,))


def test_a_fault_fires_at_its_step_and_once(run):
    assert len(run.of(Collective, "test_kill")) == 3 + 5


def test_a_slow_nic_slows_later_collectives_until_its_test_ends(run):
    times = [each.simulated_s for each in run.of(Collective, "test_slow_nic")]
    assert times[0] < times[-1]
    assert {each.simulated_s for each in run.of(Collective, "test_healthy_again")} == {times[0]}
    assert run.diagnoses("test_healthy_again") == []


def test_a_fault_that_cannot_fire_fails_its_test(run):
    assert re.findall(r"^(?:ERROR|FAILED) \S*::(\w+)", run.output, re.M) == [
        "test_too_late",
        "test_unknown",
    ]
    assert "kill:rank=0,step=6 never fired: rank 0 began 5 optimiser steps" in run.output


@pytest.mark.usefixtures("run")
def test_a_trainer_whose_node_is_killed_ends_with_the_same_weights(folder):
    options = "--gpus=4 --topology=pairs.toml --spares=1 --inject=kill-node:rank=3,step=13"
    job = (
        "--nproc-per-node=4 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    )
    fastci = [sys.executable, "-m", "fastci_action", "sim", *options.split(), "--json=sim.json"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *job.split()]
    variables = {"PYTHONPATH": str(TRAINER), "PYTHONHASHSEED": "0", "PYTHONDONTWRITEBYTECODE": "1"}
    ended = subprocess.run(
        [*fastci, "--", *torchrun, "-m", "tiny_trainer", "recovered.pt"],
        cwd=folder,
        env=os.environ | variables | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "0,1,2,3"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert ended.returncode == 0, ended.stderr
    assert "10 steps in this run" in ended.stdout
    report = json.loads((folder / "sim.json").read_text())
    assert [(each["kind"], each["ranks"]) for each in report["diagnoses"]] == [("crash", [2, 3])]
    assert "Ranks 2 and 3 were killed" in ended.stderr
    assert report["restarts"] == [{"b1": "b2"}]
    recovered, undisturbed = (
        torch.load(folder / f"{name}.pt", map_location="cpu")
        for name in ("recovered", "undisturbed")
    )
    assert recovered["step"] == undisturbed["step"] == 20
    torch.testing.assert_close(recovered["states"][0], undisturbed["states"][0], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"inject": ["melt:rank=1"]}, "the kinds are kill,"),
        ({"inject": ["kill:rank=one"]}, r"Expected `int`.*rank"),
        ({"inject": ["kill:rank=1,rank=0"]}, "given twice"),
        ({"inject": ["kill:kind=hang"]}, "given twice"),
        ({"inject": ["kill:rnak=1"]}, "unknown field `rnak`"),
        ({"inject": ["kill:factor=2"]}, "factor is only for slow-gpu and slow-nic"),
        ({"inject": ["slow-nic:factor=nan"]}, "factor"),
        ({"inject": ["hang:rank=2"]}, "no rank 2 on 2 GPUs"),
        ({"inject": ["cut-link:link=b0.g0/moon"]}, "no link joins"),
        ({"topology": "moon"}, "no file, nor one of"),
        ({"spares": -1}, "-1 spares"),
        ({"stall_timeout": 0}, "after 0 seconds"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(options, words, tmp_path):
    with pytest.raises(SimulationUnavailable, match=words), Cluster(2, tmp_path, **options):
        pass


def test_case_and_spaces_in_a_fault_do_not_matter(tmp_path):
    with Cluster(2, tmp_path, inject=[" Slow_GPU: Rank = 1, step=3, "]) as cluster:
        assert cluster.misses().startswith("slow-gpu:rank=1,step=3 never fired")
