"""Runs the steps of several jobs on one network."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, chain

from cluster_model.fabric._latency import Protocol, fastest
from cluster_model.fabric._network import Link
from cluster_model.fabric._plans import Plan
from cluster_model.fabric._routing import Router
from cluster_model.fabric._sharing import Stage, finish_times

Step = tuple[Plan | None, float]  # a plan and its GB, or no plan and seconds


def run_together(
    router: Router, protocols: Sequence[Protocol], jobs: Sequence[Sequence[Step]]
) -> tuple[list[list[float]], Mapping[Link, float]]:
    """Return when each step ends, and the GB that each link carries."""

    def stages_of(step: Step, routed: Mapping[Plan, list[Stage]]) -> list[Stage]:
        plan, amount = step
        if not plan:
            return [Stage(amount)]
        wire = router.seconds(routed[plan])
        latency, transfer = fastest(protocols, plan.hops, amount * wire)
        sent = transfer / wire
        return [Stage(latency), *(Stage(work * sent, stream) for work, stream in routed[plan])]

    routes = router.stages([{plan: None for plan, _ in job if plan} for job in jobs])
    steps = [[stages_of(step, own) for step in job] for job, own in zip(jobs, routes, strict=True)]
    stages = [list(chain(*job)) for job in steps]
    ends = [
        [times[count - 1] for count in accumulate(map(len, job))]
        for job, times in zip(steps, finish_times(router.capacities, stages), strict=True)
    ]
    return ends, router.carried(chain(*stages))
