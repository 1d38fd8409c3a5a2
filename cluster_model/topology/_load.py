"""From a preset's name or a file's path to a checked topology."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import get_args

import msgspec

from cluster_model.topology._design import Design, Network
from cluster_model.topology._files import content_of, text_of
from cluster_model.topology._servers import SERVERS
from forestcoll import Topology, TopologyError, check

_PRESETS = {name: Design(server=name) for name in SERVERS} | {
    name: Design(network=name) for name in get_args(Network) if name != "switch"
}
PRESETS = tuple(_PRESETS)


def load(name_or_path: str, gpus: int | None = None) -> Topology:
    """Return one of `PRESETS`, or the topology in a file, with at least `gpus` GPUs.

    A file is a design (.toml), a graph (.json), NCCL's or RCCL's XML, or the output of
    `nvidia-smi topo -m`. The last two describe one server, which is repeated to hold `gpus`.
    Raises `TopologyError`, naming the file and the node or link at fault.
    """
    design = design_of(name_or_path)
    with _blaming(name_or_path):
        topology = design.build(gpus) if design else Topology.read(name_or_path)
        if gpus and len(topology.compute) < gpus:
            raise TopologyError(f"it has {len(topology.compute)} GPUs, and {gpus} are needed")
        if design not in _PRESETS.values():
            check(topology)
    return topology


def design_of(name_or_path: str) -> Design | None:
    """Return the settings behind what `load` would give; None for a graph, which has none."""
    path = Path(name_or_path)
    if preset := _PRESETS.get(_spelt(name_or_path)):
        return preset
    if not os.path.isfile(path):
        raise TopologyError(f"{name_or_path!r} is no file, nor one of {', '.join(PRESETS)}")
    if path.suffix.lower() != ".toml":
        return None if path.suffix.lower() == ".json" else Design(server=name_or_path)
    with _blaming(name_or_path):
        return _read_design(path)


def _read_design(path: Path) -> Design:
    try:
        settings = msgspec.toml.decode(text_of(content_of(str(path))))
        for name in settings:
            if name not in (fields := Design.__struct_fields__):
                nearest = get_close_matches(name.lower(), fields, n=1, cutoff=0)[0]
                raise TopologyError(f"there is no setting {name!r}. The nearest is {nearest!r}.")
        if isinstance(network := settings.get("network"), str):
            if _spelt(network) not in (known := get_args(Network)):
                raise TopologyError(f"network is {network!r}, not one of {', '.join(known)}")
            settings["network"] = _spelt(network)
        if isinstance(server := settings.get("server"), str):
            is_known = _spelt(server) in SERVERS
            settings["server"] = _spelt(server) if is_known else str(path.parent / server)
        return msgspec.convert(settings, Design, strict=False)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise TopologyError(str(error)) from error


def _spelt(name: str) -> str:
    return "-".join(name.lower().replace("_", " ").split())


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except TopologyError as error:
        if name in str(error).split():
            raise
        raise TopologyError(f"{name}: {error}") from error
