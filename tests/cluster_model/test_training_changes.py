"""The comparison of `fastci_action.compare`, on what real jobs showed."""

import math
import random
import re
import struct
from pathlib import Path

from cluster_model import Sample
from fastci_action.compare import Base
from fastci_action.evidence.model import Case
from fastci_action.evidence.training import Training
from fastci_action.execute.activity import Activity
from fastci_action.execute.events import Finished
from fastci_action.execute.results import Result

JOB = "training_changes"
JOBS = Path(__file__).parent / "jobs"
SOURCE = (JOBS / f"{JOB}.py").read_text()


def result_of(events):
    return Result(Finished("test", "passed", 1), Activity.of(events, root=JOBS), simulated=True)


def compared(job, scenario):
    base, head = (result_of(job.of(object, f"{scenario} {side}")) for side in ("base", "head"))
    recording = base.recording(Case("test", "", 0))
    return Base({"test": recording}, {}, ()).compare(head, is_reduced=False)


def mark_in(scenario):
    start = SOURCE.index(f"def {scenario}(")
    mark = re.compile(r"  # ([\w-]+)(?:: (.*))?$", re.MULTILINE).search(SOURCE, start)
    return mark[1], f"{JOB}.py:{SOURCE.count(chr(10), 0, mark.start()) + 1}", mark[2]


def test_the_comparison_says_what_is_marked(job, scenario):
    assert job.error(scenario) is None
    comparison, (kind, location, words) = compared(job, scenario), mark_in(scenario)
    found = [*comparison.new_faults, *comparison.changes]
    if not words:
        assert (comparison.numerics, found) == (kind, [])
        return
    assert (found[0].kind, found[0].location) == (kind, location), found
    assert words in found[0].message
    assert {each.kind for each in found} <= {kind, "numerics" if comparison.new_faults else kind}


def test_a_fault_that_the_base_has_is_known_although_its_line_was_edited(job):
    assert [each.kind for each in compared(job, "an_old_race_stays").known_faults] == ["race"]
    assert not compared(job, "only_the_last_layer_was_ever_trained").known_faults


def test_the_curve_has_both_sides_of_each_sampled_step(job):
    curve = compared(job, "a_late_step_goes_wrong").curve
    assert [point.step for point in curve] == [*range(1, 13), 16, 24, 32, 48]
    assert [point.loss[0] == point.loss[1] for point in curve] == [True] * 15 + [False]


def test_the_evidence_of_a_long_job_with_many_parameters_is_small(job):
    chance, like = random.Random(0), job.of(Sample, "a_late_step_goes_wrong base")[1]
    names = tuple(f"layers.{n // 10}.{chance.getrandbits(24):x}.weight" for n in range(1000))
    fields = {name: getattr(like, name) for name in like.__struct_fields__}

    def sketches():
        return struct.pack("6000d", *(chance.uniform(1, 1e9) for _ in range(6000)))

    samples = []
    for step in (*range(1, 13), *(n << k for k in range(3, 9) for n in (2, 3))):
        same = {"step": step, "names": names, "shapes": ((64, 64),) * 1000}
        same["sketches"] = sketches(), sketches(), sketches()
        samples += [Sample(**fields | same | {"rank": n, "process": str(n)}) for n in range(2)]
    packed = result_of(samples).recording(Case("test", "", 0)).training
    assert len(packed) < 100_000  # a reduced size has as much again
    kept = Training.unpacked(packed)
    assert (len(kept.copies), kept.jobs[1].steps[-1].number) == (1000, 768)
    assert math.isfinite(kept.jobs[1].steps[-1].loss)
