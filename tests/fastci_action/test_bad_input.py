import shutil
import sqlite3
import venv
from contextlib import closing

import pytest

pytestmark = pytest.mark.usefixtures("quick_pytest")


def assert_refused(ended, *words):
    assert ended.status == 2
    assert "Traceback" not in ended.output.partition("fastci: ")[0]
    assert "a fault in FastCI" not in ended.output
    for word in words:
        assert word in ended.output


def test_without_evidence_everything_runs_and_the_report_says_why(checkout, arithmetic):
    checkout.commit(arithmetic)
    ended = checkout.run()
    assert (ended.status, len(ended.decided("run"))) == (0, 2)
    assert "no evidence" in ended.comment
    assert "fastci record" in ended.comment
    assert ended.report["coverage"]["head_percent"] == 100


def test_evidence_for_other_arguments_is_named(checkout, arithmetic):
    checkout.record(arithmetic, "--", "-k", "double")
    assert "pytest -k double" in checkout.plan().report["notes"][0]


@pytest.mark.parametrize("ref", ["no-such-branch", "--output=x", ""])
def test_unknown_base(checkout, arithmetic, ref):
    checkout.commit(arithmetic)
    assert_refused(checkout.fastci("run", f"--base={ref}"), repr(ref), "fetch")


def test_base_without_common_history(checkout, arithmetic):
    checkout.commit(arithmetic)
    checkout.git("switch", "--orphan", "other")
    checkout.commit({"a.txt": "a"})
    assert_refused(checkout.run(), "--unshallow")


@pytest.mark.parametrize("command", [["record"], ["plan", "--base=main"], ["run", "--base=main"]])
def test_no_repository(checkout, command):
    shutil.rmtree(checkout.root / ".git")
    assert_refused(checkout.fastci(*command), "not in a git repository")


def test_no_pytest(checkout, arithmetic):
    checkout.commit(arithmetic)
    venv.create("../bare")
    assert_refused(checkout.run("--python", "../bare/bin/python"), "pip install pytest")
    assert_refused(checkout.run("--python", "../none/python"), "--python")


@pytest.mark.parametrize("broken", ["tests/test_bad.py", "conftest.py"])
def test_suite_that_does_not_collect(checkout, arithmetic, broken):
    checkout.commit({**arithmetic, broken: "import no_such_package"})
    assert_refused(checkout.fastci("record"), "no_such_package", "--collect-only")
    assert_refused(checkout.plan(), "no_such_package")
    ended = checkout.run()
    assert ended.status == 1
    assert "no_such_package" in ended.output
    assert "--collect-only" in ended.output


def test_no_tests(checkout):
    checkout.commit({"a.py": ""})
    assert_refused(checkout.fastci("record"), "finds no test")
    assert_refused(checkout.run(), "finds no test")


def test_argument_that_pytest_refuses(checkout, arithmetic):
    checkout.commit(arithmetic)
    assert_refused(checkout.fastci("record", "--", "--no-such-flag"), "--no-such-flag")


def test_file_that_does_not_parse_fails_the_run_if_a_test_imports_it(checkout, arithmetic):
    checkout.record(arithmetic)
    checkout.commit({"tool.py": "def broken(:"})
    assert checkout.run().status == 0
    checkout.commit({"lib/ops.py": "def broken(:"})
    ended = checkout.run()
    assert ended.status == 1
    assert "SyntaxError" in ended.comment


def foreign(file):
    file.unlink()
    with closing(sqlite3.connect(file)) as database:
        database.execute("CREATE TABLE mine (x)")


def newer(file):
    with closing(sqlite3.connect(file)) as database:
        database.execute("PRAGMA user_version = 99")


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.write_bytes(b"not a database" * 100),
        lambda file: file.write_bytes(file.read_bytes()[:9000]),
        foreign,
    ],
)
def test_unusable_store_runs_everything_and_is_kept(checkout, arithmetic, damage):
    checkout.record(arithmetic)
    file = checkout.root / ".fastci/evidence.sqlite"
    damage(file)
    content = file.read_bytes()
    file.with_suffix(".unusable").write_text("set aside earlier")
    ended = checkout.run()
    assert (ended.status, len(ended.decided("run"))) == (0, 2)
    assert "evidence.sqlite" in ended.comment
    assert checkout.fastci("record").status == 0
    assert file.with_suffix(".unusable").read_text() == "set aside earlier"
    assert file.with_suffix(".unusable-2").read_bytes() == content
    assert not checkout.plan().decided("run")


def test_a_later_format_runs_everything_and_is_left_alone(checkout, arithmetic):
    checkout.record(arithmetic)
    file = checkout.root / ".fastci/evidence.sqlite"
    newer(file)
    content = file.read_bytes()
    assert len(checkout.run().decided("run")) == 2
    ended = checkout.fastci("record")
    assert (ended.status, "has format 99" in ended.output) == (2, True), ended.output
    assert [each.read_bytes() for each in file.parent.glob("evidence*")] == [content]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ("gpu = 2", "Did you mean 'gpus'?"),
        ("Fail_Fast = true", "Did you mean 'fail-fast'?"),
        ("zzz = 1", "pytest-args"),
        ("cluster = 'on'", "cluster`. There are: auto, sim, off."),
        ("allow-failures = ['slow']", "There are: base, flaky."),
        ("prune = ", "line 2"),
        pytest.param("#" * (4 << 20), "4 MiB", id="huge"),
    ],
)
def test_bad_settings(checkout, settings, said):
    checkout.commit({"pyproject.toml": f"[tool.fastci]\n{settings}\n"})
    assert_refused(checkout.plan(), "pyproject.toml", said)


def test_odd_names_and_windows_line_ends(checkout):
    checkout.record(
        {
            "lïb [1]/m.py": b"def one():\r\n    return 1\r\n",
            "test_m.py": """\
                import runpy, pytest
                @pytest.mark.parametrize("name", ["a|b", "@user `x`", "é::[]"])
                def test_one(name):
                    assert runpy.run_path("lïb [1]/m.py")["one"]() == 1, "\\udcff"
                """,
        }
    )
    checkout.edit("lïb [1]/m.py", "return 1", "return 2")
    ended = checkout.run()
    assert [test["outcome"] for test in ended.report["tests"]] == ["failed"] * 3
    assert ended.report["coverage"]["patch_percent"] == 100
