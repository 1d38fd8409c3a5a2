"""Tests side by side on real GPUs, for which simulated ones stand in without FastCI's knowledge."""

import os
import random
import sys
import threading
import time

import cluster_model
from fastci_action.evidence.model import Case, Recording
from fastci_action.execute import packing


def test_no_two_jobs_share_a_gpu_a_file_or_a_port():
    for seed in range(20):
        chance = random.Random(seed)
        cases = [Case(str(number), f"file{chance.randrange(6)}", 0) for number in range(30)]
        recordings = {
            case.id: Recording(
                case,
                "passed",
                chance.uniform(0, 20),
                real_gpus=chance.choice([0, 1, 2, 8]),
                may_fix_a_port=chance.random() < 0.2,
            )
            for case in cases[2:]
        }
        lock, held, ran = threading.Lock(), set(), []

        def run(job, devices, _stop, recordings=recordings, lock=lock, held=held, ran=ran):
            known = [recordings.get(case.id) for case in job.cases]
            assert len(devices) >= max(min(each.real_gpus, 4) if each else 4 for each in known)
            ports = {"port" for each in known if not each or each.may_fix_a_port}
            wanted = {*devices, *(case.path for case in job.cases), *ports}
            with lock:
                assert held.isdisjoint(wanted)
                held.update(wanted)
                ran.extend(job.cases)
            time.sleep(0.002)
            with lock:
                held.difference_update(wanted)

        jobs = packing.pack(cases, recordings, 4, lambda each: each.real_gpus, startup=0.01)
        packing.run_jobs(jobs, list("abcd"), run)
        narrow = [case for case in cases[2:] if recordings[case.id].real_gpus < 4]
        assert sorted(ran, key=cases.index) == narrow


def test_each_test_gets_the_gpus_that_it_used(checkout, monkeypatch):
    pack = packing.pack
    monkeypatch.setattr(packing, "pack", lambda *given: pack(*given[:-1], startup=1e-6))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    cluster_model.prepare(sys.executable, os.environ)
    test = """\
        import os, torch
        from lib import one
        def test_%s():
            assert torch.cuda.device_count() >= %d
            assert torch.ones(1, device=%d) == one()
            print(os.environ["CUDA_VISIBLE_DEVICES"], file=open(os.path.abspath("../%s"), "a"))
        """
    shapes = {"small": (1, 0), "wide": (2, 1), "fussy": (4, 0)}
    with cluster_model.Cluster(4, checkout.root) as cluster:
        conftest = f"""\
            import os, torch
            os.environ.update({cluster.environment})
            import _fastci_devices
            _fastci_devices.install()
            del os.environ["FASTCI_HUB"]
            """
        files = {f"test_{name}.py": test % (name, *shapes[name], name) for name in shapes}
        files |= {"lib.py": "def one():\n    return 1\n", "conftest.py": conftest}
        checkout.record(files, "--cluster=off", "--no-reduce")
        checkout.edit("lib.py", "1", "2 - 1")
        ended = checkout.run("--cluster=off", "--jobs=4")
    assert ended.status == 0, ended.output
    first_runs = ((checkout.root.parent / name).read_text().split()[1] for name in shapes)
    small, wide, fussy = (each.split(",") for each in first_runs)  # after the recording's
    assert (len(small), len(wide), len(fussy), len({*small, *wide})) == (1, 2, 4, 3)
