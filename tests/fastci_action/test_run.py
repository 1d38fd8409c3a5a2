import os
import subprocess
import sys
import time
from pathlib import Path

import coverage
import pytest

pytestmark = pytest.mark.usefixtures("started_once")

SLOW = {
    "lib/data.py": """\
        import time
        def checksum(seed, strict=False):
            time.sleep(0.6)
            return seed * 31 % 7
        """,
    "test_data.py": """\
        import pytest
        from lib.data import checksum
        @pytest.mark.parametrize("seed", [1, 2, 3, 4.0])
        def test_checksum(seed): assert 0 <= checksum(seed) < 7
        """,
}
HEAVY = {
    "lib/fit.py": """\
        import time
        def fit(steps, width):
            for _ in range(steps):
                time.sleep(0.02)
            total = steps * width
            return total
        """,
    "test_fit.py": """\
        from lib.fit import fit
        def test_fit(): assert fit(steps=64, width=3) > 20
        def test_exact(): assert fit(steps=64, width=3) == 192
        """,
}


def test_a_broken_function_fails_with_its_test_alone(checkout, arithmetic):
    checkout.record(arithmetic)
    checkout.edit("lib/ops.py", "x * 2", "x * 3")
    checkout.commit()
    ended = checkout.run()
    assert ended.status == 1
    assert ended.decided("run") == {"test_double"}
    first = ended.report["tests"][0]
    assert (first["outcome"], first["base_outcome"], first["changed"]) == (
        "failed",
        "passed",
        "double",
    )
    assert "assert 6 == 4" in first["message"]
    assert ended.comment.splitlines()[0] == "### ❌ FastCI failed: 1 failed, 1 unaffected"
    assert not checkout.git("status", "--porcelain")


def test_documentation_starts_no_pytest(checkout, arithmetic):
    checkout.record({**arithmetic, "conftest.py": "open('../started', 'w').close()"})
    (checkout.root.parent / "started").unlink()
    checkout.commit({"README.md": "Words."})
    ended = checkout.run()
    assert (ended.status, ended.decided("unaffected")) == (0, {"test_double", "test_negate"})
    assert not (checkout.root.parent / "started").exists()
    assert len(ended.comment.splitlines()) == 1


def test_evidence_recorded_after_the_change_selects_the_same(checkout, arithmetic):
    checkout.record(arithmetic)
    checkout.edit("lib/ops.py", "x * 2", "x + x")
    checkout.commit()
    assert checkout.fastci("record").status == 0
    assert checkout.plan().decided("run") == {"test_double"}


def test_evidence_older_than_the_base_is_said_to_be(checkout, arithmetic):
    checkout.record(arithmetic)
    checkout.git("switch", "main")
    checkout.edit("lib/ops.py", "-x", "0 - x")
    checkout.commit()
    ended = checkout.plan()
    assert ended.decided("run") == {"test_negate"}
    assert "lib/ops.py" in ended.report["notes"][0]


def test_coverage_equals_that_of_a_full_run(checkout, arithmetic):
    checkout.record({**arithmetic, "lib/unused.py": "def f():\n    return 1\n"})
    checkout.edit(
        "lib/ops.py",
        "    return x * 2\n",
        "    if x < 0:\n        raise ValueError(\n            x)\n    return x * 2\n",
    )
    checkout.commit({"lib/new.py": "A = 1\n"})
    ended = checkout.run()
    assert ended.decided("run") == {"test_double"}

    data = checkout.root.parent / "data"
    full = [sys.executable, "-m", "coverage", "run", f"--data-file={data}", "--source=lib"]
    subprocess.run([*full, "-m", "pytest"], check=True)
    oracle = coverage.Coverage(data_file=str(data))
    oracle.load()
    assert ended.report["coverage"] == {
        "base_percent": 66.66,
        "head_percent": pytest.approx(oracle.report(), abs=0.01),
        "patch_percent": 33.33,
        "uncovered": {"lib/new.py": [1], "lib/ops.py": [3]},
        "files": {
            "lib/new.py": {"base_percent": None, "head_percent": 0, "patch_percent": 0},
            "lib/ops.py": {"base_percent": 100, "head_percent": 83.33, "patch_percent": 50},
        },
        "lines": None,
        "floor": None,
    }


def test_the_lines_that_torch_compile_traces_are_covered(checkout):
    source = """\
        import torch
        @torch.compile(backend="eager", fullgraph=True)
        def scale(x):
            if x.ndim > 1:
                return x * 5
            return x * 2
        """
    test = "import torch, lib\ndef test_scale(): assert lib.scale(torch.ones(1)) > 1\n"
    checkout.record({"lib.py": source, "test_lib.py": test})
    checkout.edit("lib.py", "* 5\n    return x * 2", "* 6\n    return x * 3")
    found = checkout.run().report["coverage"]
    assert found["uncovered"] == {"lib.py": [5]}
    assert found["base_percent"] == found["head_percent"] == 83.33


def test_coverage_follows_the_projects_settings(checkout, arithmetic):
    settings = "[run]\nsource = lib\nomit = */unused.py\n[report]\nexclude_also = raise\n"
    checkout.record(
        {**arithmetic, ".coveragerc": settings, "lib/unused.py": "A = 1", "b.py": "B = 1"}
    )
    checkout.edit(
        "lib/ops.py", "    return -x", "    if x < 0:\n        raise ValueError\n    return -x"
    )
    found = checkout.run().report["coverage"]
    assert (found["base_percent"], found["head_percent"], found["uncovered"]) == (100, 100, {})


def test_equivalent_slow_tests_are_pruned_unless_a_line_is_left(checkout):
    checkout.record(SLOW, "--no-reduce")
    checkout.edit("lib/data.py", "31", "37")
    ended = checkout.run()
    pruned = ended.decided("pruned")
    assert len(pruned) == 2
    assert "test_checksum[4.0]" in ended.decided("run")  # another kind of argument
    assert {ended.tests[name]["stand_in"].partition("::")[2] for name in pruned} <= ended.decided(
        "run"
    )
    assert "2 pruned" in ended.comment.splitlines()[0]
    assert not checkout.plan("--no-prune").decided("pruned")

    # Each seed has a branch of its own now, so no stand-in covers them all.
    branches = "".join(f"if seed == {n}:\n        return {n + 5}\n    " for n in (1, 2, 3))
    checkout.edit("lib/data.py", "return seed", branches + "return seed")
    ended = checkout.run()
    assert (ended.status, ended.decided("pruned")) == (1, set())


def test_a_heavy_test_is_shrunk_only_where_size_cannot_matter(checkout):
    checkout.record(HEAVY)
    checkout.edit("lib/fit.py", "return total", "return +total")
    ended = checkout.run()
    assert ended.status == 0
    assert ended.tests["test_fit"]["workload"] == {"steps": [64, 8]}
    assert ended.tests["test_exact"]["workload"] == {}
    assert checkout.plan("--no-prune").tests["test_fit"]["workload"]

    for edit in ("total if total < 100 else 0", "total * bool(steps)", "2 ** (total // width)"):
        checkout.git("checkout", "lib")
        checkout.edit("lib/fit.py", "return total", f"return {edit}")
        assert checkout.plan().tests["test_fit"]["workload"] == {}


def test_a_smaller_run_stands_only_with_the_bases_values(checkout):
    library = """\
        import random, time
        def update(state):
            state[0] = state[0] * 1.0
        def fit(steps):
            start, scale, state = time.time(), 1.0, [1 + random.random()]
            for _ in range(steps):
                time.sleep(0.01)
                scale = scale * 1.0
                update(state)
            assert scale * state[0] < 10
        """
    checkout.record(
        {"lib.py": library, "test_m.py": "import lib\ndef test_fit(): lib.fit(steps=64)"}
    )
    for old, new, status in [
        ("scale * 1.0", "1.0 * scale", 0),
        ("scale * 1.0", "scale * 1.1", 1),
        ("state[0] * 1.0", "state[0] * 1.1", 1),
    ]:
        checkout.git("checkout", ".")
        checkout.edit("lib.py", old, new)
        assert checkout.plan().tests["test_fit"]["workload"]
        ended = checkout.run()
        assert (ended.status, bool(ended.tests["test_fit"]["workload"])) == (status, not status)


def test_a_failure_at_reduced_size_alone_passes_and_ends_the_calibration(checkout):
    checkout.record({**HEAVY, "test_fit.py": HEAVY["test_fit.py"].rpartition("def test_exact")[0]})
    checkout.edit("lib/fit.py", "return total", "return total - 4")
    assert checkout.plan().tests["test_fit"]["workload"]
    ended = checkout.run()
    assert (ended.status, ended.tests["test_fit"]["workload"]) == (0, {})
    assert checkout.plan().tests["test_fit"]["workload"] == {}


def test_a_recent_failure_runs_first(checkout):
    tests = "import os\nfrom lib.m import one\ndef test_{0}():\n    one()\n    open('../order', 'a').write('{0}')\n"
    checkout.record(
        {
            "lib/m.py": "def one():\n    return 1\n",
            "pyproject.toml": "[tool.fastci]\nconfirm = false\n",
            "test_a.py": tests.format("a") + "    import time; time.sleep(0.2)\n",
            "test_b.py": tests.format("b")
            + "    import time; time.sleep(0.2)\n    assert one() == 1\n",
        }
    )
    checkout.edit("lib/m.py", "1", "2")
    before = checkout.run().tests
    assert before["test_a"]["risk"] == before["test_b"]["risk"]
    after = checkout.run().tests
    assert after["test_a"]["risk"] < after["test_b"]["risk"] <= 1
    assert (checkout.root.parent / "order").read_text().endswith("ba")


def test_a_test_that_failed_when_recorded_always_runs(checkout, arithmetic):
    checkout.record({**arithmetic, "test_bad.py": "def test_bad(): assert False"}, status=1)
    ended = checkout.run()
    assert (ended.status, ended.decided("run")) == (1, {"test_bad"})
    assert "also on the base" in ended.comment


def test_a_new_skip_is_counted_in_the_verdict(checkout, arithmetic):
    checkout.record(arithmetic)
    checkout.edit("lib/ops.py", "return -x", "__import__('pytest').skip('no')")
    assert "1 newly skipped" in checkout.run().comment.splitlines()[0]


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("import os; os._exit(0)", "status 0"),
        ("import os; os.kill(os.getpid(), 9)", "SIGKILL"),
        ("import time; time.sleep(600)", "test-timeout"),
        ("import pytest; pytest.exit('enough', 0)", "status 0"),
    ],
)
def test_a_test_that_takes_pytest_down_fails_and_the_rest_run(checkout, arithmetic, body, said):
    checkout.record({**arithmetic, "pyproject.toml": "[tool.fastci]\ntest-timeout = 5\n"})
    checkout.edit("lib/ops.py", "return x * 2", body)
    checkout.edit("lib/ops.py", "-x", "0 - x")
    ended = checkout.run()
    assert ended.status == 1
    assert said in ended.tests["test_double"]["message"]
    assert ended.tests["test_negate"]["outcome"] == "passed"


def test_a_file_that_now_skips_itself_is_counted(checkout, arithmetic):
    checkout.record(
        {**arithmetic, "test_other.py": "def test_other(): pass\ndef test_gone(): pass\n"}
    )
    skip = "import pytest; pytest.skip('no', allow_module_level=True)\n"
    checkout.edit("lib/ops.py", "def double", skip + "def double")
    checkout.edit("test_other.py", "def test_gone(): pass\n", "")
    comment = checkout.run().comment
    assert "2 newly skipped" in comment.splitlines()[0]
    assert "test_gone" in comment


def test_parameters_with_new_ids_in_every_run(checkout, arithmetic):
    test = """\
        import uuid, pytest
        from lib.ops import double
        @pytest.mark.parametrize("name", [uuid.uuid4().hex])
        def test_name(name): assert double(1) == 2
        """
    checkout.record({**arithmetic, "tests/test_ops.py": test})
    checkout.edit("lib/ops.py", "x * 2", "x + x")
    assert checkout.run().status == 0
    checkout.edit("lib/ops.py", "x + x", "x")
    assert [each["outcome"] for each in checkout.run().tests.values()] == ["failed"]


def test_a_mode_or_a_link_is_a_change(checkout):
    test = """\
        import subprocess
        def test_script(): subprocess.check_call("./run.sh")
        def test_link(): assert open("current.txt").read() == "a"
        """
    checkout.write({"run.sh": "#!/bin/sh\n", "a.txt": "a", "b.txt": "b"})
    Path("run.sh").chmod(0o755)
    Path("current.txt").symlink_to("a.txt")
    checkout.record({"test_m.py": test})
    Path("run.sh").chmod(0o644)
    assert checkout.plan().decided("run") == {"test_script"}
    Path("current.txt").unlink()
    Path("current.txt").symlink_to("b.txt")
    assert "test_link" in checkout.plan().decided("run")


def test_a_planned_test_without_a_result_fails_the_run(checkout, arithmetic):
    hook = """\
        import sys
        def pytest_collection_modifyitems(items):
            if sys.modules["lib.ops"].negate.__code__.co_consts[-1] == 0:
                items.clear()
        """
    checkout.record({**arithmetic, "conftest.py": hook})
    checkout.edit("lib/ops.py", "-x", "0 - x")
    ended = checkout.run()
    assert (ended.status, ended.tests["test_negate"]["outcome"]) == (1, "missing")


def test_a_broken_import_fails_the_run(checkout, arithmetic):
    checkout.record(arithmetic)
    checkout.edit("lib/ops.py", "def double", "import no_such_package\ndef double")
    ended = checkout.run()
    assert ended.status == 1
    assert "no_such_package" in ended.comment
    assert ended.comment.startswith("### ❌")


def test_the_token_and_gits_variables_do_not_reach_the_tests(checkout, monkeypatch):
    test = """\
        import os
        def test_env(): assert not {"GITHUB_TOKEN", "GITHUB_ENV", "GIT_INDEX_FILE"} & set(os.environ)
        """
    checkout.commit({"test_env.py": test})
    for name in ("GITHUB_TOKEN", "GITHUB_ENV"):
        monkeypatch.setenv(name, "secret")
    monkeypatch.setenv("GIT_INDEX_FILE", str(checkout.root / ".git/index"))
    assert checkout.run().tests["test_env"]["outcome"] == "passed"


def test_the_projects_path_serves_its_tests_and_not_fastci(checkout, monkeypatch):
    checkout.commit(
        {
            "src/jinja2/__init__.py": "MINE = True",
            "src/msgspec/__init__.py": "raise SystemExit('imported by FastCI')",
            "src/sitecustomize.py": "import builtins; builtins.CUSTOMISED = True",
            "test_m.py": "import jinja2\ndef test_mine(): assert jinja2.MINE and CUSTOMISED",
        }
    )
    monkeypatch.setenv("PYTHONPATH", "src")
    comment = checkout.root.parent / "comment.md"
    subprocess.run(["fastci", "run", "--base", "main", "--markdown", comment], check=True)
    assert "1 passed" in comment.read_text()


def test_an_installed_copy_is_mapped_back_to_the_checkout(checkout, arithmetic, monkeypatch):
    site = checkout.root.parent / "site-packages"
    monkeypatch.setenv("PYTHONPATH", str(site))
    source = {name.replace("lib/", "src/lib/"): text for name, text in arithmetic.items()}
    checkout.write(
        {f"../site-packages/{n}": t for n, t in arithmetic.items() if n.startswith("lib")}
    )
    checkout.record(source)
    checkout.edit("src/lib/ops.py", "x * 2", "x * 3")
    assert checkout.plan().decided("run") == {"test_double"}

    assert checkout.fastci("record").status == 0  # of a copy that is now out of date
    checkout.commit()
    assert "out of date" in checkout.plan("--base", "HEAD").tests["test_double"]["reason"]


def test_a_project_in_a_sub_folder_sees_its_neighbours(checkout, arithmetic, monkeypatch):
    files = {name.replace("tests/", "app/tests/"): text for name, text in arithmetic.items()}
    checkout.write(files)
    monkeypatch.chdir("app")
    monkeypatch.setenv("PYTHONPATH", "..")
    checkout.record(files)
    checkout.edit("lib/ops.py", "x * 2", "x * 3")
    ended = checkout.run()
    assert (ended.status, ended.decided("run")) == (1, {"test_double"})


def test_cancelling_stops_the_tests_and_keeps_the_evidence(checkout, arithmetic):
    checkout.record(arithmetic)
    checkout.edit(
        "lib/ops.py",
        "return -x",
        "import os, time; open('../p', 'w').write(str(os.getpid())); os.rename('../p', '../pid'); time.sleep(600)",
    )
    with subprocess.Popen(["fastci", "record"]) as recording:
        while not Path("../pid").exists() and recording.poll() is None:
            time.sleep(0.1)
        recording.terminate()
    assert recording.returncode == 130
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("../pid").read_text()), 0)
    assert checkout.plan().decided("run") == {"test_negate"}


def test_a_failure_keeps_its_message_when_teardown_kills_pytest(checkout):
    checkout.commit(
        {
            "test_m.py": """\
                import os, pytest
                @pytest.fixture
                def fatal():
                    yield
                    os._exit(9)
                def test_it(fatal): raise ValueError("the cause")
                """
        }
    )
    test = checkout.run().tests["test_it"]
    assert (test["outcome"], test["message"]) == ("failed", "ValueError: the cause")
    assert test["output"].endswith("pytest exited with status 9")


def test_exitfirst_in_the_settings_hides_no_test(checkout, arithmetic):
    arithmetic["lib/ops.py"] = arithmetic["lib/ops.py"].replace("x * 2", "x * 3")
    ended = checkout.record({**arithmetic, "pytest.ini": "[pytest]\naddopts = -x"}, status=1)
    assert "1 failed, 1 passed" in ended.output
    checkout.edit("lib/ops.py", "-x", "0 - x")
    outcomes = {name: test["outcome"] for name, test in checkout.run().tests.items()}
    assert outcomes == {"test_double": "failed", "test_negate": "passed"}


def test_a_file_that_collection_loads_by_its_path_is_loaded_again(checkout):
    tests = "import runpy\nmade = runpy.run_path('gen.py')\ndef test_it(): pass"
    checkout.record({"gen.py": "class Base: pass\nclass Child(Base): pass", "test_m.py": tests})
    checkout.write({"gen.py": "class Child(Base): pass\nclass Base: pass"})
    assert checkout.run().status == 1


def test_coverage_counts_a_checkout_in_a_folder_that_the_project_omits(checkout):
    settings = f"[run]\nomit =\n  {checkout.root.parent}/*\n  {checkout.root}/left_out.py\n"
    files = {"lib.py": "X = 1\n", "left_out.py": "Y = 1\n", ".coveragerc": settings}
    checkout.record({**files, "test_m.py": "import lib\ndef test_it(): pass"}, "--no-reduce")
    assert checkout.plan().report["coverage"]["base_percent"] == 100
