import pytest

from c4 import Diagnosis, Failure, Operation, Rank, describe_stall, diagnose
from c4.recovery import decide

NODES = {0: "a", 1: "a", 2: "b", 3: "b"}
CALL = Operation("all_reduce", "0", tuple(NODES), 0)


def job(odd, ranks=(3,)):
    return {rank: odd if rank in ranks else Rank("waiting", (CALL,), CALL) for rank in NODES}


@pytest.mark.parametrize(
    "diagnosis",
    [
        diagnose(job(Rank("crashed"))),
        diagnose(job(Rank("crashed", failure=Failure("was ended by signal 9")), (2, 3))),
        describe_stall(job(Rank("running", stack=("job.py:1 in main",))), 600),
        Diagnosis("slow", (2,), None, ""),
    ],
)
def test_the_culprits_node_is_replaced_by_the_first_spare(diagnosis):
    decision = decide(diagnosis, NODES, ["c", "d"])
    assert (decision.replaced, decision.message) == ({"b": "c"}, "Restarted with c in place of b.")


@pytest.mark.parametrize(
    "odd",
    [
        Rank("finished"),
        Rank("crashed", failure=Failure("raised", "job.py:1", ("job.py:1 in main",))),
        Rank("waiting", (other := Operation("barrier", "0", tuple(NODES), 0),), other),
    ],
)
def test_no_spare_is_spent_on_a_fault_in_the_code(odd):
    decision = decide(diagnose(job(odd)), NODES, ["c"])
    assert not decision.replaced
    assert "the fault is in the code" in decision.message


@pytest.mark.parametrize(("ranks", "reason"), [((0, 3), "too few spares"), ((), "no node")])
def test_a_job_is_not_restarted_on_a_node_that_may_be_faulty(ranks, reason):
    decision = decide(Diagnosis("slow", ranks, None, ""), NODES, ["c"])
    assert not decision.replaced
    assert reason in decision.message
