"""Suites in which each rank is a pytest."""

import json

import pytest

TORCHRUN = "torchrun --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
LIBRARY = """\
    import torch, torch.distributed as dist
    def total(rank):
        if rank == 1:
            rank = rank + 0
        tensor = torch.full([256], rank + 1, device=dist.get_rank())
        dist.all_reduce(tensor)
        return tensor[0].item()
    def other(rank):
        if rank == 1:
            return True
        return True
    """


@pytest.fixture
def checkout(checkout, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    return checkout


def test_pytest_under_torchrun(checkout):
    tests = """\
        import os, pytest, torch.distributed as dist
        from lib import other, total
        rank = int(os.environ["RANK"])
        @pytest.fixture(scope="session", autouse=True)
        def world(): dist.init_process_group("nccl")
        def test_total(): assert total(rank) == 3
        def test_other(): assert other(rank)
        def test_barrier(): other(rank), dist.barrier()
        def test_unaffected(): dist.barrier()
        """
    options = ["--launcher", TORCHRUN, "--cluster=sim", "--gpus=2"]
    files = {
        "lib.py": LIBRARY,
        "test_m.py": tests,
        "early.py": "import os; os.environ['EARLY'] = open('early.txt').read()",
        "early.txt": "x",
        "pyproject.toml": """\
            tool.pytest.ini_options.addopts = "-p early"
            tool.fastci.commands.once = 'test -z "$RANK" && mkdir ../once'
            """,
    }
    checkout.record(files, "--no-reduce", *options)
    assert "selects every test" in checkout.fastci("explain", "early.txt", *options).output
    # Only rank 1 runs these lines.
    checkout.edit("lib.py", "rank = rank + 0", "return 3")
    checkout.edit("lib.py", "    return True\n    return", "    return False\n    return")
    tests = checkout.run(*options).tests
    assert {name: test["outcome"] for name, test in tests.items()} == {
        "test_total": "failed",
        "test_other": "failed",
        "test_barrier": "passed",
        "test_unaffected": None,
        "once": None,
    }
    (found,) = tests["test_total"]["diagnoses"]
    assert (found["kind"], found["ranks"], found["location"]) == ("hang", [1], "lib.py:6")
    assert tests["test_total"]["base_peak_gpu_bytes"] >= 256 * 8
    assert tests["test_total"]["base_communication"]["collectives"] == 1


def test_a_start_that_does_not_wait_for_torchrun_has_its_variables(checkout, monkeypatch):
    conftest = """\
        import os
        open("../starts", "a").write(".")
        SEEN = [os.getenv(name) for name in ("OMP_NUM_THREADS", "WORLD_SIZE", "MASTER_ADDR")]
        """
    tests = """\
        import os, conftest, lib
        def test_it():
            assert conftest.SEEN == ["1", "2", "127.0.0.1"]
            was_early = b"\\0WORLD_SIZE=" not in open("/proc/self/environ", "rb").read()
            assert was_early == (lib.one() == 2)
        """
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("MASTER_ADDR", "stale")
    options = ["--launcher", TORCHRUN, "--cluster=off"]
    files = {"conftest.py": conftest, "test_m.py": tests, "lib.py": "def one():\n    return 1\n"}
    checkout.record(files, "--no-reduce", *options)
    checkout.write({"../starts": "", "lib.py": "def one():\n    return 2\n"})
    assert checkout.run(*options).tests["test_it"]["outcome"] == "passed"
    assert (checkout.root.parent / "starts").read_text() == ".."


def test_the_torchruns_of_several_tests_share_their_imports(checkout):
    job = """\
        import json, os, signal, sys, time
        rank, how = int(os.environ["RANK"]), sys.argv[1]
        if how == "afresh":
            os.environ["TORCH_DISTRIBUTED_DEBUG"] = "INFO"
        import torch, torch.distributed as dist
        from lib import total
        parent = open(f"/proc/{os.getppid()}/cmdline").read()
        seen = [hash("text"), "torchrun" in parent, "_fastci.forkserver.server" in sys.modules]
        json.dump(seen, open(f"../{how}{rank}", "w"))
        dist.init_process_group("nccl")
        assert total(rank) == 3
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL) if rank else time.sleep(99)
        dist.destroy_process_group()
        """
    tests = f"""\
        import os, pytest, subprocess
        @pytest.mark.parametrize("how", ["plain", "afresh", "killed"])
        def test_job(how):
            reading, writing = os.pipe2(os.O_NONBLOCK)
            command = [*{TORCHRUN.split()}, "job.py", how]
            done = subprocess.run(command, capture_output=True, pass_fds=[writing])
            os.close(writing)
            assert os.read(reading, 1) == b""  # nothing has kept it open
            assert (done.returncode != 0, b"SIGKILL" in done.stderr) == (how == "killed",) * 2
        """
    checkout.commit({"lib.py": LIBRARY, "job.py": job, "test_m.py": tests})
    ran = checkout.run("--cluster=sim", "--gpus=2").tests
    assert [each["outcome"] for each in ran.values()] == ["passed"] * 3
    seen = {
        how: [json.loads((checkout.root.parent / f"{how}{rank}").read_text()) for rank in (0, 1)]
        for how in ("plain", "afresh", "killed")
    }
    hashes = [{each[0] for each in ranks} for ranks in seen.values()]
    assert (hashes[0], len(set.union(*hashes))) == (hashes[2], 4)
    assert [ranks[1][1:] for ranks in seen.values()] == [[True, True], [True, False], [True, True]]


def test_ranks_that_run_the_command_line_again(checkout):
    tests = """\
        import os, subprocess, sys, tempfile, torch.distributed as dist
        from lib import other, total
        def start():
            rank = int(os.environ.get("LOCAL_RANK", 0))
            if not rank:
                os.environ["STORE"] = tempfile.mktemp(dir="..")
                command = [sys.executable, "-m", "pytest", *sys.argv[1:]]
                subprocess.Popen(command, env={**os.environ, "LOCAL_RANK": "1"})
            store = dist.FileStore(os.environ["STORE"], 2)
            dist.init_process_group("nccl", store=store, rank=rank, world_size=2)
            dist.barrier()
            return rank
        def test_total(): assert total(start()) == 3
        def test_other(): assert other(start())
        """
    checkout.record({"lib.py": LIBRARY, "test_m.py": tests}, "--no-reduce", "--cluster=sim")
    checkout.edit("lib.py", "    return True\n    return", "    import os; os._exit(0)\n    return")
    tests = checkout.run("--cluster=sim").tests
    assert (tests["test_total"]["outcome"], tests["test_other"]["outcome"]) == (None, "failed")


@pytest.mark.parametrize(
    ("launcher", "said"),
    [("no-such-launcher", "no launcher"), ("torchrun -m pytest", "must end"), ("'a", "quoted")],
)
def test_a_bad_launcher(checkout, arithmetic, launcher, said):
    checkout.commit(arithmetic)
    ended = checkout.fastci("record", "--launcher", launcher)
    assert (ended.status, said in ended.output) == (2, True)


def test_a_launcher_under_the_default_settings_starts_once_for_a_confirmed_failure(checkout):
    tests = """\
        import os, pytest, torch, torch.distributed as dist
        from lib import other, total
        open("../starts", "a").write(".")
        rank = int(os.environ["RANK"])
        pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
        @pytest.fixture(autouse=True)
        def world():
            if not dist.is_initialized(): dist.init_process_group("nccl")
        def test_other(): assert other(rank) and total(rank) == 3
        def test_total(): assert other(0) and total(rank) == 3
        """
    options = ["--launcher", TORCHRUN, "--gpus=2"]
    checkout.record({"lib.py": LIBRARY, "test_m.py": tests}, "--no-reduce", *options)
    (starts := checkout.root.parent / "starts").unlink()
    checkout.edit(
        "lib.py", "    if rank == 1:\n        return True", "    if rank:\n        return 0"
    )
    tests = checkout.run(*options).tests
    assert {name: (test["outcome"], test["blame"]) for name, test in tests.items()} == {
        "test_other": ("failed", "change"),
        "test_total": ("passed", None),
    }
    assert (starts.read_text(), tests["test_total"]["communication"]["collectives"]) == ("..", 1)
