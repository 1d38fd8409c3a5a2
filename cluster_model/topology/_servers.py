"""What is inside one server, and the servers that are known by name. Rates are GB/s one way."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

Link = tuple[str, str, Fraction]

NVSWITCH = "nvs"
# No file gives the rate between two CPU sockets.
BETWEEN_CPUS = Fraction(16)


class Generation(NamedTuple):
    """The usual rates in a server of these GPUs, for files that leave them out."""

    name: str
    nvlinks: int
    nvlink: Fraction  # one of them
    pcie: Fraction
    nic: Fraction


V100 = Generation("V100", 6, Fraction(25), Fraction(16), Fraction(25, 2))
A100 = Generation("A100", 12, Fraction(25), Fraction(32), Fraction(25))
H100 = Generation("H100", 18, Fraction(25), Fraction(64), Fraction(50))
B200 = Generation("B200", 18, Fraction(50), Fraction(64), Fraction(50))


@dataclass(frozen=True)
class Server:
    gpus: Sequence[str]
    nvlinks: Sequence[Link]  # or xGMI; like `pcie`, one entry for each direction
    nics: Mapping[str, Fraction]  # by the node at which the network's cable ends
    pcie: Sequence[Link] = ()
    assumed: Mapping[str, str] = field(default_factory=dict)  # by the setting that replaces it


def duplex(cables: Iterable[Link]) -> list[Link]:
    return [link for a, b, rate in cables for link in ((a, b, rate), (b, a, rate))]


def gpu_names(count: int) -> list[str]:
    return [f"g{slot}" for slot in range(count)]


def on_nvswitch(gpus: Iterable[str], generation: Generation) -> list[Link]:
    return duplex((gpu, NVSWITCH, generation.nvlinks * generation.nvlink) for gpu in gpus)


def switched(generation: Generation, count: int = 8) -> Server:
    gpus = gpu_names(count)
    return Server(gpus, on_nvswitch(gpus, generation), dict.fromkeys(gpus, generation.nic))


def _wired(pairs: Mapping[int, str]) -> list[Link]:
    """`pairs` gives, for each rate, the GPUs that it joins, as two hexadecimal digits."""
    return duplex(
        (f"g{int(a, 16)}", f"g{int(b, 16)}", Fraction(rate))
        for rate, listed in pairs.items()
        for a, b in map(tuple, listed.split())
    )


SERVERS = {
    "dgx-a100": switched(A100),
    "dgx-h100": switched(H100),
    "dgx-1": Server(
        gpu_names(8),
        _wired({50: "03 12 23 47 56 67 04 15", 25: "01 02 13 45 46 57 26 37"}),
        dict.fromkeys(gpu_names(8)[::2], V100.nic),
    ),
    # Each die counts as a GPU, and reaches the network through 16 GB/s of PCIe.
    "mi250": Server(
        gpu_names(16),
        _wired(
            {
                200: "01 23 45 67 89 ab cd ef",
                100: "04 37 8c bf",
                50: "08 15 19 1a 26 29 2a 3b 46 56 57 9d ae ce de df",
            }
        ),
        dict.fromkeys(gpu_names(16), Fraction(16)),
    ),
}
