"""Assigns tests to shards of equal predicted time. The same work always gives the same split."""

import heapq
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fastci_action.evidence.model import Case, Recording
from fastci_action.shards.model import MOST_SHARDS, Shard, Share, Split

UNKNOWN_SECONDS = 1.0
_TOLERANCE = 1.05
_FINEST_CUT = 32  # pieces in one shard's time

Piece = tuple[float, list[str]]  # seconds, and tests that stay together


@dataclass(frozen=True)
class Work:
    cases: Sequence[Case]  # that would run or be pruned, in pytest's order
    recordings: Mapping[str, Recording]
    order_bound: Container[str] = ()
    stand_ins: Mapping[str, str] = field(default_factory=dict)
    reduced_seconds: Mapping[str, float] = field(default_factory=dict)  # if pruned or reduced

    def seconds(self, test: str) -> float:
        recording = self.recordings.get(test)
        full = recording.seconds if recording and recording.outcome else UNKNOWN_SECONDS
        return self.reduced_seconds.get(test, full)


def shards_needed(work: Work, most: int, seconds: float) -> int:
    """The fewest that take about `seconds` each. If no test has been timed, the most."""
    most = min(most, MOST_SHARDS, sum(map(len, _blocks(work)))) or 1
    if not any(recording.outcome for recording in work.recordings.values()):
        return most
    lengths = [work.seconds(case.id) for case in work.cases]
    # No shard can end before the longest test.
    return min(most, math.ceil(sum(lengths) / max([seconds, *lengths, 1e-3]))) or 1


def share_of(work: Work, shard: Shard | Share) -> Share:
    """A share that was planned stays as it is."""
    return shard if isinstance(shard, Share) else Share(shard.number, split(work, shard.count))


def split(work: Work, count: int) -> Split:
    """Files stay whole if that evens out, since their tests share fixtures and often an order."""
    blocks = _blocks(work)
    lengths = [seconds for block in blocks for seconds, _ in block]
    fair = sum(lengths) / count
    best, limit = _deal(_cut(blocks, math.inf), count), fair
    while max(best.seconds) > _TOLERANCE * max([fair, *lengths]) and limit * _FINEST_CUT >= fair:
        finer, limit = _deal(_cut(blocks, limit), count), limit / 2
        best = min(best, finer, key=lambda each: max(each.seconds))
    return best


def _blocks(work: Work) -> list[list[Piece]]:
    """By file or costly fixture. A piece is a test with those it stands in for, or bound tests."""
    pieces: dict[str, list[Case]] = defaultdict(list)
    for case in work.cases:
        leader = work.stand_ins.get(case.id, case.id)
        pieces["" if leader in work.order_bound else leader].append(case)
    blocks = defaultdict(list)
    for cases in pieces.values():
        tests, recording = [case.id for case in cases], work.recordings.get(cases[0].id)
        name = (recording and recording.costly_fixture) or cases[0].path
        blocks[name].append((sum(map(work.seconds, tests)), tests))
    return [blocks[name] for name in sorted(blocks)]


def _cut(blocks: Iterable[Sequence[Piece]], limit: float) -> Iterator[Piece]:
    """Into runs of neighbours."""
    for block in blocks:
        length, run = 0.0, list[str]()
        for seconds, tests in block:
            if run and length + seconds > limit:
                yield length, run
                length, run = 0.0, []
            length += seconds
            run += tests
        yield length, run


def _deal(pieces: Iterable[Piece], count: int) -> Split:
    """The longest first, each to the shard that has least."""
    loads, shards = [(0.0, number) for number in range(1, count + 1)], dict[str, int]()
    for seconds, tests in sorted(pieces, key=lambda piece: -piece[0]):
        load, number = loads[0]
        heapq.heapreplace(loads, (load + seconds, number))
        shards.update(dict.fromkeys(tests, number))
    return Split(
        seconds=tuple(load for load, _ in sorted(loads, key=lambda e: e[1])), shards=shards
    )
