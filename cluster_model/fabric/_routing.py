"""Puts the traffic of jobs on paths, by C4P or by ECMP, and adds up what each link carries."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise

import numpy as np

from c4.paths import Flow, Planner, Route, ecmp
from cluster_model.fabric._network import Ecmp, Hop, Link, Network, Path
from cluster_model.fabric._plans import Plan, Traffic
from cluster_model.fabric._sharing import Stage, Stream


class Router:
    def __init__(self, wiring: Network, network: Network, hashing: Ecmp | None) -> None:
        """`wiring` is the network as it was built, and `network` as it is now."""
        self._wiring, self._network, self._hashing = wiring, network, hashing
        self._index = {link: index for index, link in enumerate(network.rates)}
        self.capacities = np.array(list(network.rates.values()))

    def stages(self, jobs: Sequence[Collection[Plan]]) -> list[dict[Plan, list[Stage]]]:
        """The phases of each job's plans, for a buffer of 1 GB.

        A job keeps its connections throughout, so a hop has one route in all of its plans.
        """
        flows = [self._flows([each for plan in job for each, _ in plan.phases()]) for job in jobs]
        routes = iter(self._routes([flow for job in flows for flow in job.values()]))
        stages = []
        for job, hops in zip(jobs, flows, strict=True):
            own = dict(zip(hops, routes, strict=False))
            stages.append(
                {plan: [self._stage(*each, own) for each in plan.phases()] for plan in job}
            )
        return stages

    def seconds(self, stages: Iterable[Stage]) -> float:
        """How long stages take with the network to themselves."""
        return sum(
            work * float((stream.demands / self.capacities[stream.links]).max())
            for work, stream in stages
            if stream
        )

    def carried(self, stages: Iterable[Stage]) -> dict[Link, float]:
        """The work that each link does in these stages."""
        totals = np.zeros_like(self.capacities)
        for work, stream in stages:
            if stream:
                totals[stream.links] += work * stream.demands
        return dict(zip(self._index, totals.tolist(), strict=True))

    def _flows(self, phases: Sequence[Traffic]) -> dict[Hop, Flow]:
        network = self._network
        flows: dict[Hop, Flow] = {}
        for traffic in phases:
            seconds = self._least_seconds(traffic)
            for hop, share in traffic.routed.items():
                rate = max(share / seconds, flows[hop].rate if hop in flows else 0)
                flows[hop] = Flow(network.middles(hop), rate, self._is_bonded(hop))
        return flows

    def _is_bonded(self, hop: Hop) -> bool:
        return self._network.server[hop.head[-1]] is not None

    def _least_seconds(self, traffic: Traffic) -> float:
        """What the links and NICs that no routing can avoid need. It sets what each flow wants."""
        network, rates = self._network, self._network.rates
        nics: dict[tuple[Link, ...], float] = defaultdict(float)
        for hop, share in traffic.routed.items():
            if self._is_bonded(hop):
                nics[tuple({(path[0], path[1]): 0 for path in network.middles(hop)})] += share
        return max(
            [load / rates[link] for link, load in traffic.fixed.items()]
            + [load / sum(map(rates.__getitem__, ports)) for ports, load in nics.items()]
        )

    def _routes(self, flows: list[Flow]) -> list[Route]:
        if self._hashing:
            return ecmp(flows, *self._hashing)
        nominal, real = self._wiring.rates, self._network.rates

        def probe(path: Path) -> float:
            return min(real[link] / nominal[link] for link in pairwise(path))

        planner = Planner(nominal, None if self._wiring is self._network else probe)
        planner.allocate("all", flows)
        return planner.routes("all")

    def _stage(self, traffic: Traffic, times: int, routes: Mapping[Hop, Route]) -> Stage:
        """The stream's rate is that of the largest flow between servers, as a fair share is."""
        loads, largest = defaultdict(float, traffic.fixed), traffic.largest
        for hop, share in traffic.routed.items():
            for path, part in routes[hop].items():
                for link in pairwise(path):
                    loads[link] += share * part
        links = np.array([self._index[link] for link in loads])
        return Stage(times * largest, Stream(links, np.array(list(loads.values())) / largest))
