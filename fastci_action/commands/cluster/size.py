"""Count the switches, cables and optical modules for N GPUs, and their cost."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from cluster_model.sizing import Prices, parts_for
from cluster_model.topology import Design
from fastci_action.commands.cluster._network import cluster_of
from fastci_action.commands.cluster._text import number, show
from fastci_action.errors import UserError
from fastci_action.support.text import plural


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--copper", action="store_true", help="cables to the NICs need no optics")
    for part in Prices._fields:
        parser.add_argument(f"--{part}-price", type=number, metavar="PRICE", help=f"of one {part}")


def answer(arguments: Namespace) -> dict[str, object]:
    design = cluster_of(arguments)
    if not isinstance(design, Design):
        raise UserError(f"{arguments.topology} lists its links, so there is nothing to size")
    parts = parts_for(design, arguments.gpus, copper=arguments.copper)
    prices = {part: getattr(arguments, f"{part}_price") for part in Prices._fields}
    missing = [f"--{part}-price" for part, price in prices.items() if price is None]
    if 0 < len(missing) < len(prices):
        raise UserError(f"a cost also needs {' and '.join(missing)}, which may be 0")
    cost = None if missing else parts.cost(Prices(**prices))

    tiers = zip(parts.switches, ("leaf", "spine", "core"), strict=False)
    ratio = parts.oversubscription
    show(
        f"{plural(arguments.gpus, 'GPU')} on {plural(len(parts.switches), 'tier')} of "
        f"{design.switch_ports}-port {8 * parts.port_rate:g} Gb/s switches, "
        + ("non-blocking" if ratio <= 1 else f"oversubscribed {ratio:.3g}:1"),
        [
            ("Switches", f"{sum(parts.switches):,}"),
            *((f"  {tier}", f"{switches:,}") for switches, tier in tiers),
            ("Cables", f"{parts.cables:,}"),
            ("Optical modules", f"{parts.optical_modules:,}"),
            ("Bisection, each way", f"{parts.bisection:,.0f} GB/s"),
            *([] if cost is None else [("Cost", f"{cost:,.0f}")]),
        ],
    )
    return {"gpus": arguments.gpus, **asdict(parts), "cost": cost}
