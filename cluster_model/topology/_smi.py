"""A server from the matrix that `nvidia-smi topo -m` prints, as it is or pasted into a page."""

import re
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from itertools import combinations, takewhile

import networkx

from cluster_model.topology._servers import (
    A100,
    BETWEEN_CPUS,
    H100,
    NVSWITCH,
    V100,
    Link,
    Server,
    duplex,
    gpu_names,
)
from forestcoll import TopologyError

# Old drivers say SOC for SYS.
_DISTANCE = {"PIX": 0, "PXB": 1, "PHB": 2, "NODE": 3, "SYS": 4, "SOC": 4}
_NVLINK = re.compile(r"NV([1-9]\d?)")
_NOMINAL_NVLINKS = (14, 20, 25, 50)

_Cells = Mapping[tuple[str, str], str]


def server_from_matrix(text: str) -> Server:
    gpus, cells = _matrix(text)
    counts = {pair: int(nv[1]) for pair, cell in cells.items() if (nv := _NVLINK.fullmatch(cell))}
    bonds = _bonds(gpus, counts)
    most = max(sum(count for (gpu, _), count in bonds.items() if gpu == each) for each in gpus)
    generation = min(V100, A100, H100, key=lambda each: abs(each.nvlinks - most)) if most else A100
    assumed = {}
    # `nvidia-smi nvlink --status`, if it follows, gives the raw rate: 25.781 for a nominal 25.
    if printed := re.search(r"Link +\d+: +(\d+(?:\.\d+)?) +GB/s", text, re.IGNORECASE):
        rate = Fraction(min(_NOMINAL_NVLINKS, key=lambda each: abs(each - float(printed[1]))))
    else:
        rate = generation.nvlink
        assumed["nvlink"] = f"{rate} GB/s for each NVLink"

    distances = {pair: _DISTANCE[cell] for pair, cell in cells.items() if cell in _DISTANCE}
    nics = _nearest_nics(gpus, distances)
    if nics:
        assumed["nic"] = f"NICs of {8 * generation.nic} Gb/s"
    pcie: list[Link] = []
    if nics or len(_groups(gpus, counts)) > 1:
        pcie = duplex(_pcie_tree([*gpus, *nics], distances, generation.pcie))
        assumed["pcie"] = f"{generation.pcie} GB/s of PCIe"
    nvlinks = [(*pair, count * rate) for pair, count in bonds.items()]
    return Server(gpus, nvlinks, dict.fromkeys(nics, generation.nic), pcie, assumed)


def _matrix(text: str) -> tuple[list[str], _Cells]:
    """Only the GPUs' rows are read: those of the NICs add nothing that is used."""
    plain = re.sub(r"\x1b?\[\d+m", " ", text).upper()
    lines = [words for line in plain.splitlines() if (words := re.findall(r"[^\s|,;*`\"]+", line))]
    firsts = [at for at, words in enumerate(lines) if words[:2] == ["GPU0", "X"]]
    if len(firsts) > 1:
        raise TopologyError(f"it has {len(firsts)} matrices; give one server's")
    headers = [words for words in lines[: min(firsts, default=0)] if "GPU0" in words]
    if not headers:
        raise TopologyError(
            "it is not NCCL's XML, nor the matrix of `nvidia-smi topo -m` with its header, "
            "and its name ends in neither .toml nor .json"
        )
    columns = list(takewhile("CPU".__ne__, headers[-1][headers[-1].index("GPU0") :]))
    gpus = gpu_names(sum(bool(re.fullmatch(r"GPU\d+", column)) for column in columns))
    names = gpus + [f"nic{index}" for index in range(len(columns) - len(gpus))]
    rows = {words[0]: words[1:] for words in reversed(lines[firsts[0] :])}
    cells: dict[tuple[str, str], str] = {}
    for label, gpu in zip(columns, gpus, strict=False):
        if len(row := rows.get(label, [])) < len(columns):
            raise TopologyError(f"the row of {label} has {len(row)} of its {len(columns)} cells")
        for column, name, cell in zip(columns, names, row, strict=False):
            if not (cell == "X" if name == gpu else cell in _DISTANCE or _NVLINK.fullmatch(cell)):
                raise TopologyError(f"{label} to {column} cannot be {cell!r}")
            if (back := cells.get((name, gpu), cell)) != cell:
                raise TopologyError(f"{label} to {column} is {cell}, but the way back is {back}")
            cells[gpu, name] = cell
    return gpus, cells


def _bonds(gpus: list[str], counts: Mapping[tuple[str, str], int]) -> dict[tuple[str, str], int]:
    """A row with more NVLinks than any GPU has repeats the same ones, which go to a switch."""
    bonds: dict[tuple[str, str], int] = {}
    for gpu in gpus:
        row = {pair: count for pair, count in counts.items() if pair[0] == gpu}
        if sum(row.values()) > H100.nvlinks:
            row = dict.fromkeys([(gpu, NVSWITCH), (NVSWITCH, gpu)], max(row.values()))
        bonds |= row
    return bonds


def _nearest_nics(gpus: list[str], distances: Mapping[tuple[str, str], int]) -> list[str]:
    """NCCL uses the NICs that are nearest to some GPU. The others serve storage or management."""
    nics = list(dict.fromkeys(device for _, device in distances if device not in gpus))
    used = set()
    for gpu in gpus:
        row = {nic: distances.get((gpu, nic), 0) for nic in nics}
        used |= {nic for nic in nics if row[nic] == min(row.values())}
    return [nic for nic in nics if nic in used]


def _pcie_tree(
    devices: list[str], distances: Mapping[tuple[str, str], int], rate: Fraction
) -> Iterator[Link]:
    def within(limit: str) -> list[list[str]]:
        return _groups(
            devices, [pair for pair, far in distances.items() if far <= _DISTANCE[limit]]
        )

    sockets = {f"cpu{index}": group for index, group in enumerate(within("NODE"))}
    cpu_of = {device: cpu for cpu, group in sockets.items() for device in group}
    for index, group in enumerate(within("PXB")):
        top = group[0]
        if len(group) > 1:
            top = f"pci{index}"
            yield from ((device, top, rate) for device in group)
        yield top, cpu_of[group[0]], rate
    yield from ((a, b, BETWEEN_CPUS) for a, b in combinations(sockets, 2))


def _groups(devices: list[str], joined: Iterable[tuple[str, str]]) -> list[list[str]]:
    graph: networkx.Graph[str] = networkx.empty_graph(devices)
    graph.add_edges_from(pair for pair in joined if pair[1] in graph)
    return [sorted(group, key=devices.index) for group in networkx.connected_components(graph)]
