"""Times operations on a topology whose links can slow down and fail."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

from cluster_model.fabric._calls import Call, Choice, Request, requests
from cluster_model.fabric._latency import NCCL_PROTOCOLS, Protocol, Timing, fastest
from cluster_model.fabric._network import Ecmp, Link, Network
from cluster_model.fabric._plans import SCHEDULED, Plan, direct, scheduled
from forestcoll import Topology

if TYPE_CHECKING:
    from cluster_model.fabric._routing import Router
    from cluster_model.fabric._running import Step

_BYTES_PER_GB = 1e9


class Run(NamedTuple):
    ends: list[list[float]]  # for each job, the second at which each of its steps ends
    carried: Mapping[Link, float]  # bytes

    @property
    def seconds(self) -> float:
        return max((job[-1] for job in self.ends if job), default=0)


class Fabric:
    """Each operation, group and root is planned once, until a link changes."""

    def __init__(
        self, topology: Topology, *, protocols: Sequence[Protocol] = NCCL_PROTOCOLS
    ) -> None:
        self._protocols = protocols
        self._wiring = self._network = Network(topology)
        self._slowdowns: dict[Link, float] = {}
        self._plans: dict[Request, Plan] = {}
        self._alone: dict[Plan, float] = {}  # seconds on the wire for each GB

    def seconds(
        self,
        operation: str,
        gpus: Sequence[int],
        size: float,
        root: int | None = None,
        algorithm: Choice = "forestcoll",
    ) -> float:
        """Return the simulated time of a `Call` that has the network to itself."""
        return self.timing(Call(operation, gpus, size, root, algorithm)).seconds

    def timing(self, call: Call) -> Timing:
        """As `seconds`, with latency and transfer apart. Raises `Unreachable` if cut off."""
        plans, gigabytes = self._options(call)
        return min((self._timed(plan, gigabytes) for plan in plans), key=sum, default=Timing(0, 0))

    def run(self, jobs: Sequence[Sequence[Call | float]], *, ecmp: Ecmp | None = None) -> Run:
        """Start all jobs at once. Each makes its calls in turn; a number is seconds of computing.

        One C4P controller routes all of them, unless `ecmp` is given.
        """
        from cluster_model.fabric._running import run_together

        steps = [[self._chosen(step) for step in job] for job in jobs]
        ends, carried = run_together(self._router(ecmp), self._protocols, steps)
        return Run(ends, {link: total * _BYTES_PER_GB for link, total in carried.items()})

    def slow_link(self, a: Hashable, b: Hashable, factor: float) -> None:
        """Make the link between two nodes `factor` times slower than it was built, both ways.

        `math.inf` cuts it and 1 repairs it. Every schedule is then generated anew.
        """
        if not (links := self._wiring.rates.keys() & {(a, b), (b, a)}):
            near = [far for source, far in self._wiring.rates if source == a]
            known = f"it has links to {near[:8]}" if near else "there is no such node"
            raise ValueError(f"no link joins {a!r} to {b!r}: {known}")
        self._slow(links, factor)

    def slow_nic(self, gpu: int, factor: float) -> None:
        """As `slow_link`, for the GPU's NIC or, where there is no network, all of its links."""
        self._slow(self._wiring.nic_links(self.name_of(gpu)), factor)

    def name_of(self, gpu: int) -> Hashable:
        compute = self._wiring.topology.compute
        if not 0 <= gpu < len(compute):
            raise ValueError(f"there is no GPU {gpu}: the topology has {len(compute)}")
        return compute[gpu]

    def _slow(self, links: Iterable[Link], factor: float) -> None:
        if not factor >= 1:
            raise ValueError(f"a link can be 1 or more times slower, not {factor}")
        for a, b in links:
            self._slowdowns[a, b] = self._slowdowns[b, a] = factor
        built = self._wiring.topology
        rates = [
            # Awkward fractions would only multiply the trees.
            (*link, rate / Fraction(slowdown).limit_denominator(100))
            for link, rate in built.links.items()
            if (slowdown := self._slowdowns.get(link, 1)) < math.inf
        ]
        self._network = Network(Topology(built.compute, built.switches, rates))
        self._plans, self._alone = {}, {}

    def _options(self, call: Call) -> tuple[list[Plan], float]:
        """No plan for a group of one, where nothing moves."""
        options, size = requests(call)
        for request in options:
            if request not in self._plans:
                operation, group, root, algorithm = request
                gpus = [self.name_of(index) for index in sorted(group)]
                hub = None if root is None else self.name_of(root)
                if len(gpus) == 1:
                    return [], 0
                self._plans[request] = (
                    scheduled(self._network, operation, gpus, hub, algorithm)
                    if operation in SCHEDULED
                    else direct(self._network, operation, gpus, hub)
                )
        return [self._plans[request] for request in options], size / _BYTES_PER_GB

    def _timed(self, plan: Plan, gigabytes: float) -> Timing:
        if plan.optimum:
            self._alone[plan] = 1 / plan.optimum
        elif plan not in self._alone:
            router = self._router(None)
            self._alone[plan] = router.seconds(router.stages([[plan]])[0][plan])
        return fastest(self._protocols, plan.hops, gigabytes * self._alone[plan])

    def _router(self, ecmp: Ecmp | None) -> Router:
        # Imported late: ForestColl's own paths need no numpy.
        from cluster_model.fabric._routing import Router

        return Router(self._wiring, self._network, ecmp)

    def _chosen(self, step: Call | float) -> Step:
        if not isinstance(step, Call):
            if not 0 <= step < math.inf:
                raise ValueError(f"a job cannot compute for {step} seconds")
            return None, step
        plans, gigabytes = self._options(step)
        if len(plans) > 1:
            plans.sort(key=lambda plan: self._timed(plan, gigabytes).seconds)
        return next(iter(plans), None), gigabytes
