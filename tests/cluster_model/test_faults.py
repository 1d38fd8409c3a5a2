import ast
import json
import re
from pathlib import Path

JOB = "faults public_bugs"


def marked(scenario):
    files = [Path(__file__).parent / "jobs" / f"{name}.py" for name in JOB.split()]
    (file,) = [each for each in files if f"def {scenario}(" in each.read_text()]
    source = file.read_text()
    (node,) = [node for node in ast.parse(source).body if getattr(node, "name", "") == scenario]
    for number in range(node.lineno, node.end_lineno + 1):
        if mark := re.search(r"# (\w+) (\[.*\])$", source.splitlines()[number - 1]):
            location = None if number == node.lineno else f"{file.name}:{number}"
            return mark[1], tuple(json.loads(mark[2])), location
    raise LookupError(f"{scenario} has no marked line")


def test_the_culprits_and_the_line_are_named(job, scenario):
    found = [(d.kind, d.ranks, d.location) for d in job.diagnoses(scenario)]
    assert found == [marked(scenario)], job.error(scenario)


def test_a_blocked_rank_gets_the_diagnosis_as_an_exception(job):
    (diagnosis,) = job.diagnoses("nobody_sends")
    assert f"DistBackendError: Simulated NCCL: {diagnosis.message}" in job.error("nobody_sends")


def test_a_crash_gives_its_cause(job):
    (raised,) = job.diagnoses("a_rank_raises_and_cleans_up")
    (killed,) = job.diagnoses("a_rank_is_killed_while_another_computes")
    assert raised.message.startswith("Rank 1 raised ValueError (bad batch) at faults.py:")
    assert killed.message == "Rank 1 was ended by signal 9 (Killed), which stopped the job."


def test_each_cohort_has_its_stack(job):
    (diagnosis,) = job.diagnoses("a_rank_raises_before_the_others_arrive")
    raised, waiting = diagnosis.cohorts
    assert (raised.ranks, waiting.ranks, waiting.waits_for) == ((1,), (0, 2), (1,))
    assert raised.stack[-1] == f"{diagnosis.location} in a_rank_raises_before_the_others_arrive"
    assert waiting.stack[0].startswith("scenarios.py:")
    assert re.fullmatch(r"torch/distributed/distributed_c10d.py:\d+ in barrier", waiting.stack[-1])
