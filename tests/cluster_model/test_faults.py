import ast
import json
import re
from pathlib import Path

from cluster_model import Fault

JOB = "faults public_bugs nccl_faults gloo_faults"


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
    assert not any("torch/" in frame for frame in waiting.stack)


def test_the_stacks_of_a_slip_are_those_where_the_ranks_parted(job):
    (found,) = job.diagnoses("a_stray_scalar_shows_only_where_a_sum_meets_a_maximum")
    stray, right = found.cohorts
    assert f"(called from {found.location}), which rank 1 did not" in found.message
    assert stray.stack[-2].startswith(f"{found.location} in ")
    assert right.stack[-2].endswith(" in log_metrics")


def test_a_deadlock_that_rests_on_a_rule_of_nccl_names_it(job):
    rules = {
        "a_ring_of_plain_calls_shares_one_stream": "share a stream",
        "a_batched_send_meets_a_plain_receive": "matches only one in a batch",
        "groups_are_first_used_in_opposite_orders": "first call of a group",
        "a_batch_of_two_ranks_is_the_first_use_of_a_group": "needs all of the group's ranks",
    }
    for scenario, words in rules.items():
        assert words in job.diagnoses(scenario)[0].message


def test_only_on_gloo_may_a_job_be_meant_to_survive_a_crash(job):
    survivable = {fault.session for fault in job.of(Fault) if fault.survivable}
    survivable -= {"a_receive_is_too_small_on_gloo"}  # gloo may abort before a rank has blocked
    assert survivable == {"a_rank_raises_on_gloo", "gloo_itself_gives_up_on_a_rank"}
