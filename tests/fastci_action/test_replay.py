import json
from xml.etree import ElementTree

from fastci_action.replay import measuring


def test_history_is_measured_and_resumed(checkout, arithmetic, monkeypatch):
    hidden = "import posix\ndef test_blind(): assert not posix.access('flag.md', 0)\n"
    first = checkout.commit({**arithmetic, "tests/test_blind.py": hidden})
    checkout.edit("lib/ops.py", "x * 2", "x + x")
    checkout.git("commit", "-am", "Add <b> & double")
    checkout.commit({"flag.md": "FastCI cannot see that a test looks for this"})
    command = [
        "replay",
        f"{first}..main",
        "--seed-faults=0",
        "--json=../r.json",
        "--chart=../r.svg",
    ]

    measure, measured = measuring.Bench.measure, []

    def interrupted_once(bench, step):
        measured.append(step.subject)
        if len(measured) == 2:
            raise KeyboardInterrupt
        return measure(bench, step)

    monkeypatch.setattr(measuring.Bench, "measure", interrupted_once)
    assert checkout.fastci(*command).status == 130
    assert checkout.git("status", "--short", "--branch") == "## main"
    ended = checkout.fastci(*command)
    assert (ended.status, measured) == (1, ["Add <b> & double", "Change", "Change"]), ended.output
    assert checkout.git("status", "--short", "--branch") == "## main"

    replay = json.loads((checkout.root.parent / "r.json").read_text())
    edit, flag = replay["commits"]
    assert (edit["breaks"], edit["lines_kept"], edit["lines_covered"]) == (False, 1, 1)
    assert (edit["seeded"]["breaks"], edit["seeded"]["missed"]) == (True, False)
    assert edit["seeded"]["failed_tests"] == ["tests/test_ops.py::test_double"]
    assert edit["seeded"]["fastci"]["first_failure_seconds"] is not None
    assert (flag["breaks"], flag["missed"], flag["seeded"]) == (True, True, None)
    assert flag["missed_tests"] == ["tests/test_blind.py::test_blind"]
    assert "Failures missed: 1 of 2" in ended.output
    chart = ElementTree.parse(checkout.root.parent / "r.svg").getroot()
    assert "Add <b> & double" in "".join(chart.itertext())


def test_a_failure_that_does_not_come_again_is_no_miss(checkout, arithmetic):
    second_run_fails = """\
        def test_flaky():
            with open("../runs", "a") as file:
                file.write(".")
                assert file.tell() != 2
        """
    checkout.commit({**arithmetic, "tests/test_flaky.py": second_run_fails})
    checkout.edit("lib/ops.py", "x * 2", "x + x")
    checkout.commit()
    ended = checkout.fastci("replay", "main~1..main")
    assert (ended.status, "flaky: tests/test_flaky.py::test_flaky" in ended.output) == (0, True)


def test_it_refuses_what_it_would_spoil_or_cannot_read(checkout, arithmetic):
    checkout.commit(arithmetic)
    for commits, said in ("main", "no range"), ("main..main", "no commit"), ("x..y", "cannot list"):
        ended = checkout.fastci("replay", commits)
        assert (ended.status, said in ended.output) == (2, True), ended.output
    checkout.edit("lib/ops.py", "-x", "0 - x")
    assert "commit or stash" in checkout.fastci("replay", "main..main").output
    assert "0 - x" in (checkout.root / "lib/ops.py").read_text()
