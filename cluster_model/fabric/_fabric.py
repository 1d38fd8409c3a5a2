"""Times operations on a topology whose links can slow down and fail."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

from cluster_model.fabric._calls import Call, Choice, Request, requests
from cluster_model.fabric._latency import Latency, Timing
from cluster_model.fabric._network import Ecmp, Link, Network
from cluster_model.fabric._plans import SCHEDULED, Plan, direct, scheduled
from forestcoll import Topology

if TYPE_CHECKING:
    from cluster_model.fabric._routing import Router
    from cluster_model.fabric._running import Step

_BYTES_PER_GB = 1e9
_AS_GOOD = 1.01


class Run(NamedTuple):
    ends: list[list[float]]  # for each job, the second at which each of its steps ends
    busy: Mapping[Link, float]  # for each link outside the servers, seconds at its full rate
    east_west: float  # bytes that leave a server

    @property
    def seconds(self) -> float:
        return max((job[-1] for job in self.ends if job), default=0)


class Fabric:
    """Each operation, group and root is planned once, until a link changes."""

    def __init__(self, topology: Topology, *, latency: Latency | None = None) -> None:
        self._latency = latency or Latency()
        self._wiring = self._network = Network(topology)
        self._slowdowns: dict[Link, float] = {}
        self._plans: dict[Request, Plan | None] = {}
        self._alone: dict[Plan, float] = {}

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
        ends, carried = run_together(self._router(ecmp), steps)
        server, rates = self._network.server, self._network.rates
        outside = [(a, b) for a, b in carried if server[a] is None or server[a] != server[b]]
        leaving = sum(carried[link] for link in outside if server[link[0]] is not None)
        busy = {link: carried[link] / rates[link] for link in outside}
        return Run(ends, busy, leaving * _BYTES_PER_GB)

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

    @property
    def gpus_per_server(self) -> int:
        """Of the first server."""
        servers = [self._wiring.server[gpu] for gpu in self._wiring.topology.compute]
        return servers.count(servers[0])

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
        options, size = requests(call)
        for request in options:
            if request not in self._plans:
                self._plans[request] = self._plan(request)
        return [plan for each in options if (plan := self._plans[each])], size / _BYTES_PER_GB

    def _plan(self, request: Request) -> Plan | None:
        operation, group, root, algorithm = request
        gpus = [self.name_of(index) for index in sorted(group)]
        hub = None if root is None else self.name_of(root)
        network = self._network
        if len(gpus) == 1:
            return None
        if operation not in SCHEDULED:
            return direct(network, operation, gpus, hub)
        plan = scheduled(network, network.flat, operation, gpus, hub, algorithm)
        if plan.optimum and network.flat is not network.topology:
            # One switch is far quicker to solve for, and a network that matches it is used fully.
            if self._seconds_per_gb(plan) * plan.optimum < _AS_GOOD:
                return plan
            plan = scheduled(network, network.topology, operation, gpus, hub, algorithm)
        if plan.optimum:
            self._alone[plan] = 1 / plan.optimum
        return plan

    def _seconds_per_gb(self, plan: Plan) -> float:
        if plan not in self._alone:
            router = self._router(None)
            self._alone[plan] = router.seconds(router.stages([[plan]])[0][plan])
        return self._alone[plan]

    def _timed(self, plan: Plan, gigabytes: float) -> Timing:
        return Timing(self._latency.of(plan.hops), gigabytes * self._seconds_per_gb(plan))

    def _router(self, ecmp: Ecmp | None) -> Router:
        # Imported late: ForestColl's own paths need no numpy.
        from cluster_model.fabric._routing import Router

        return Router(self._wiring, self._network, ecmp)

    def _chosen(self, step: Call | float) -> Step:
        if not isinstance(step, Call):
            if not 0 <= step < math.inf:
                raise ValueError(f"a job cannot compute for {step} seconds")
            return step, None, 0
        plans, gigabytes = self._options(step)
        if len(plans) > 1:
            plans.sort(key=lambda plan: self._timed(plan, gigabytes).seconds)
        return (self._latency.of(plans[0].hops), plans[0], gigabytes) if plans else (0, None, 0)
