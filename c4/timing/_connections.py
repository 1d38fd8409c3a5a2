"""Finds the connections that are broken or slow, and holds an inquiry into each."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from statistics import median, median_low

import numpy as np

from c4.timing._matrix import Cell, Inquiry
from c4.timing._persistence import Excess, lasting
from c4.timing._records import Fault, Probe, Transfer

_FEWEST_PROBES = 16


def broken_connections(
    stuck: Iterable[Transfer], ranks: Collection[int], probe: Probe | None
) -> list[Fault]:
    """Messages that arrived clear nobody, as they may have come before the break."""
    cells = dict.fromkeys(map(Cell.of, stuck))
    if probe:  # others stall behind the connection that broke
        cells = {c: None for c in cells if math.isinf(probe(c.sender, c.receiver, c.size).seconds)}
    faults, explained = [], set[Cell]()
    for cell in cells:
        if cell in explained:
            continue
        inquiry = Inquiry(cell)
        for other in cells:
            inquiry.add(other, bad=True)
        if probe:
            # Its way back tells a dead NIC from one that only fails to send or to receive.
            for pair in chain([(cell.receiver, cell.sender)], inquiry.pairs_to_probe(ranks)):
                sent = probe(*pair, cell.size)
                inquiry.add(Cell.of(sent), bad=math.isinf(sent.seconds))
        explained |= inquiry.explained()
        faults.append(inquiry.fault(math.inf))
    return faults


def slow_connections(
    transfers: Iterable[Transfer], ranks: Collection[int], probe: Probe | None
) -> list[Fault]:
    times = defaultdict(list)
    for sender, receiver, size, seconds, medium, links in transfers:
        if 0 < seconds < math.inf:
            times[sender, receiver, size, medium, links].append(math.log(seconds))
    logs = {Cell(*cell): each for cell, each in times.items()}
    usual = _usual(logs)
    delays = {cell: np.array(each) - usual[cell.size, cell.medium] for cell, each in logs.items()}
    cells = list(delays)
    slow = {cells[index]: excess for index, excess in lasting([*delays.values()]).items()}
    faults, explained = [], set[Cell]()
    for cell, excess in sorted(slow.items(), key=lambda item: (-item[1].window, -item[1].log)):
        if cell in explained:
            continue
        inquiry = Inquiry(cell)
        for other, delay in delays.items():
            inquiry.add(other, bad=_shares(excess, delay[-excess.window :].tolist()))
        if probe:
            for pair in inquiry.pairs_to_probe(ranks):
                sent = [probe(*pair, cell.size) for _ in range(max(excess.window, _FEWEST_PROBES))]
                delay = np.log([each.seconds for each in sent]) - usual[cell.size, cell.medium]
                inquiry.add(Cell.of(sent[0]), bad=_shares(excess, delay.tolist()))
        explained |= inquiry.explained()
        faults.append(inquiry.fault(math.exp(excess.log)))
    return faults


def _usual(logs: dict[Cell, list[float]]) -> dict[tuple[int, str], float]:
    alike = defaultdict(list)
    for cell, each in logs.items():
        alike[cell.size, cell.medium].append(median_low(each))
    return {kind: median_low(medians) for kind, medians in alike.items()}


def _shares(excess: Excess, delays: Sequence[float]) -> bool:
    """Whether the delays are nearer to the slow cell's than to none."""
    return median(delays) > excess.log / 2
