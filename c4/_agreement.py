"""Whether the ranks that meet in one operation ask for the same thing."""

from collections import Counter
from collections.abc import Hashable, Mapping

from c4._records import Operation


def disagreeing(meeting: Mapping[int, Operation]) -> tuple[int, ...]:
    """The ranks to blame if their operations, given by rank, do not fit together."""
    if any(op.connects for op in meeting.values()):
        return ()
    if all(op.is_transfer and op.backend == "gloo" for op in meeting.values()):
        size = {op.name: op.bytes for op in meeting.values()}  # a receive may have room to spare
        return tuple(sorted(meeting)) if 0 < size.get("recv", 0) < size.get("send", 0) else ()
    calls = {rank: (op.is_transfer or op.name, op.arguments) for rank, op in meeting.items()}
    if odd := minority(calls):
        return odd
    pairs = unequal_splits(meeting)
    involved = {rank for pair in pairs for rank in pair}
    return tuple(sorted(involved.intersection(*pairs) or involved))


def minority(values: Mapping[int, Hashable]) -> tuple[int, ...]:
    """The ranks whose value is not the commonest. A tie has no minority, so it gives them all."""
    counts = Counter(values.values()).most_common(2)
    if len(counts) < 2:
        return ()
    (commonest, most), (_, next_most) = counts
    return tuple(
        sorted(r for r, value in values.items() if value != commonest or most == next_most)
    )


def unequal_splits(meeting: Mapping[int, Operation]) -> dict[tuple[int, int], tuple[int, int]]:
    """(sender, receiver) -> (elements sent, elements expected), where the two differ."""
    splitting = {rank: op for rank, op in sorted(meeting.items()) if op.sent}
    index = {rank: op.members.index(rank) for rank, op in splitting.items()}
    return {
        (sender, receiver): (sent, expected)
        for sender, ours in splitting.items()
        for receiver, theirs in splitting.items()
        if (sent := ours.sent[index[receiver]]) != (expected := theirs.expected[index[sender]])
    }
