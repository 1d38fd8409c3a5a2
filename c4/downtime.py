"""Replays a trace of faults against one job, and says where the job's time goes."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec

__all__ = ["Downtime", "Outage", "Response", "best_interval", "read_outages", "replay"]

_DAY = 86_400


class Outage(NamedTuple):
    """A healthy node fails, `seconds` into the trace."""

    seconds: float
    node: str
    cause: str = ""


@dataclass(frozen=True)
class Response:
    """How faults are met. All times are in seconds."""

    detection: float  # from the fault until somebody knows
    diagnosis: float  # to find the node and replace it
    restart: float
    checkpoint_interval: float  # of work, between two checkpoints
    checkpoint_cost: float = 0  # for which the job stands still

    def __post_init__(self) -> None:
        times = vars(self).values()
        if not (all(0 <= each < math.inf for each in times) and self.checkpoint_interval):
            raise ValueError(f"times must be finite, not negative, and the interval not 0: {self}")


@dataclass(frozen=True)
class Downtime:
    """Seconds, which add up to the length of the trace."""

    stops: int
    useful: float
    checkpoints: float
    detection: float
    diagnosis: float
    lost_work: float
    restart: float

    @property
    def error_overhead(self) -> float:
        """The share of all time that faults cost."""
        lost = self.detection + self.diagnosis + self.lost_work + self.restart
        return lost / (lost + self.useful + self.checkpoints)


def replay(faults: Iterable[float], seconds: float, response: Response) -> Downtime:
    """Runs a job for `seconds`, with a fault at each of the given times and spares without end.

    A fault that comes before the restart is handled with the one that stopped the job. One that
    comes during the restart stops it anew.
    """
    if not 0 < seconds < math.inf:
        raise ValueError(f"a trace must last for a time above 0, not {seconds}")
    spent = defaultdict(float, lost_work=0.0)
    now, stops = 0.0, 0
    cycle = response.checkpoint_interval + response.checkpoint_cost

    def spend(what: str, duration: float, until: float) -> None:
        nonlocal now
        duration = min(duration, until - now)
        spent[what] += duration
        now += duration

    for fault in [*sorted({each for each in faults if 0 <= each < seconds}), seconds]:
        if fault < now:
            continue
        spend("restart", response.restart if stops else 0, fault)
        saved = (fault - now) // cycle
        spend("useful", saved * response.checkpoint_interval, fault)
        spend("checkpoints", saved * response.checkpoint_cost, fault)
        spend("lost_work" if fault < seconds else "useful", math.inf, fault)
        spend("detection", response.detection, seconds)
        spend("diagnosis", response.diagnosis, seconds)
        stops += fault < seconds
    return Downtime(stops, **spent)


def best_interval(checkpoint_cost: float, seconds_between_faults: float) -> float:
    """Young's first-order optimum, at which checkpoints cost as much as lost work."""
    return math.sqrt(2 * checkpoint_cost * seconds_between_faults)


class _Event(msgspec.Struct):
    node_id: str
    event_time: float  # in days
    event_type: Literal["fault_start", "fault_end"]
    fault_type: dict[str, str] = {}


def read_outages(text: str) -> tuple[Sequence[Outage], float]:
    """The outages in a trace of InfiniteHBD's format, and its length in seconds.

    A fault on a node that is already down stops no job. Raises `ValueError` for another format.
    """
    events = sorted(msgspec.json.decode(text, type=list[_Event]), key=lambda each: each.event_time)
    down, outages = Counter[str](), []
    for event in events:
        node, starts = event.node_id, event.event_type == "fault_start"
        if starts and not down[node]:
            outages.append(Outage(event.event_time * _DAY, node, event.fault_type.get("Class", "")))
        down[node] = max(down[node] + (1 if starts else -1), 0)
    return outages, max((event.event_time for event in events), default=0) * _DAY
