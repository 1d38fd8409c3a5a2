"""A cluster in a few settings, as a person writes it, and the graph that they stand for."""

import logging
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from itertools import product
from typing import Annotated, Literal

import msgspec

from cluster_model.topology._clos import Clos
from cluster_model.topology._files import server_from_file
from cluster_model.topology._servers import A100, SERVERS, Link, Server, duplex, switched
from forestcoll import Topology, TopologyError

MAX_GPUS = 32_768
_DEFAULT_GPUS = 8
_PORTS = 40
_DIRECT = ("ring", "torus", "hypercube")
_TIERS: dict[str, Literal[2, 3]] = {"leaf-spine": 2, "fat-tree": 3}

Network = Literal["switch", "clos", "leaf-spine", "fat-tree", "rail", "ring", "torus", "hypercube"]
_Count = Annotated[int, msgspec.Meta(ge=1)]
_Rate = float | str


class Design(msgspec.Struct, frozen=True, dict=True, forbid_unknown_fields=True):
    """Identical servers on a network. A rate is GB/s one way, or text such as "400 Gb/s"."""

    server: str | Annotated[int, msgspec.Meta(ge=1, le=1024)] = "dgx-a100"
    servers: int | None = None
    nvlink: _Rate | None = None
    pcie: _Rate | None = None
    nic: _Rate | None = None
    network: Network = "switch"
    switch_ports: int = _PORTS
    oversubscription: float | str = 1
    dual_port: bool = False
    dimensions: tuple[_Count, ...] = ()
    links: tuple[tuple[str, str, _Rate], ...] = ()
    format: Literal[1] = 1

    def build(self, gpus: int | None = None) -> Topology:
        """Return the graph. Unless `servers` or `dimensions` fix its size, it grows to `gpus`."""
        servers = self._servers(gpus)
        if (total := servers * len(self._server.gpus)) > MAX_GPUS:
            raise TopologyError(f"{total:,} GPUs are more than the {MAX_GPUS:,} that are simulated")
        inside = [*self._server.nvlinks, *self._server.pcie]
        links = [
            (f"b{box}.{a}", f"b{box}.{b}", rate) for box in range(servers) for a, b, rate in inside
        ]
        clos = self.clos(total)
        links += duplex(self._cables(servers, clos) if servers > 1 else ())
        compute = [f"b{box}.{gpu}" for box in range(servers) for gpu in self._server.gpus]
        known = set(compute)
        switches = dict.fromkeys(node for link in links for node in link[:2] if node not in known)
        edits = duplex((a, b, _rate(f"link {a!r} - {b!r}", rate)) for a, b, rate in self.links)
        for a, b, _ in edits:
            if a not in known and a not in switches:
                raise TopologyError(f"link {a!r} - {b!r}: {a!r} is neither a GPU nor a switch")
        edited = {link[:2] for link in edits}
        links = [link for link in links if link[:2] not in edited] + edits
        return Topology(compute, switches, [link for link in links if link[2]])

    def clos(self, gpus: int | None = None) -> Clos | None:
        """The switches that join the servers, if the network is made of real ones."""
        if self.network in ("switch", *_DIRECT):
            if (self.switch_ports, self.oversubscription, self.dual_port) != (_PORTS, 1, False):
                raise TopologyError(
                    "switch_ports, oversubscription and dual_port need a network of "
                    f'"clos", "leaf-spine", "fat-tree" or "rail", not "{self.network}"'
                )
            return None
        if not 2 <= self.switch_ports <= 256:
            raise TopologyError(f"switch_ports is {self.switch_ports}, not from 2 to 256")
        ratio = re.fullmatch(r"(\d{1,3}(?:\.\d+)?)( *: *1)?", str(self.oversubscription).strip())
        if not ratio or float(ratio[1]) < 1:
            raise TopologyError(
                f"oversubscription is {self.oversubscription!r}, not a ratio from 1, such as 2"
            )
        nics = len(self._nics)
        return Clos.holding(
            nics * self._servers(gpus),
            self.switch_ports,
            float(ratio[1]),
            rails=nics if self.network == "rail" else 1,
            planes=1 + self.dual_port,
            tiers=_TIERS.get(self.network),
        )

    @property
    def port_rate(self) -> Fraction:
        """GB/s of a switch's port. A dual-port NIC divides its rate between two."""
        return max(self._nics.values()) / (1 + self.dual_port)

    def at_port_rate(self, rate: _Rate) -> "Design":
        if not (nic := _rate("a port's speed", rate) * (1 + self.dual_port)):
            raise TopologyError("a port's speed is 0")
        return msgspec.structs.replace(self, nic=float(nic))

    @property
    def _nics(self) -> dict[str, Fraction]:
        if not self._server.nics:
            raise TopologyError(
                f"the server has {len(self._server.gpus)} GPUs and no NIC to reach more; "
                "name it as the `server` of a .toml file, and set `nic` there"
            )
        return dict(self._server.nics)

    @cached_property
    def _server(self) -> Server:
        if self.network in _DIRECT:
            if self.server not in (1, "dgx-a100"):
                raise TopologyError(f"a {self.network} joins single GPUs, and takes no `server`")
            server = Server(["g0"], [], {"g0": A100.nic})
        elif isinstance(self.server, int):
            server = switched(A100, self.server)
        else:
            server = SERVERS.get(self.server) or server_from_file(self.server)
        assumed = {key: text for key, text in server.assumed.items() if getattr(self, key) is None}
        if assumed:
            logging.getLogger(__name__).warning(
                "%s leaves rates out. Assuming %s. To give others, name it as the `server` of a "
                ".toml file, and set %s there.",
                *(self.server, ", ".join(assumed.values()), ", ".join(assumed)),
            )
        if self.nvlink is not None:
            total = max(sum(r for a, _, r in server.nvlinks if a == gpu) for gpu in server.gpus)
            scale = _rate("nvlink", self.nvlink) / (total or 1)
            server = replace(server, nvlinks=[(a, b, r * scale) for a, b, r in server.nvlinks])
        if self.pcie is not None:
            rate = _rate("pcie", self.pcie)
            server = replace(server, pcie=[(a, b, rate) for a, b, _ in server.pcie])
        if self.nic is not None:
            rate = _rate("nic", self.nic)
            server = replace(server, nics=dict.fromkeys(server.nics or server.gpus, rate))
        return server

    def _servers(self, gpus: int | None) -> int:
        for name, count in (("gpus", gpus), ("servers", self.servers)):
            if count is not None and count < 1:
                raise TopologyError(f"{name} is {count}, not 1 or more")
        if self.dimensions and self.network != "torus":
            raise TopologyError(f'only network = "torus" has dimensions, not "{self.network}"')
        each = len(self._server.gpus)
        wanted = -(-(gpus or (_DEFAULT_GPUS if self.network in _DIRECT else 1)) // each)
        servers = math.prod(self.dimensions) if self.dimensions else self.servers or wanted
        if self.network == "hypercube":
            servers = 1 << (servers - 1).bit_length()
        if self.servers not in (None, servers):
            raise TopologyError(f"this {self.network} has {servers} GPUs, not {self.servers}")
        if gpus and servers < wanted:
            raise TopologyError(f"it has {servers * each} GPUs, and {gpus} are needed")
        return servers

    def _cables(self, servers: int, clos: Clos | None) -> Iterator[Link]:
        nics = [(f"b{box}.{nic}", r) for box in range(servers) for nic, r in self._nics.items()]
        if clos:
            for index, (nic, rate) in enumerate(nics):
                yield from ((nic, leaf, rate / clos.planes) for leaf in clos.leaves_of(index))
            rate = self.port_rate
            yield from ((lower, upper, rate) for lower, upper in clos.uplinks())
        elif self.network in _DIRECT:
            yield from ((nics[a][0], *nics[b]) for a, b in _neighbours(self._shape(servers)))
        else:
            yield from ((nic, "ib", rate) for nic, rate in nics)

    def _shape(self, gpus: int) -> tuple[int, ...]:
        if self.network == "hypercube":
            return (2,) * (gpus.bit_length() - 1)
        divisors = [rows for rows in range(1, math.isqrt(gpus) + 1) if not gpus % rows]
        rows = divisors[-1] if self.network == "torus" else 1
        return self.dimensions or (rows, gpus // rows)


def _neighbours(shape: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """The cables of a torus. Two GPUs that make up a whole dimension have one between them."""
    index = {place: at for at, place in enumerate(product(*map(range, shape)))}
    for (place, at), (axis, length) in product(index.items(), enumerate(shape)):
        if length > 2 or place[axis] + 1 < length:
            yield at, index[(*place[:axis], (place[axis] + 1) % length, *place[axis + 1 :])]


def _rate(name: str, value: _Rate) -> Fraction:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d{1,20})?) *(?:G([bB])(?:/s|ps))?", str(value).strip())
    if not found:
        raise TopologyError(f'{name} is {value!r}, not a rate such as 25 (GB/s) or "200 Gb/s"')
    return Fraction(found[1]) / (8 if found[2] == "b" else 1)
