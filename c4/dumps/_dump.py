"""One rank's dump, reduced to how far the rank got in each process group."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

import msgspec

from c4._records import Stack
from c4.dumps._calls import Call, call_of, stack_of
from c4.dumps._recorder import Entry, Recording, Status, Unreadable

WORLD = "0"
_RETIRING_NS = 10**9  # gloo returns from a call before it retires the entry, so a dump can slip in

# gloo marks a failed operation just as one that succeeded, so either has merely "ended".
State = Literal["open", "ended", "completed"]
_Part = tuple[Entry, State, int]  # with its order


class Issued(msgspec.Struct, gc=False):
    call: Call
    state: State
    order: int  # shared by the transfers of one batch, which run together


@dataclass
class Progress:
    description: str = ""
    collectives: dict[int, Issued] = field(default_factory=dict)  # by number, which counts from 1
    transfers: list[Issued] = field(default_factory=list)  # the open ones
    passed: Counter[tuple[str, tuple[int, ...]]] = field(default_factory=Counter)  # the others
    issued: int = 0  # the number of the last collective that the host issued
    completed: int = 0  # and of the last that is known to have succeeded
    mixed: bool = False  # whether it has had transfers, which torch's counters also follow


@dataclass
class Dump:
    members: dict[str, tuple[int, ...]]
    groups: dict[str, Progress]  # those with an entry in the buffer
    counters: dict[str, Status]  # where it is known which group they belong to
    stacks: dict[int, Stack]  # by order: of each group's first open entry, and of the last entry
    whole: bool  # whether the buffer holds all that the rank ever issued
    gloo: bool
    recorded: bool  # whether it says anything of any operation
    latest_ns: int


def reduce(recording: Recording, root: str, written_ns: int) -> Dump:
    entries = _of_last_world(recording.entries)
    gloo = any(entry.profiling_name.startswith("gloo:") for entry in entries[-1:])
    counters = _counters(recording, {entry.process_group[0]: entry.pg_id for entry in entries})
    # With TORCH_INCLUDE_ONLY_ACTIVE, what has finished is left out, and only counters tell of it.
    only_active = not gloo and not any(entry.retired for entry in entries)
    parts = _states(entries)
    if gloo and written_ns - entries[-1].time_created_ns < _RETIRING_NS:
        parts = [(entry, "ended", order) for entry, _, order in parts]
    try:
        groups, stacks = _progress(parts, counters if only_active else {}, root)
    except (KeyError, TypeError) as error:
        raise Unreadable(f"a dump whose stack frames are damaged ({error!r})") from error
    statuses = recording.pg_status.values()
    idle = all(each.last_enqueued_collective == each.last_completed_collective for each in statuses)
    return Dump(
        members={name: _ranks(each.ranks) for name, each in recording.pg_config.items()},
        groups=groups,
        counters=counters,
        stacks=stacks,
        whole=_is_whole(recording),
        gloo=gloo,
        recorded=bool(entries or (statuses and idle)),
        latest_ns=entries[-1].time_created_ns if entries else 0,
    )


def _progress(
    parts: list[_Part], counters: dict[str, Status], root: str
) -> tuple[dict[str, Progress], dict[int, Stack]]:
    groups: dict[str, Progress] = defaultdict(Progress)
    fronts: dict[str, tuple[int, Entry]] = {}
    for entry, state, order in parts:
        name, description = entry.process_group
        group, number = groups[name], entry.collective_seq_id
        group.description, group.issued = description, number
        group.mixed |= entry.p2p_seq_id > 0
        if name in counters and _is_left_over(entry, counters[name]):
            state = "completed"
        if state == "open":
            fronts.setdefault(name, (order, entry))
        call = call_of(entry, root)
        if not entry.is_p2p:
            group.collectives[number] = Issued(call, state, order)
            group.completed = number if state == "completed" else group.completed
        elif state == "open":
            group.transfers.append(Issued(call, state, order))
        else:
            group.passed[call.name, call.ends] += 1
    for name, group in groups.items():
        if name in counters and not group.mixed:
            group.issued = max(group.issued, counters[name].last_enqueued_collective)
            group.completed = max(group.completed, counters[name].last_completed_collective)
    shown = [*fronts.values(), *((order, entry) for entry, _, order in parts[-1:])]
    return dict(groups), {order: stack_of(entry, root) for order, entry in shown}


def _of_last_world(entries: list[Entry]) -> list[Entry]:
    """After `destroy_process_group`, names and numbers start again, but `pg_id` goes on."""
    first = max((entry.pg_id for entry in entries if entry.process_group[0] == WORLD), default=0)
    return [entry for entry in entries if entry.pg_id >= first] if first else entries


@lru_cache(maxsize=64)  # each rank spells out the whole world
def _ranks(ranks: str | tuple[int, ...]) -> tuple[int, ...]:
    return msgspec.json.decode(ranks, type=tuple[int, ...]) if isinstance(ranks, str) else ranks


def _counters(recording: Recording, ids: dict[str, int]) -> dict[str, Status]:
    """Counters go by `pg_id`. Names and ids both rise as groups are made, so they may pair up."""
    names, statuses = list(recording.pg_config), recording.pg_status
    paired = {}
    if len(names) == len(statuses) and all(map(str.isdecimal, names)):
        paired = dict(zip(sorted(names, key=int), sorted(statuses), strict=True))
    known = paired if ids.items() <= paired.items() else {}
    return {name: statuses[i] for name, i in {WORLD: 0, **known, **ids}.items() if i in statuses}


def _states(entries: list[Entry]) -> list[_Part]:
    """The entries of a batch are never updated. A "coalesced" one after them speaks for all."""
    found: list[_Part] = []
    for order, entry in enumerate(entries):
        state = _state(entry)
        if not entry.profiling_name.endswith(":coalesced"):
            found.append((entry, state, order))
            continue
        batch = entry.pg_id, entry.collective_seq_id, entry.p2p_seq_id
        for index in reversed(range(len(found))):
            part = found[index][0]
            if (part.pg_id, part.collective_seq_id, part.p2p_seq_id) != batch:
                break
            if part.is_p2p == found[-1][0].is_p2p:
                found[index] = part, state, order
    return found


def _state(entry: Entry) -> State:
    if entry.state != "completed":
        return "ended" if entry.retired else "open"
    # An operation that is aborted after its time-out reads as completed.
    waited_ns = (entry.time_discovered_completed_ns or 0) - entry.time_created_ns
    return "ended" if 0 < entry.timeout_ms * 1_000_000 <= waited_ns else "completed"


def _is_left_over(entry: Entry, counters: Status) -> bool:
    """Whether it is part of a batch that finished, and whose "coalesced" entry is gone."""
    last = counters.last_completed_collective
    if entry.is_p2p:
        return entry.p2p_seq_id <= last != entry.collective_seq_id
    return not entry.p2p_seq_id and entry.collective_seq_id <= last


def _is_whole(recording: Recording) -> bool:
    entries = recording.entries
    every_group = recording.pg_status.keys() <= {entry.pg_id for entry in entries}
    return every_group and (not entries or entries[-1].record_id == len(entries) - 1)
