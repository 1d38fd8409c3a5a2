"""The options that describe the cluster, which all three questions share."""

import re
from argparse import ArgumentParser, Namespace
from typing import get_args

from msgspec.structs import replace

from cluster_model.fabric import Ecmp
from cluster_model.topology import PRESETS, Design, Network, design_of, load
from fastci_action.commands.cluster._text import count
from fastci_action.errors import UserError
from forestcoll import Topology

_SETTINGS = ("network", "switch_ports", "oversubscription", "dual_port")
_MOST_HASHES = 1000


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the cluster").add_argument
    add("--gpus", type=count, required=True, metavar="N", help="how many")
    add(
        "--topology",
        default="dgx-a100",
        metavar="NAME_OR_FILE",
        help=f"a file, or one of {', '.join(PRESETS)} (default: %(default)s)",
    )
    add("--network", choices=get_args(Network), help="(default: clos, of as few tiers as will do)")
    add("--switch-ports", type=count, metavar="N", help="(default: 40)")
    add("--port-speed", metavar="GBPS", help="of a switch's port, in Gb/s (default: the NICs')")
    add("--oversubscription", metavar="RATIO", help="of a leaf, such as 2 (default: 1)")
    add("--dual-port", action="store_const", const=True, help="wire each NIC to two leaves")


def cluster_of(arguments: Namespace) -> Design | Topology:
    given = {key: value for key in _SETTINGS if (value := getattr(arguments, key)) is not None}
    if not (design := design_of(arguments.topology)):
        if given or arguments.port_speed:
            raise UserError(f"{arguments.topology} lists its links, and no option can change them")
        return load(arguments.topology, arguments.gpus)
    if design.network == "switch" and not design.links:
        design = replace(design, network="clos")
    design = replace(design, **given)
    if speed := arguments.port_speed:
        design = design.at_port_rate(re.sub(r"(?<=\d) ?G?$", " Gb/s", speed))
    return design


def add_hashing(parser: ArgumentParser, seeds: int) -> None:
    add = parser.add_argument_group("ECMP, the baseline").add_argument
    add("--seeds", type=count, default=seeds, metavar="N", help=f"of the hash (default: {seeds})")
    add("--connections", type=count, default=1, metavar="N", help="from each port (default: 1)")


def hashings(arguments: Namespace) -> list[Ecmp]:
    for option in ("seeds", "connections"):
        if (value := getattr(arguments, option)) > _MOST_HASHES:
            raise UserError(f"--{option} can be up to {_MOST_HASHES:,}, not {value:,}")
    return [Ecmp(seed, arguments.connections) for seed in range(arguments.seeds)]
