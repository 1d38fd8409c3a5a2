"""Runs the steps of several jobs on one network."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, chain

from cluster_model.fabric._network import Link
from cluster_model.fabric._plans import Plan
from cluster_model.fabric._routing import Router
from cluster_model.fabric._sharing import Stage, finish_times

Step = tuple[float, Plan | None, float]  # seconds to wait, then a plan to run on so many GB


def run_together(
    router: Router, jobs: Sequence[Sequence[Step]]
) -> tuple[list[list[float]], Mapping[Link, float]]:
    """Return when each step ends, and the GB that each link carries."""

    def stages_of(step: Step, routed: Mapping[Plan, list[Stage]]) -> list[Stage]:
        wait, plan, gigabytes = step
        phases = routed[plan] if plan else ()
        return [Stage(wait), *(Stage(work * gigabytes, stream) for work, stream in phases)]

    routes = router.stages([{plan: None for _, plan, _ in job if plan} for job in jobs])
    steps = [[stages_of(step, own) for step in job] for job, own in zip(jobs, routes, strict=True)]
    stages = [list(chain(*job)) for job in steps]
    ends = [
        [times[count - 1] for count in accumulate(map(len, job))]
        for job, times in zip(steps, finish_times(router.capacities, stages), strict=True)
    ]
    return ends, router.carried(chain(*stages))
