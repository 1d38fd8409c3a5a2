"""All that the training checks saw of one test, and the part of it that fits in the evidence."""

import math
import struct
import zlib
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, zip_longest
from pathlib import Path

from msgspec.structs import replace

import cluster_model
from cluster_model import Collective, Finding, Sample
from fastci_action.evidence.training import (
    Change,
    Job,
    Known,
    Line,
    Parameter,
    Sketch,
    Step,
    Training,
)

_MOST_JOBS, _MOST_PARAMETERS, _MOST_DETAILS, _DETAILED_STEPS = 16, 2400, 800, 8
_SKETCH = struct.Struct("6d")  # the `Sketch` of the devices' csrc/sketch.h
_NONE = Sketch(0, (0,) * 4), 0
END = math.inf  # in place of a step's number

Values = dict[int, tuple[Sketch, int]]  # by parameter, with a hash of its bytes


@dataclass
class Course:
    """One job, with every parameter."""

    samples: Sequence[Sample]
    parameters: dict[int, Parameter] = field(default_factory=dict)
    weights: dict[float, Values] = field(default_factory=lambda: defaultdict(dict))  # before a step
    changes: dict[int, dict[int, Change]] = field(default_factory=lambda: defaultdict(dict))
    hashes: Counter[int] = field(default_factory=Counter)
    last_samples: dict[int, Sample] = field(default_factory=dict)  # of each step
    lines: dict[int, str | None] = field(default_factory=dict)  # that steps each parameter
    sees_end: bool = False
    alike_at_end: Counter[object] = field(default_factory=Counter)  # alive, by name and shape
    _numbers: dict[object, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.has_optimizer = any(each.moment == "step" for each in self.samples)
        for sample in self.samples:
            self._take(sample)
        self.weights = dict(sorted(self.weights.items()))

    def _take(self, sample: Sample) -> None:
        number = sample.step if self.has_optimizer else sample.passes
        counts = sample.moment == ("step" if self.has_optimizer else "backward")
        columns = zip_longest(*map(_sketches, sample.sketches), fillvalue=_NONE)
        for key, (before, *rest) in zip(self._keys(sample), columns, strict=True):
            if not before[1] or (sample.moment == "end" and key not in self._numbers):
                continue
            index = self._numbers.setdefault(key, len(self._numbers))
            if index not in self.parameters:
                self.parameters[index] = Parameter(key[0], key[1], _rounded(before[0]))
            if sample.moment == "end":
                self.weights[END][index], self.sees_end = before, True
                continue
            self.weights[number].setdefault(index, before)
            if counts:
                (gradient, digest), (after, after_digest) = rest[0], (*rest[1:], before)[0]
                lanes = tuple(map(float.__sub__, after.projections, before[0].projections))
                update = Sketch(math.hypot(*lanes), lanes)
                self.changes[number][index] = Change(gradient, update, before[0].norm, digest)
                self.hashes[number] += digest + 3 * after_digest if gradient.norm else 0
                self.lines[index] = sample.location
                if self.has_optimizer:
                    self.weights[END][index] = after, after_digest
        if counts:
            self.last_samples[number] = sample
        if sample.moment == "end":
            self.alike_at_end = self._seen

    def seen_at_end(self, index: int) -> int:
        """How many like this parameter. Ranks free a finished model at different times."""
        return self.alike_at_end[self.parameters[index].name, self.parameters[index].shape]

    def _keys(self, sample: Sample) -> Iterator[tuple[str, tuple[int, ...], int, bool]]:
        """Layers side by side may have the same name and shape, in two optimisers too."""
        is_first = sample.moment == "step" and sample.step not in self.last_samples
        if is_first or sample.moment != "step":
            self._seen: Counter[object] = Counter()
        for name, shape in zip(sample.names, sample.shapes, strict=True):
            self._seen[name, shape] += 1
            yield name, shape, self._seen[name, shape], not name and sample.moment == "backward"


class Observation:
    def __init__(self, events: Iterable[cluster_model.Event] = (), root: Path = Path()) -> None:
        self.root = root
        self.findings: list[Finding] = []
        self.collectives: list[Collective] = []
        self.accepted: set[str] = set()  # kinds, by the test's marker
        self._samples: dict[str, list[Sample]] = defaultdict(list)
        self._lines: dict[str | None, Line] = {}
        for event in events:
            if isinstance(event, Sample):
                self._samples[event.process].append(event)
            elif isinstance(event, Finding):
                self.findings.append(event)
            elif isinstance(event, Collective):
                self.collectives.append(event)
            elif isinstance(event, cluster_model.Accept):
                self.accepted.update(event.kinds)

    def __bool__(self) -> bool:
        return bool(self._samples or self.findings)

    @property
    def problem(self) -> str:
        """Why a rank could not be watched to its end."""
        return max((each[-1].problem for each in self._samples.values()), default="")

    def line(self, location: str | None) -> Line:
        if location not in self._lines:
            text = cluster_model.source_line(self.root, location).partition("#")[0].strip()
            path = (location or "").rpartition(":")[0]
            self._lines[location] = f"{path}:{zlib.crc32(text.encode(errors='replace')):x}"
        return self._lines[location]

    @cached_property
    def courses(self) -> list[Course]:
        """In the order of `whole.jobs`."""
        ordinals: Counter[int] = Counter()
        self._ordinals = {}
        for process, samples in self._samples.items():
            has_steps = any(each.moment != "end" for each in samples)
            self._ordinals[process] = ordinals[samples[0].rank] if has_steps else -1
            ordinals[samples[0].rank] += has_steps
        order = sorted(
            self._samples, key=lambda p: (self._ordinals[p] % (1 << 30), self._samples[p][0].rank)
        )
        return [Course(self._samples[process]) for process in order]

    @cached_property
    def whole(self) -> Training:
        traffic: dict[Line, tuple[int, int]] = {}
        for each in self.collectives:
            count, size = traffic.get(line := self.line(each.location), (0, 0))
            traffic[line] = count + 1, size + each.bytes
        faults = [
            Known(each.diagnosis.kind, self.line(each.diagnosis.location), each.extent)
            for each in self.findings
        ]
        return Training([*map(self._job, self.courses)], [], faults, traffic)

    def kept(self, peak_bytes: int) -> bytes:
        """For the evidence. Its size has a bound, whatever the numbers of steps and parameters."""
        if not self or self.problem:
            return b""
        jobs = self.whole.jobs[:_MOST_JOBS]
        shares = sum(bool(job.steps) for job in jobs) or 1
        jobs = [_abridged(job, shares) for job in jobs]
        copies = _copies(self.courses, jobs)
        return replace(self.whole, jobs=jobs, copies=copies, peak_bytes=peak_bytes).packed()

    def _job(self, course: Course) -> Job:
        times = [each.at for each in self.collectives]
        moved = [0, *accumulate(each.bytes for each in self.collectives)]
        steps = []
        for number, sample in course.last_samples.items():
            changes = course.changes[number]
            active = [index for index, each in changes.items() if each.gradient.norm]
            total = Change(
                Sketch.of_all(changes[index].gradient for index in active),
                Sketch.of_all(changes[index].update for index in active),
                math.hypot(*(changes[index].weight for index in active)),
                0,
            )
            waits: Counter[Line] = Counter()
            for location, count in sample.waits.items():
                waits[self.line(location)] += count
            shapes = sorted(course.parameters[index].shape for index in active)
            collectives = bisect_right(times, sample.at)
            steps.append(
                Step(
                    number=number,
                    loss=sample.loss,
                    memory=sample.memory,
                    collectives=collectives,
                    moved_bytes=moved[collectives],
                    waits=dict(waits) if number <= cluster_model.EVERY_STEP_UP_TO else {},
                    layout=zlib.crc32(repr(shapes).encode()),
                    hash=course.hashes[number] % (1 << 60),
                    total=total.packed(),
                    details={index: each.packed() for index, each in changes.items()},
                    has_narrow_weights=sample.has_narrow_weights,
                )
            )
        first, last = course.samples[0], course.samples[-1]
        ordinal = self._ordinals[first.process]
        facts = first.rank, ordinal, len(last.gpus), last.digits
        return Job(*facts, course.parameters, steps, course.sees_end)


def _sketches(packed: bytes) -> Iterator[tuple[Sketch, int]]:
    for squares, *lanes, digest in _SKETCH.iter_unpack(packed):
        yield Sketch(math.sqrt(squares), tuple(lanes)), int(digest)


def _rounded(sketch: Sketch) -> int:
    """Another CPU may draw the same random numbers with another last bit."""
    return zlib.crc32(f"{sketch.norm:.4g} {sketch.projections[0]:.3g}".encode())


def _abridged(job: Job, shares: int) -> Job:
    """By a hash of the name, so that ranks keep the same ones."""

    def chosen(indices: Iterable[int], most: int) -> set[int]:
        keys = {n: zlib.crc32((job.parameters[n].name or str(n)).encode()) for n in indices}
        return set(sorted(keys, key=keys.__getitem__)[:most])

    listed = chosen(job.parameters, _MOST_PARAMETERS // shares)
    early = job.steps[:_DETAILED_STEPS]
    trained = listed.intersection(index for step in early for index in step.details)
    detailed = chosen(trained, _MOST_DETAILS // shares // (len(early) or 1))
    steps = [
        replace(step, details={n: step.details[n] for n in step.details if n in detailed})
        for step in early
    ]
    steps += [replace(step, details={}) for step in job.steps[_DETAILED_STEPS:]]
    return replace(job, parameters={n: job.parameters[n] for n in sorted(listed)}, steps=steps)


def _copies(courses: Sequence[Course], jobs: Sequence[Job]) -> list[list[tuple[int, int]]]:
    """Shards may start equal, and stay so while they are not trained."""
    alike = defaultdict(list)
    for place, (course, job) in enumerate(zip(courses, jobs, strict=False)):
        for index, parameter in job.parameters.items():
            history = [each[index][1] for each in course.weights.values() if index in each]
            if len(set(history)) > 1:
                alike[job.ordinal, parameter.shape, tuple(history)].append((place, index))
    return [each for each in alike.values() if len({place for place, _ in each}) > 1]
