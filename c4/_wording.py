"""The phrases that diagnoses are made of."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from itertools import groupby

from c4._records import Operation, Rank

_LONGEST_LIST = 80
_MOST_CLAUSES = 8


def ranks(numbers: Iterable[int]) -> str:
    """As in "rank 3" or "ranks 0, 1 and 4-7". They are counted if that takes more than a line."""
    ordered = sorted(set(numbers))
    parts: list[str] = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [str(number) for _, number in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 3 else run
    text = f"{'rank' if len(ordered) == 1 else 'ranks'} {listed(parts)}"
    if len(text) > _LONGEST_LIST:
        return f"{len(ordered):,} ranks from rank {ordered[0]} up"
    return text


@lru_cache(maxsize=64)  # each member of a large group gives the whole list
def members(numbers: tuple[int, ...]) -> str:
    """In their order, where the list is short."""
    text = str(list(numbers))
    return text if len(text) <= _LONGEST_LIST else ranks(numbers)


def listed(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def at(location: str | None) -> str:
    return f" at {location}" if location else ""


def call(operation: Operation, *, arguments: bool = False) -> str:
    text = operation.name
    if arguments and operation.arguments:
        text += f"({operation.arguments})"
    if operation.is_transfer:
        sender, receiver = operation.members
        text += f" to rank {receiver}" if operation.name == "send" else f" from rank {sender}"
    text += " on gloo" * (operation.backend == "gloo") + at(operation.location)
    return f"{text} (called from {operation.caller})" if operation.caller else text


def clauses(doings: Mapping[int, str], one: str = "", many: str = "") -> list[str]:
    """A clause for each set of ranks that did the same, with the verb for `one` or `many`."""
    alike = defaultdict(list)
    for rank, doing in sorted(doings.items()):
        alike[doing].append(rank)
    said, sets = [], list(alike.items())
    for doing, them in sets[:_MOST_CLAUSES]:
        words = (one, doing) if len(them) == 1 else (many, re.sub("^was ", "were ", doing))
        said.append(" ".join(filter(None, [ranks(them), *words])))
    others = [rank for _, them in sets[_MOST_CLAUSES:] for rank in them]
    return [*said, f"so on for {ranks(others)}"] if others else said


def cycle(calls: Mapping[int, str]) -> str:
    who = "waits for itself" if len(calls) == 1 else "wait for each other"
    return sentence(f"{ranks(calls)} {who}: {listed(clauses(calls, 'waits in', 'wait in'))}")


def where(waiting: Collection[int]) -> str:
    return f"where {ranks(waiting)} {'waits' if len(waiting) == 1 else 'wait'}"


def waits(awaited: Mapping[int, Operation]) -> str:
    return listed(clauses({r: call(op) for r, op in awaited.items()}, "waits in", "wait in"))


def doing(rank: Rank) -> str:
    if rank.awaited:
        return f"waiting in {call(rank.awaited, arguments=True)}"
    if rank.failure:
        return rank.failure.description + at(rank.failure.location)
    return rank.state + at(rank.location)


def sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:].removesuffix('.')}."
