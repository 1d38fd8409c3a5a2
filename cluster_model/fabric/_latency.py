"""What a collective costs apart from its bytes, and the choice of protocol."""

from collections.abc import Iterable
from typing import NamedTuple


class Protocol(NamedTuple):
    """Seconds to start, for a hop between GPUs of one server, and for a hop between servers."""

    launch: float
    local_hop: float
    network_hop: float
    payload: float  # the share of the bytes sent that is data


# LL, LL128 and Simple, with the latencies that NCCL plans its rings by (src/graph/tuning.cc).
NCCL_PROTOCOLS = (
    Protocol(6.6e-6, 0.6e-6, 2.7e-6, 1 / 2),
    Protocol(14e-6, 1.9e-6, 4e-6, 120 / 128),
    Protocol(8.4e-6, 3.4e-6, 14e-6, 1),
)


class Hops(NamedTuple):
    """On the longest chain of GPUs that wait for each other."""

    local: int
    network: int

    def weight(self) -> int:
        return self.local + 4 * self.network


class Timing(NamedTuple):
    latency: float
    transfer: float

    @property
    def seconds(self) -> float:
        return self.latency + self.transfer


def fastest(protocols: Iterable[Protocol], hops: Hops, wire: float) -> Timing:
    """`wire` is the time that the busiest link needs for the data alone."""
    timings = (
        Timing(launch + hops.local * local + hops.network * network, wire / payload)
        for launch, local, network, payload in protocols
    )
    return min(timings, key=sum)
