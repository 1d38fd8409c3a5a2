"""What the command prints."""

from collections.abc import Mapping, Sequence
from fractions import Fraction

from forestcoll._group import decimal
from forestcoll._schedule import REDUCTIONS, Phase, Schedule
from forestcoll._topology import Link

_NAMES_SHOWN = 4
_SIZES = {
    f"{count} {unit}iB": count << 10 * power
    for power, unit in enumerate("KMG", 1)
    for count in (1, 8, 64)
}
del _SIZES["64 GiB"]


def summary(schedule: Schedule) -> str:
    if schedule.algbw is None:
        return f"{schedule.collective} on 1 GPU: no data moves"
    trees = sum(len(phase.trees) for phase in schedule.phases)
    lines = [
        f"{schedule.collective} on {len(schedule.gpus)} GPUs: algbw {_rate(schedule.algbw)}, "
        f"{trees} {'tree' if trees == 1 else 'trees'}, depth {schedule.depth}"
    ]
    if schedule.overlapped:
        lines.append("both halves run at once")
    if prices := schedule.prices:
        dearest = {link: prices[link] for link in sorted(prices, key=lambda link: -prices[link])}
        lines += [
            "bottleneck, with the most algbw that 1 GB/s more can bring:",
            f"  {_links(dearest)}",
        ]
    return "\n".join([*lines, *(line for phase in schedule.phases for line in _proof(phase))])


def comparison(schedules: Sequence[Schedule], latency: float) -> str:
    """Tabulate the first schedule's time, and its speed over that of the best of the others."""
    rows = [
        ["", *(schedule.algorithm for schedule in schedules), "gain"],
        ["GB/s", *(decimal(schedule.algbw or Fraction(0)) for schedule in schedules), ""],
        ["depth", *(str(schedule.depth) for schedule in schedules), ""],
    ]
    for name, size in _SIZES.items():
        own, *others = times = [schedule.seconds(size, latency) for schedule in schedules]
        rows.append([name, *(f"{time * 1e6:,.1f}" for time in times), f"{min(others) / own:.2f}x"])
    table = ("".join(cell.rjust(14) for cell in row).rstrip()[6:] for row in rows)
    return "\n".join([f"simulated microseconds, at {latency * 1e6:g} a hop:", *table])


def _proof(phase: Phase) -> list[str]:
    if not (cut := phase.bottleneck) or not phase.algbw:
        return []
    verb = "leave" if phase.collective in REDUCTIONS else "enter"
    lines = [
        f"{phase.collective} bottleneck: {'all' if cut.share == 1 else cut.share} of the data "
        f"must {verb} {{{_abridged(cut.nodes)}}} at {_rate(cut.bandwidth)}",
        f"  over {_links(cut.links)}",
    ]
    if (reached := phase.algbw * cut.share / cut.bandwidth) < 1:
        lines.append(f"  so few trees reach {decimal(100 * reached)}% of what that allows")
    return lines


def _links(links: Mapping[Link, Fraction]) -> str:
    return _abridged(
        [f"{link[0]} -> {link[1]} ({decimal(value)})" for link, value in links.items()]
    )


def _rate(value: Fraction) -> str:
    rounded = decimal(value)
    return f"{rounded} GB/s" + ("" if Fraction(rounded) == value else f" (exactly {value})")


def _abridged(items: Sequence[object]) -> str:
    shown = ", ".join(map(str, items[:_NAMES_SHOWN]))
    return shown + (f" and {len(items) - _NAMES_SHOWN} more" if len(items) > _NAMES_SHOWN else "")
