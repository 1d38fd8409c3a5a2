"""The pipeline on simulated GPUs."""

import html
import json

import pytest

from fastci_action.project import machine


@pytest.fixture
def checkout(checkout, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    return checkout


def test_the_demo_diagnoses_the_hang_and_goes_on(checkout):
    ended = checkout.fastci("demo", "--json", "report.json", "--markdown", "comment.md")
    assert ended.status == 0, ended.output
    report = json.loads((checkout.root / "report.json").read_text())
    first, *others = report["tests"]
    (found,) = first["diagnoses"]
    assert (first["outcome"], found["kind"], found["ranks"]) == ("failed", "hang", [1])
    assert found["location"].startswith("tiny_trainer/")
    assert found["location"] in (checkout.root / "comment.md").read_text()
    assert (first["gpus"], first["simulated"]) == (2, True)

    passed = [test for test in others if test["outcome"] == "passed"]
    communicating = [test for test in passed if test["communication"]["collectives"]]
    assert communicating
    for test in communicating:
        if test["workload"]:  # whether shrinking it pays is up to the machine
            assert test["communication"]["bytes"] <= test["base_communication"]["bytes"]
        else:
            assert test["communication"] == pytest.approx(test["base_communication"])
        assert test["communication"]["simulated_s"] > 0
    assert any(test["decision"] == "unaffected" for test in others)
    assert report["coverage"]["uncovered"]


def test_simulation_only_adds(checkout):
    checkout.record(
        {
            "lib/m.py": """\
                import torch
                def one():
                    return 1
                def pick():
                    if torch.cuda.is_available():
                        return "cuda"
                    return "cpu"
                def fits(x):
                    is_there = x.device.type != "cpu" and torch.cuda.is_available()
                    return True if is_there else 1
                def zero():
                    return torch.zeros(1)
                class Scale(torch.autograd.Function):
                    @staticmethod
                    def forward(ctx, x):
                        return x * 2
                    @staticmethod
                    def backward(ctx, gradient):
                        return gradient * 2
                """,
            "test_m.py": """\
                import pytest, torch
                from lib.m import Scale, fits, one, pick
                has_gpu = torch.cuda.is_available()
                @pytest.mark.skipif(has_gpu, reason="CPU only")
                def test_skips(): assert one()
                def test_either(): assert torch.ones(1, device=pick()) == 1
                def test_asks(): assert fits(torch.ones(1, device="cuda" if has_gpu else "cpu"))
                @pytest.mark.skipif(not has_gpu, reason="GPU only")
                def test_backward():
                    x = torch.ones(1, device="cuda", requires_grad=True)
                    Scale.apply(x).backward()
                    assert x.grad == 2
                @pytest.mark.skipif(not has_gpu, reason="GPU only")
                def test_kernel(): import xformers
                def test_fallback():
                    if has_gpu: torch.cuda.CUDAGraph().debug_dump("graph.dot")
                    assert one() == 1
                def test_fails_without():
                    if has_gpu: pytest.skip("CPU only")
                    if one() == 2: torch.ones(1).cuda()
                """,
            "test_plain.py": "from lib.m import zero\ndef test_zero(): assert zero() == 0",
            "test_cpu.py": """\
                import torch
                from lib.m import one
                if torch.cuda.is_available(): import apex
                def test_not_collected(): assert one()
                """,
        },
        "--no-reduce",
    )
    checkout.edit("lib/m.py", "return 1", "return 2")
    checkout.edit("lib/m.py", "gradient * 2", "gradient * 3")
    checkout.edit("lib/m.py", 'return "cpu"', 'return "no such"')
    checkout.edit("lib/m.py", "else 1", "else 0")
    checkout.edit("lib/m.py", "torch.zeros(1)", "torch.zeros(1).cuda()")
    amp = "import torch\ndef half():\n    if torch.cuda.is_available():\n        return 1\n    return torch.mistyped"
    checkout.write({"lib/amp.py": amp})
    new = """\
        import pytest, torch
        device = "cuda" if torch.cuda.is_available() else "cpu"
        def test_half(): assert __import__("lib.amp").amp.half()
        def test_mixes(): torch.ones(2, device=device) + torch.ones(2)
        @pytest.mark.skipif(device == "cpu", reason="GPU only")
        def test_number(): torch.testing.assert_close(torch.ones(1).cuda(), torch.zeros(1).cuda())
        """
    broken = "import torch\nif torch.cuda.is_available(): import lib.mistyped\ndef test_it(): pass"
    checkout.write({"test_new.py": new, "test_broken.py": broken})
    ended = checkout.run("--needs-gpu", "../ids")
    assert "lib.mistyped" in "".join(ended.report["errors"])
    assert (checkout.root.parent / "ids").read_text() == "test_m.py::test_kernel\n"
    tests = ended.tests
    assert "1 left for a real GPU" in ended.comment.splitlines()[0]
    assert {name: (test["outcome"], test["simulated"]) for name, test in tests.items()} == {
        "test_skips": ("passed", False),
        "test_either": ("failed", False),
        "test_asks": ("failed", False),
        "test_zero": ("failed", False),
        "test_half": ("failed", False),
        "test_mixes": ("failed", True),
        "test_number": ("failed", True),
        "test_it": ("passed", False),
        "test_not_collected": ("passed", False),
        "test_backward": ("failed", True),
        "test_fallback": ("failed", False),
        "test_fails_without": ("failed", False),
        "test_kernel": ("needs-gpu", False),
    }
    assert tests["test_either"]["command"].startswith("python -m pytest")
    (checkout.root / "test_broken.py").unlink()
    recorded = checkout.fastci("record", "--no-reduce")
    assert (recorded.status, "8 failed" in recorded.output) == (1, True), recorded.output


def test_without_a_compiler_no_gpu_test_skips_in_silence(checkout, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    checkout.commit({"test_m.py": "def test_plain(): pass"})
    assert checkout.run().status == 0
    checkout.write({"test_gpu.py": "import pytest\ndef test_gpu(): pytest.skip('needs CUDA')"})
    ended = checkout.run()
    assert (ended.status, "C++20 compiler" in ended.output) == (2, True)


def test_sim_passes_on_a_commands_failure(checkout):
    assert checkout.fastci("sim", "--", "python", "-c", "pass").status == 0
    assert checkout.fastci("sim", "--", "python", "-c", "exit(7)").status == 1
    assert checkout.fastci("sim", "--", "no-such-command").status == 2
    assert checkout.fastci("sim", "--gpus", "0", "--", "python", "-c", "pass").status == 2


TRAINER = """\
import torch
def train(scale=1):
    model = torch.nn.Linear(4, 2).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        loss = model(torch.randn(3, 4).cuda()).square().mean()
        (loss * scale).backward()
        optimizer.step()
        optimizer.zero_grad()
def download():
    return torch.ones(2, device="cuda").to("cpu").sum()
def old_race():
    return torch.ones(2, device="cuda").to("cpu", non_blocking=True).max()
"""
TRAINING_TESTS = """\
import os, subprocess, sys, pytest, torch
from trainer import download, old_race, train
def test_rank_with_no_seed():
    subprocess.run([sys.executable, "-c", "import torch, trainer; torch.cuda.init(); trainer.train()"], check=True)
def test_launched_with_no_seed():
    script = "import numpy, torch, trainer; torch.rand(1); trainer.train(3 + numpy.random.default_rng().random())"
    subprocess.run([sys.executable, "-c", script], check=True, env=dict(os.environ, LOCAL_RANK="0"))
def test_same():
    torch.manual_seed(0)
    train(scale=3)
    old_race()
def test_unsteady():
    torch.manual_seed(os.getpid())
    train()
def test_race():
    download()
@pytest.mark.fastci_accept("race")
def test_accepted():
    download()
"""


def test_training_is_compared_with_the_bases(checkout):
    settings = (
        '[tool.fastci]\ncluster = "sim"\nreduce = false\nprune = false\nfail-on = ["numerics"]'
    )
    files = {"trainer.py": TRAINER, "test_m.py": TRAINING_TESTS, "pyproject.toml": settings}
    assert "Race at trainer.py:13" in checkout.record(files).output
    checkout.edit("trainer.py", "loss * scale", "loss * max(scale, 2)")
    checkout.edit("trainer.py", '"cpu").sum', '"cpu", non_blocking=True).sum')
    ended = checkout.run("--html", "page.html")
    tests, page = ended.tests, (checkout.root / "page.html").read_text()
    assert {name: (each["outcome"], each["numerics"]) for name, each in tests.items()} == {
        "test_rank_with_no_seed": ("failed", "changed"),
        "test_launched_with_no_seed": ("passed", "identical"),
        "test_same": ("passed", "identical"),
        "test_unsteady": ("passed", "unsteady"),
        "test_race": ("failed", None),
        "test_accepted": ("passed", None),
    }
    (change,) = tests["test_rank_with_no_seed"]["changes"]
    assert (change["location"], change["step"]) == ("trainer.py:7", 1)
    assert change["ratio"] == pytest.approx(2)
    assert tests["test_race"]["diagnoses"][0]["location"] == "trainer.py:11"
    assert tests["test_same"]["known_diagnoses"][0]["location"] == "trainer.py:13"
    for text in ended.comment, ended.output, html.unescape(page):
        assert "Gradients are 2 times the base's at step 1." in text
        assert "Numerics are bit for bit the base's in 2 tests." in text
    assert "<title>head, step 3: " in page


def test_the_ranks_of_a_test_share_seeds_unless_they_come_to_a_new_set(checkout, monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 2)
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    test = """\
        import torch.multiprocessing as mp, lib
        def rank(_):
            print(hash("text"), lib.names(), file=open("../seeds", "a"))
        def test_it():
            mp.spawn(rank, nprocs=3)
        """
    lib = "def names():\n    return 'a'\n"
    checkout.record({"lib.py": lib, "test_m.py": test}, "--no-reduce", "--cluster=sim")
    seeds = checkout.root.parent / "seeds"
    assert len(set(seeds.read_text().splitlines())) == 3
    seeds.unlink()
    checkout.write({"lib.py": lib.replace("'a'", "new()") + "def new():\n    return [*{1}]\n"})
    assert checkout.run("--cluster=sim").status == 0
    seen = seeds.read_text().splitlines()
    assert (len(set(seen[:3])), len(set(seen[3:]))) == (2, 3)


FORKING_TESTS = """\
import os, sys, pytest, torch, lib
@pytest.mark.parametrize("number", range(4))
def test_fork(number):
    assert "torch._dynamo" not in sys.modules and not hasattr(torch.distributed, "tensor")
    if not (child := os.fork()):
        loaded = []
        sys.addaudithook(lambda event, _: loaded.append(1) if event == "marshal.loads" else None)
        torch.optim.SGD([torch.ones(1)], lr=lib.rate())
        open("../imports", "a").write("many " if len(loaded) > 100 else "few ")
        os._exit(not torch.distributed.tensor.DTensor)
    assert not os.waitpid(child, 0)[1]
"""


def test_a_suites_own_forks_stop_importing_dynamo_each_for_itself(checkout):
    files = {"test_m.py": FORKING_TESTS, "lib.py": "def rate():\n    return 1\n"}
    checkout.commit(files)
    ended = checkout.run("--cluster", "off")
    assert ended.status == 0, ended.output
    assert (checkout.root.parent / "imports").read_text().split() == ["many", "many", "few", "few"]
