"""Guess in bulk, verify with one sweep, and learn from the cuts that a wrong guess violates.

Switch removal and tree packing are both sequences of steps that must keep the state feasible.
Proving each step by maximum flows is what makes the published method slow. Here a step only
respects the few cuts that are known to matter. Guesses affect time and depth, never throughput.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeVar

from forestcoll._flow import Cut, Inflow, capacity_into, violated_cuts

Step = TypeVar("Step")


@dataclass
class State:
    """What is left to allocate, in whole trees, and the slack of each known cut."""

    # The same arcs from both ends. An arc with no room is absent.
    inflow: list[dict[int, int]]
    outflow: list[dict[int, int]]
    supply: list[int]
    # For each node, a bit mask of the known cuts that hold it; bit i is the cut of `slack[i]`.
    membership: list[int]
    slack: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, inflow: Inflow, supply: Sequence[int]) -> State:
        outflow: list[dict[int, int]] = [{} for _ in inflow]
        for target, arcs in enumerate(inflow):
            for source, room in arcs.items():
                outflow[source][target] = room
        return cls([dict(arcs) for arcs in inflow], outflow, list(supply), [0] * len(inflow))

    def copy(self) -> State:
        return State(
            [dict(arcs) for arcs in self.inflow],
            [dict(arcs) for arcs in self.outflow],
            list(self.supply),
            list(self.membership),
            list(self.slack),
        )

    def add(self, source: int, target: int, amount: int) -> None:
        """Change an arc's room. The caller accounts for the slack."""
        if room := self.outflow[source].get(target, 0) + amount:
            self.outflow[source][target] = self.inflow[target][source] = room
        else:
            del self.outflow[source][target], self.inflow[target][source]

    def isolate(self, node: int) -> None:
        for source, room in list(self.inflow[node].items()):
            self.add(source, node, -room)
        for target, room in list(self.outflow[node].items()):
            self.add(node, target, -room)

    def learn(self, cuts: Iterable[Cut]) -> None:
        for cut in cuts:
            outside = sum(own for gpu, own in enumerate(self.supply) if gpu not in cut)
            for node in cut:
                self.membership[node] |= 1 << len(self.slack)
            self.slack.append(capacity_into(self.inflow, cut) - outside)


def bits(mask: int) -> Iterator[int]:
    while mask:
        highest = mask.bit_length() - 1
        yield highest
        mask ^= 1 << highest


def search(
    state: State,
    guess: Callable[[State], Iterator[Step]],
    finished: Callable[[State], bool],
    likely: Sequence[Cut] = (),
    rehearse: Callable[[State], None] | None = None,
) -> tuple[list[Step], State]:
    """Take steps from a feasible state until it is `finished`; return them and the final state.

    `guess` applies each step to the state before it yields it, and keeps the slack of every known
    cut at 0 or more, so a run that fails always teaches a new cut. Runs double in length after a
    success and halve after a failure. When not even one step succeeds, `rehearse` teaches the state
    the cuts that its next step needs; without it, `guess` must never be stuck in a feasible state.
    The `likely` cuts are learnt at the first failure, since each known cut slows every step.
    """
    steps: list[Step] = []
    allowance = None
    while not finished(state):
        trial = state.copy()
        run = list(islice(guess(trial), allowance))
        cuts = violated_cuts(trial.inflow, trial.supply)
        if run and not cuts:
            state = trial
            steps += run
            allowance = 2 * len(run)
            continue
        assert cuts or rehearse, "a guess is stuck in a feasible state"
        state.learn(dict.fromkeys([*cuts, *likely]))
        likely = ()
        if rehearse and len(run) <= 1:
            rehearse(state)
        allowance = max(1, len(run) // 2)
    return steps, state
