"""Allreduce as one linear programme: roots own unequal shards, and both halves run at once.

It divides each link between the halves so as to maximise the sum of the shards' rates. Each half
must balance at every switch and satisfy every cut. Cuts are added as sweeps find them violated.
"""

from collections.abc import Collection, Iterable, Sequence
from fractions import Fraction
from math import gcd
from typing import Any, NamedTuple

from forestcoll._flow import Arc, Cut, capacity_into, violated_cuts
from forestcoll._forest import Problem
from forestcoll._optimum import trim_switches
from forestcoll._topology import Link

MAX_GPUS, MAX_LINKS = 256, 2048
# A slight pull towards halving each link. Without it, solutions wander and need many more cuts.
_PULL = 1e-5
# The widest link, in the whole units to which a solution is rounded.
_GRID = 10**7


class Division(NamedTuple):
    """The reduction as out-trees of the transposed links, the broadcast, and each link's price."""

    halves: tuple[Problem, Problem]
    prices: dict[Link, Fraction]


def is_unbeatable(problem: Problem, algbw: Fraction) -> bool:
    """Whether a simple bound shows that no allreduce is faster, so that scipy need not be loaded.

    However the GPUs are divided into m parts, each byte must enter a part 2(m - 1) times. The
    parts tried are single GPUs, and then the sets that limit allgather.
    """
    count, rate = len(problem.gpus), algbw * problem.scale

    def is_bound(cuts: Iterable[Cut]) -> bool:
        parts, free = [], set(range(count))
        for cut in [*sorted(cuts, key=len), *(frozenset([gpu]) for gpu in range(count))]:
            if free.issuperset(gpus := [node for node in cut if node < count]):
                parts.append(cut)
                free.difference_update(gpus)
        return (
            sum(capacity_into(problem.inflow, part) for part in parts)
            <= 2 * (len(parts) - 1) * rate
        )

    if is_bound([]):
        return True
    # So little above the rate of allgather that only full cuts are violated.
    supply, scale = (2 * rate / count).as_integer_ratio()
    rooms = [{node: room * scale * count for node, room in arcs.items()} for arcs in problem.inflow]
    return is_bound(violated_cuts(rooms, [supply * count + 1] * count))


def divide(problem: Problem) -> Division | None:
    """Solve the programme. Only the problem's roots may own a shard."""
    programme = _Programme(problem)
    solution = programme.solve(_PULL)
    while solution.success and programme.add_violated_cuts(solution.x):
        solution = programme.solve(_PULL)
    if not solution.success or not (halves := programme.rounded(solution.x)):
        return None
    duals = programme.solve(0).ineqlin.marginals
    prices = {
        (problem.nodes[source], problem.nodes[target]): price
        for (source, target), dual in zip(programme.arcs, duals, strict=False)
        if (price := Fraction(-dual).limit_denominator(10_000))
    }
    return Division(halves, prices)


class _Programme:
    """Columns: a rate per GPU; per arc, each half's part and their shortfall; the rates' sum."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.arcs = [(near, far) for far, arcs in enumerate(problem.inflow) for near in arcs]
        self._rates = [problem.inflow[far][near] for near, far in self.arcs]
        self._widest, self._gpus, count = max(self._rates), len(problem.gpus), len(self.arcs)
        # For each half, the column of each arc, as that half's out-trees see it.
        self._halves = (
            {(far, near): at for at, (near, far) in enumerate(self.arcs, self._gpus)},
            {arc: at for at, arc in enumerate(self.arcs, self._gpus + count)},
        )
        columns = list(enumerate((rate / self._widest for rate in self._rates), self._gpus))
        self._rows: list[tuple[dict[int, int], float]] = [
            ({at: 1, at + count: 1}, rate) for at, rate in columns
        ]
        self._rows += [
            ({at + half: -1, at + 2 * count: -1}, -rate / 2)
            for at, rate in columns
            for half in (0, count)
        ]
        self._total = self._gpus + 3 * count
        self._rows.append((dict.fromkeys(range(self._gpus), 1) | {self._total: -1}, 0))
        self._known: set[tuple[int, Cut]] = set()
        for half, arcs in enumerate(self._halves):
            # What a switch sends, less what it gets.
            balance: list[dict[int, int]] = [{} for _ in problem.nodes]
            for (near, far), at in arcs.items():
                balance[near][at], balance[far][at] = 1, -1
            self._rows += [(row, 0) for row in balance[self._gpus :]]
            self._add(half, [frozenset([gpu]) for gpu in range(self._gpus)])

    def solve(self, pull: float) -> Any:
        from scipy.optimize import linprog
        from scipy.sparse import coo_array

        entries = [
            (value, row, at)
            for row, (terms, _) in enumerate(self._rows)
            for at, value in terms.items()
        ]
        values, rows, columns = zip(*entries, strict=True)
        problem, count = self._problem, len(self.arcs)
        # The stubs lack sparse matrices.
        return linprog(  # type: ignore[call-overload]
            [-1.0] * self._gpus + [0.0] * 2 * count + [pull / self._gpus] * count + [0.0],
            A_ub=coo_array((values, (rows, columns))),
            b_ub=[bound for _, bound in self._rows],
            bounds=[(0, None if gpu in problem.shards else 0) for gpu in problem.gpus]
            + [(0, None)] * (3 * count + 1),
            method="highs-ds",
            options={"primal_feasibility_tolerance": 1e-9, "dual_feasibility_tolerance": 1e-10},
        )

    def add_violated_cuts(self, values: Sequence[float]) -> bool:
        before, scale = len(self._rows), 1e12
        supply = [max(0, int(rate * scale * (1 - 1e-9))) for rate in values[: self._gpus]]
        for half, arcs in enumerate(self._halves):
            rooms = self._rooms({arc: round(values[at] * scale) for arc, at in arcs.items()})
            self._add(half, violated_cuts(rooms, supply))
        return len(self._rows) > before

    def rounded(self, values: Sequence[float]) -> tuple[Problem, Problem] | None:
        """Return each half's problem, in exact fractions and within the links.

        A vertex of the programme has a small denominator, unless the rates have many digits.
        """
        problem, count = self._problem, len(self.arcs)
        grid = self._widest // gcd(*self._rates)
        for value in values[: self._gpus + 2 * count]:
            if grid <= _GRID and abs(value * grid - round(value * grid)) > 1e-10 * grid:
                grid *= max(2, Fraction(value * grid).limit_denominator(1000).denominator)
        grid = min(grid, _GRID)
        units = [max(0, round(value * grid)) for value in values]
        for at, rate in enumerate(self._rates, self._gpus):
            room = rate * grid // self._widest
            units[at] = min(units[at], room)
            units[at + count] = min(units[at + count], room - units[at])
        owned = {gpu: own for gpu, own in zip(problem.gpus, units, strict=False) if own}
        shards = {gpu: Fraction(own, sum(owned.values())) for gpu, own in owned.items()}
        unit = Fraction(self._widest, grid * problem.scale)

        def half(arcs: dict[Arc, int]) -> Problem:
            rooms = self._rooms({arc: units[at] for arc, at in arcs.items()})
            trim_switches(rooms, self._gpus)
            links = {
                (problem.nodes[near], far): room * unit
                for far, into in zip(problem.nodes, rooms, strict=True)
                for near, room in into.items()
            }
            return Problem(problem.gpus, problem.switches, links, shards)

        halves = half(self._halves[0]), half(self._halves[1])
        return halves if shards and all(each.algbw for each in halves) else None

    def _rooms(self, amounts: dict[Arc, int]) -> list[dict[int, int]]:
        rooms: list[dict[int, int]] = [{} for _ in self._problem.nodes]
        for (near, far), amount in amounts.items():
            if amount > 0:
                rooms[far][near] = amount
        return rooms

    def _add(self, half: int, cuts: Collection[Cut]) -> None:
        for cut in cuts:
            if (half, cut) not in self._known:
                self._known.add((half, cut))
                arcs = self._halves[half].items()
                row = {at: -1 for (near, far), at in arcs if far in cut and near not in cut}
                row |= {gpu: -1 for gpu in cut if gpu < self._gpus}
                self._rows.append((row | {self._total: 1}, 0))
