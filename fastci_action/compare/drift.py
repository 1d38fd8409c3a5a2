"""Finds copies of a parameter that the base kept equal across ranks, and that now differ."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from c4 import Diagnosis, name_ranks
from fastci_action.compare.matching import Pair
from fastci_action.compare.numerics import percent
from fastci_action.evidence.training import Training
from fastci_action.execute.observation import END

_ROUNDING = 1e-6


class _Parting(NamedTuple):
    moment: float  # the step before which they differ
    share: float
    pair: Pair
    parameter: int
    culprits: tuple[int, ...]
    last_step: int | None


def drift(base: Training, pairs: Mapping[int, Pair]) -> Diagnosis | None:
    copies = (
        [
            (pairs[job], pairs[job].parameters[n])
            for job, n in each
            if job in pairs and n in pairs[job].parameters
        ]
        for each in base.copies
    )
    partings = [found for each in copies if each and (found := next(_partings(each), None))]
    if not partings:
        return None
    first = min(partings, key=lambda each: (each.moment, -each.share))
    course, others = first.pair.course, len(partings) - 1
    step_line = course.last_samples[first.last_step or min(course.last_samples)].location
    location = course.lines.get(first.parameter, step_line)
    when = f"after step {first.last_step}" if first.last_step else "before the first step"
    message = (
        f"The copies of {first.pair.name_of(first.parameter)} on {name_ranks(first.culprits)} "
        f"differ{' from the others' * (len(first.culprits) == 1)} {when}, by about "
        f"{percent(first.share)}. The base keeps them equal"
        f"{f', and {others:,} more that differ now' * bool(others)}."
    )
    return Diagnosis("drift", first.culprits, location, message)


def _partings(copies: Sequence[tuple[Pair, int]]) -> Iterator[_Parting]:
    first, index = copies[0]
    # The last step may be followed by an exchange of weights, which only one side saw the end of.
    sees_same_end = all(pair.base.sees_end == pair.head.sees_end for pair, _ in copies)
    sees_same_end &= len({pair.course.seen_at_end(n) for pair, n in copies}) == 1
    last_step = None
    for moment in sorted(first.course.weights):
        values = [
            (pair.head.rank, *value)
            for pair, n in copies
            if (value := pair.course.weights.get(moment, {}).get(n))
        ]
        is_whole = len(values) == len(copies) and (moment != END or sees_same_end)
        is_aligned = (
            moment != END or len({max(pair.course.last_samples) for pair, _ in copies}) == 1
        )
        if is_whole and is_aligned:
            usual, count = Counter(digest for _, _, digest in values).most_common(1)[0]
            sketch = next(each for _, each, digest in values if digest == usual)
            size = max(each.norm for _, each, _ in values) or 1
            share = max(sketch.distance(each) for _, each, _ in values) / size
            if count < len(values) and share > _ROUNDING:
                has_majority = 2 * count > len(values)
                ranks = {rank for rank, _, digest in values if digest != usual or not has_majority}
                after = last_step and (last_step if moment == END else int(moment) - 1)
                yield _Parting(moment, share, first, index, tuple(sorted(ranks)), after)
        last_step = int(moment) if moment != END else last_step
