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
