"""What a collective costs apart from its bytes."""

from typing import NamedTuple


class Hops(NamedTuple):
    """On the longest chain of GPUs that wait for each other."""

    local: int
    network: int

    def weight(self) -> int:
        """Orders chains, about as the default latencies would."""
        return self.local + 4 * self.network


class Latency(NamedTuple):
    """Seconds to start, for a hop between GPUs of one server, and for a hop between servers.

    The defaults are those by which NCCL plans a ring with its Simple protocol (graph/tuning.cc).
    """

    launch: float = 8.4e-6
    local_hop: float = 3.4e-6
    network_hop: float = 14e-6

    def of(self, hops: Hops) -> float:
        return self.launch + hops.local * self.local_hop + hops.network * self.network_hop


class Timing(NamedTuple):
    latency: float
    transfer: float

    @property
    def seconds(self) -> float:
        return self.latency + self.transfer
