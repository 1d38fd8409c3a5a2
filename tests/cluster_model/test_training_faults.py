import re
from pathlib import Path

from cluster_model import Finding

JOB = "training_faults"
SOURCE = (Path(__file__).parent / "jobs" / f"{JOB}.py").read_text()


def marked(name):
    start = SOURCE.index(f"def {name}(")
    body, first = SOURCE[start:].partition("\n\n\n")[0], SOURCE.count("\n", 0, start) + 1
    lines = enumerate(body.splitlines(), first)
    marks = ((re.search(r"# (race|uninitialised|lost-update)$", line), n) for n, line in lines)
    return [(mark[1], f"{JOB}.py:{number}") for mark, number in marks if mark]


def found(job, name):
    return [each.diagnosis for each in job.of(Finding, name) if not each.needs_base]


def test_the_marked_fault_is_found_and_no_other(job, scenario):
    assert job.error(scenario) is None
    assert [(each.kind, each.location) for each in found(job, scenario)] == marked(scenario)


def test_a_race_that_comes_round_again_names_both_lines(job):
    (race,) = found(job, "a_side_stream_does_not_wait_for_its_input")
    line = int(race.location.rpartition(":")[2])
    assert race.message.startswith(
        f"Rank 0 read a tensor in sum at {JOB}.py:{line}, while another stream may still have "
        f"been writing it at {JOB}.py:{line - 2}."
    )


def test_ranks_that_find_the_same_share_one_diagnosis(job):
    (race,) = found(job, "a_collective_is_waited_for_on_another_stream")
    assert race.ranks == (0, 1)
    assert "while a collective may still have been writing it" in race.message
