"""What a network of real switches takes to build."""

from dataclasses import dataclass
from typing import NamedTuple

from cluster_model.topology import Design
from forestcoll import TopologyError

__all__ = ["Parts", "Prices", "parts_for"]


class Prices(NamedTuple):
    switch: float
    cable: float
    module: float


@dataclass(frozen=True)
class Parts:
    switches: tuple[int, ...]  # by tier, from the leaves up
    cables: int
    optical_modules: int
    port_rate: float  # GB/s one way, as is the next
    bisection: float
    oversubscription: float  # of a full leaf

    def cost(self, prices: Prices) -> float:
        counts = sum(self.switches), self.cables, self.optical_modules
        return sum(count * price for count, price in zip(counts, prices, strict=True))


def parts_for(design: Design, gpus: int | None, *, copper: bool = False) -> Parts:
    """Each cable has a module at either end, but with `copper` those from the NICs have none."""
    if not (clos := design.clos(gpus)):
        raise TopologyError(f'a network of "{design.network}" has no real switches to count')
    rate, cables = float(design.port_rate), sum(clos.cables)
    return Parts(
        clos.switches,
        cables,
        2 * (cables - copper * clos.cables[0]),
        rate,
        min(clos.cables[:2]) * rate / 2,
        clos.down / (clos.up or clos.down),
    )
