import json
import subprocess
import sys

from c4 import Cohort, Diagnosis
from fastci_action.report.diagnosis import describe

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from fastci_action.cli import main; sys.exit(main(sys.argv[1:]))"


def diagnose(folder, *options):
    command = [sys.executable, "-c", WITHOUT_TORCH, "diagnose", folder, *options]
    return subprocess.run(command, capture_output=True, text=True)


def write(folder, rank, title):
    entry = {"process_group": ["0", ""], "collective_seq_id": 1, "profiling_name": title}
    dump = {"version": "2.10", "pg_config": {}, "entries": [{**entry, "retired": True}]}
    (folder / f"rank_{rank}.json").write_text(json.dumps(dump))


def test_statuses_and_report_without_torch(tmp_path):
    (tmp_path / "rank_3.json").touch()
    unreadable = diagnose(tmp_path)
    assert unreadable.returncode == 2
    assert "rank_3.json: empty" in unreadable.stderr

    for rank in range(3):
        write(tmp_path, rank, "gloo:barrier")
    healthy = diagnose(tmp_path)
    assert healthy.returncode == 0
    assert "This rests on 3 of 4 ranks" in healthy.stdout
    assert healthy.stderr == "fastci: skipped rank_3.json: empty\n"

    write(tmp_path, 1, "gloo:\x1b[2J")
    faulty = diagnose(tmp_path, "--json", tmp_path / "found")
    assert faulty.returncode == 1
    assert faulty.stdout.startswith("mismatch: Rank 1 called [2J while")
    report = json.loads((tmp_path / "found").read_text())
    assert [(each["kind"], each["ranks"]) for each in report["diagnoses"]] == [("mismatch", [1])]
    assert (report["format"], report["missing_ranks"]) == (1, [3])


def test_the_stacks_of_a_large_job_are_cut_short():
    cohorts = [Cohort(tuple(range(20, 1020)), "waiting", ("a.py:1 in\nmain",))]
    cohorts += [Cohort((rank,), "running", ("b.py:2 in load",)) for rank in range(20)]
    lines = describe(Diagnosis("hang", (), "a.py:1", "Stuck.", tuple(cohorts))).splitlines()
    assert lines[:3] == [
        "hang at a.py:1: Stuck.",
        "  ranks 20-35 and 984 more: waiting",
        "    a.py:1 in main",
    ]
    assert lines[-1] == "  and 5 more, which --json lists"
