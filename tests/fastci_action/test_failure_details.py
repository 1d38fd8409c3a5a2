import subprocess
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from fastci_action.commands.record import show
from fastci_action.evidence.footprints import Footprints
from fastci_action.evidence.model import Actor, Calibration, Case, Recording, Suite
from fastci_action.project.settings import Settings
from fastci_action.record import Recorded
from fastci_action.report.model import Coverage, Entry
from fastci_action.report.reach import Reach
from fastci_action.report.reproduce import command_for
from fastci_action.source.lines import lines_of

SIM = "fastci sim --gpus 2 --topology rail --"


def test_a_failure_has_its_line_and_a_command_that_runs_it_alone(checkout, monkeypatch, tmp_path):
    padding = "    x = 1\n" * 2000  # pytest prints it, after the project's frame
    (tmp_path / "library.py").write_text(f"def parse(text):\n{padding}    return int(text)\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    checkout.commit(
        {
            "pytest.ini": "[pytest]\npythonpath = sub",
            "sub/ops.py": "import library\ndef parse(text):\n    return library.parse(text)\n",
            "sub/tests/test_ops.py": """\
                import ops, pytest
                @pytest.mark.parametrize("text", ["1", "it's $bad"])
                def test_parse(text): ops.parse(text)
                """,
        }
    )
    checkout.edit("sub/ops.py", "import library", "import library as library")
    monkeypatch.chdir("sub")
    files = ("--junit", tmp_path / "junit.xml", "--html", tmp_path / "page.html")
    report = checkout.run(*files, "--", "-q", "tests").report
    failure = report["tests"][0]
    assert failure["location"] == "sub/ops.py:3"
    assert len(failure["output"]) <= 8000
    assert "ValueError: invalid literal" in failure["output"]
    assert report["coverage"]["files"] == {
        "sub/ops.py": {"base_percent": None, "head_percent": 100, "patch_percent": 100}
    }
    again = subprocess.run(
        failure["command"], shell=True, cwd=checkout.root, capture_output=True, text=True
    )
    assert again.stdout.splitlines()[-1].startswith("1 failed in ")
    assert ElementTree.parse(tmp_path / "junit.xml").getroot()[0].get("failures") == "1"
    assert "sub/ops.py:3" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("test", "suite", "command"),
    [
        ({}, {}, "python -m pytest t.py::a"),
        ({"id": "t.py::a[1-${HF_TOKEN}]"}, {}, "python -m pytest t.py::a"),  # no id of pytest's
        ({"simulated": True}, {}, f"{SIM} python -m pytest t.py::a"),
        ({"base_peak_gpu_bytes": 512}, {}, f"{SIM} python -m pytest t.py::a"),  # failed earlier now
        ({"base_peak_gpu_bytes": 512, "without_gpus": True}, {}, "python -m pytest t.py::a"),
        ({"simulated": True}, {"launcher": ("torchrun",)}, f"{SIM} torchrun -m pytest t.py::a"),
        ({"id": "commands::train", "simulated": True}, {}, f"{SIM} sh -c 'train $X'"),
    ],
)
def test_the_command_has_the_gpus_and_the_launcher_of_the_run(test, suite, command):
    entry = Entry(**{"id": "t.py::a", "decision": "run", "reason": ""} | test)
    settings = Settings(commands={"train": "train $X"}, topology="rail")
    assert command_for(entry, Suite(".", (), "3.12", 2, **suite), settings, Path()) == command


def test_failures_are_grouped_under_the_changed_line_that_tells_them_from_passes(checkout):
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
        def first(items):
            items = tuple(items)
            return items[0]
        """
    tests = """\
        import lib, pytest
        def test_small(): assert lib.scale(1) == 1
        def test_large(): assert lib.scale(20) == 40
        def test_larger(): assert [lib.scale(30)] == [60]
        def test_pad(): assert lib.pad([]) == [0]
        def test_first(): assert lib.first([1])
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
    checkout.edit("lib.py", "tuple(items)", "[*items]")
    checkout.edit("lib.py", "items[0]", "items[1]")
    ended = checkout.run()
    assert ended.tests["test_first"]["suspect"]["location"] == "lib.py:13"
    assert "2 failures reach the changed line lib.py:4\n  return x * 3\n" in ended.output
    assert "1 failure reaches the code removed at lib.py:8\n" in ended.output
    assert ended.tests["test_old"]["suspect"] is None
    assert [e["location"] for e in ended.report["reached"] if not e["checked"]] == ["lib.py:10"]
    assert ended.report["elapsed_seconds"] > ended.report["spent"]["seconds"]


def test_a_recording_names_what_it_reduced(capsys):
    tests = {name: Recording(Case(name, "t.py", 0), "passed", 8) for name in ("a", "b", "c")}
    small = {name: Calibration({"width": (64, 8)}, took, {}) for name, took in (("a", 6), ("b", 1))}
    show(SimpleNamespace(notes=[]), Recorded(tests, {}, small, 0, set(), []))
    assert capsys.readouterr().out.splitlines()[:3] == [
        "Reduced for pull requests:",
        "  b: width=8 (of 64); 1.0 s instead of 8.0 s",
        "  a: width=8 (of 64); 6.0 s instead of 8.0 s",
    ]


def test_a_line_beyond_where_a_test_stopped_for_a_gpu_is_not_checked():
    stopped, passed = Actor("test", "on_gpu"), Actor("test", "plain")
    footprints = Footprints()
    footprints.add_lines(stopped, "kernels.py", [1, 2])
    footprints.add_lines(passed, "kernels.py", [1, 7])
    changed = {"kernels.py": lines_of([1, 2, 4, 7]), "script.py": lines_of([1])}
    plan = SimpleNamespace(reasons={}, evidence=None, change=SimpleNamespace(lines=changed))
    entries = [
        Entry(id=actor.name, decision="run", reason="", outcome=outcome)
        for actor, outcome in ((stopped, "needs-gpu"), (passed, "passed"))
    ]
    coverage = Coverage(uncovered={"kernels.py": [4], "script.py": [1]})
    assert {e.location: e.checked for e in Reach(plan, footprints).reached(entries, coverage)} == {
        f"kernels.py:{line}": line in (1, 7) for line in (1, 2, 4, 7)
    }
