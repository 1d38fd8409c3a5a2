"""The report as one HTML file that loads nothing else."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import jinja2

from fastci_action.execute.activity import Step
from fastci_action.report import templating, training
from fastci_action.report.model import Report
from fastci_action.report.sections import Sections


class Bar(NamedTuple):
    step: Step
    left: float  # both in percent of the timeline
    width: float


def render_page(report: Report) -> str:
    return _template().render(report=report, of=Sections(report))


@cache
def _template() -> jinja2.Template:
    return templating.template("page.html.j2", lanes=lanes, plots=training.plots)


def lanes(timeline: Sequence[Step]) -> dict[int, list[Bar]]:
    """By rank. Computation is left out: a collective starts when all of its ranks are free."""
    free: dict[int, float] = defaultdict(float)
    starts = []
    for step in timeline:
        starts.append(max((free[rank] for rank in step.ranks), default=0.0))
        free.update(dict.fromkeys(step.ranks, starts[-1] + step.simulated_s))
    scale = 100 / (max(free.values(), default=0) or 1)
    bars: dict[int, list[Bar]] = {rank: [] for rank in sorted(free)}
    for step, start in zip(timeline, starts, strict=True):
        for rank in step.ranks:
            bars[rank].append(Bar(step, start * scale, step.simulated_s * scale))
    return bars
