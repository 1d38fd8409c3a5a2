import subprocess
from xml.etree import ElementTree


def test_a_failure_has_its_line_and_a_command_that_runs_it_alone(checkout, monkeypatch, tmp_path):
    checkout.commit(
        {
            "pytest.ini": "[pytest]\npythonpath = sub",
            "sub/ops.py": "import json\ndef parse(text):\n    return json.loads(text)\n",
            "sub/tests/test_ops.py": """\
                import ops, pytest
                @pytest.mark.parametrize("text", ["1", "it's $bad"])
                def test_parse(text): ops.parse(text)
                """,
        }
    )
    checkout.edit("sub/ops.py", "import json", "import json as json")
    monkeypatch.chdir("sub")
    files = ("--junit", tmp_path / "junit.xml", "--html", tmp_path / "page.html")
    report = checkout.run(*files, "--", "-q", "tests").report
    failure = report["tests"][0]
    assert failure["location"] == "sub/ops.py:3"
    assert report["coverage"]["files"] == {
        "sub/ops.py": {"base_percent": None, "head_percent": 100, "patch_percent": 100}
    }
    again = subprocess.run(
        failure["command"], shell=True, cwd=checkout.root, capture_output=True, text=True
    )
    assert again.stdout.splitlines()[-1].startswith("1 failed in ")
    assert ElementTree.parse(tmp_path / "junit.xml").getroot()[0].get("failures") == "1"
    assert "sub/ops.py:3" in (tmp_path / "page.html").read_text()


def test_the_command_brings_gpus_to_a_test_that_failed_before_it_reached_one(checkout, monkeypatch):
    test = """\
        import lib, pytest, torch
        @pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
        def test_ones(): assert torch.ones(lib.size(), device="cuda").sum() == 2
        """
    options = ("--cluster", "sim", "--gpus", "2")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    checkout.record({"lib.py": "def size():\n    return 2\n", "test_lib.py": test}, *options)
    checkout.write({"pyproject.toml": "[tool.fastci]\nconfirm = false\n"})
    checkout.edit("lib.py", "2", "2 // 0")
    failure = checkout.run(*options).tests["test_ones"]
    assert not failure["simulated"]
    assert failure["command"].startswith("fastci sim --gpus 2 -- python -m pytest")


def test_a_failure_keeps_its_line_under_a_librarys_long_traceback(checkout, monkeypatch, tmp_path):
    padding = "    x = 1\n" * 2000
    (tmp_path / "library.py").write_text(f"def fail():\n{padding}    raise KeyError(x)\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    checkout.commit(
        {
            "ops.py": "import library\ndef work():\n    library.fail()\n",
            "test_ops.py": "import ops\ndef test_work(): ops.work()\n",
        }
    )
    failure = checkout.run().tests["test_work"]
    assert failure["location"] == "ops.py:3"
    assert len(failure["output"]) <= 8000
    assert "KeyError: 1" in failure["output"]


def test_failures_are_led_by_the_changed_line_that_tells_them_from_passes(checkout):
    library = """\
        def scale(x):
            x = abs(x)
            if x > 10:
                return x * 2
            return x
        def pad(items):
            items = list(items)
            items.append(0)
            return items
        def on_windows():
            return 1
        """
    tests = """\
        import lib, pytest
        def test_small(): assert lib.scale(1) == 1
        def test_large(): assert lib.scale(20) == 40
        def test_larger(): assert [lib.scale(30)] == [60]
        def test_pad(): assert lib.pad([]) == [0]
        def test_old(): assert lib.scale(40) == 0
        def test_windows():
            lib.on_windows()
            pytest.skip("not here")
        """
    settings = "[tool.fastci]\nconfirm = false\nprune = false\n"
    files = {"lib.py": library, "test_lib.py": tests, "pyproject.toml": settings}
    assert "Took " in checkout.record(files, status=1).output
    checkout.edit("lib.py", "abs(x)", "max(x, -x)")
    checkout.edit("lib.py", "x * 2", "x * 3")
    checkout.edit("lib.py", "    items.append(0)\n", "")
    checkout.edit("lib.py", "return 1", "return 2")
    ended = checkout.run()
    assert "2 failures reach the changed line lib.py:4\n  return x * 3\n" in ended.output
    assert "1 failure reaches the code removed at lib.py:8\n" in ended.output
    assert ended.tests["test_old"]["suspect"] is None
    assert [place for place, done in ended.report["checked"].items() if not done] == ["lib.py:10"]
    assert ended.report["elapsed_seconds"] > ended.report["spent"]["seconds"]
