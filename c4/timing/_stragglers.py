"""Ranks that compute more slowly than their peers."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import median, median_low

import numpy as np

from c4 import _wording as say
from c4._records import Diagnosis
from c4.timing._persistence import FEWEST_SAMPLES, lasting
from c4.timing._records import Fault, Suspect, Work

# Pipeline stages are never quite level, so they get more room than the ranks within one.
_OVERLOAD = 1.3

_Steps = dict[int, dict[int, float]]  # step -> rank -> seconds


def stragglers(work: Iterable[Work], stages: Mapping[int, int] | None = None) -> list[Fault]:
    """Slow GPUs, slowest first, and then overloaded stages. `stages` gives each rank's."""
    by_stage = _by_stage(work, stages or {})
    gpus = [fault for steps in by_stage.values() for fault in _slow_gpus(steps)]
    faults = sorted(gpus, key=lambda fault: -fault.slowdown)
    blamed = {rank for fault in faults for rank in fault.diagnosis.ranks}
    for stage, loads in _loads(by_stage).items():
        ranks = tuple(sorted({rank for times in by_stage[stage].values() for rank in times}))
        overloaded = len(loads) >= FEWEST_SAMPLES and np.quantile(loads, 0.2) > _OVERLOAD
        if overloaded and blamed.isdisjoint(ranks):
            faults.append(_overloaded(stage, ranks, median(loads)))
    return faults


def stage_loads(work: Iterable[Work], stages: Mapping[int, int]) -> dict[int, float]:
    """Each stage's usual time to compute a step, over that of the job's median rank."""
    return {stage: median(loads) for stage, loads in _loads(_by_stage(work, stages)).items()}


def _by_stage(work: Iterable[Work], stages: Mapping[int, int]) -> dict[int, _Steps]:
    split: dict[int, _Steps] = defaultdict(lambda: defaultdict(lambda: defaultdict(float)))
    for rank, step, seconds in work:
        if seconds > 0:
            split[stages.get(rank, 0)][step][rank] += seconds
    return {stage: dict(sorted(steps.items())) for stage, steps in sorted(split.items())}


def _loads(by_stage: dict[int, _Steps]) -> dict[int, list[float]]:
    everyone: dict[int, list[float]] = defaultdict(list)
    for steps in by_stage.values():
        for step, times in steps.items():
            everyone[step] += times.values()
    typical = {step: median(times) for step, times in everyone.items()}
    return {
        stage: [median(times.values()) / typical[step] for step, times in steps.items()]
        for stage, steps in by_stage.items()
    }


def _slow_gpus(steps: _Steps) -> list[Fault]:
    ratios = defaultdict(list)
    for times in steps.values():
        typical = median_low(times.values())  # of two ranks, the faster is the yardstick
        for rank, seconds in times.items():
            ratios[rank].append(seconds / typical)
    ranks, faults = sorted(ratios), []
    for index, excess in lasting([np.log(ratios[rank]) for rank in ranks]).items():
        rank, slowdown = ranks[index], math.exp(excess.log)
        message = (
            f"rank {rank} computes for {slowdown:.2f} times as long as its peers, which wait for "
            f"it, over the last {excess.window} steps; check its GPU, its host and its input"
        )
        faults.append(_fault(Suspect("gpu", (rank,)), slowdown, message))
    return faults


def _overloaded(stage: int, ranks: tuple[int, ...], slowdown: float) -> Fault:
    advice = (
        "its ranks are level with each other, so move layers off it rather than replace hardware"
        if len(ranks) > 1
        else "it has too many layers, or a slow GPU"
    )
    message = (
        f"pipeline stage {stage} ({say.ranks(ranks)}) computes for {slowdown:.2f} times as long "
        f"as the median rank; {advice}"
    )
    return _fault(Suspect("stage", ranks), slowdown, message)


def _fault(suspect: Suspect, slowdown: float, message: str) -> Fault:
    diagnosis = Diagnosis("slow", suspect.ranks, None, say.sentence(message))
    return Fault("non-communication slow", (suspect,), slowdown, diagnosis)
