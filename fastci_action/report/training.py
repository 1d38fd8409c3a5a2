"""What the forms of a report say of training: changes against the base, and old faults."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from c4 import Diagnosis
from fastci_action.compare.model import Difference, Point
from fastci_action.report.model import Entry
from fastci_action.support.text import plural

_KINDS = "numerics", "memory", "traffic", "host-sync"
_SAME = {"identical": "bit for bit the base's", "rounding": "the base's, up to rounding,"}
_UNCOMPARED = {
    "unseeded": "draws random numbers without setting a seed",
    "unsteady": "differs from run to run",
    "unmatched": "has other parameters than on the base",
}
_FIGURES = {
    "loss": "Loss",
    "gradient_norm": "Norm of gradients",
    "gpu_bytes": "Simulated GPU bytes",
}


class Remark(NamedTuple):
    """One kind at one line, in the words that its first test has for it."""

    kind: str
    location: str | None
    message: str
    tests: list[Entry]


class Plot(NamedTuple):
    title: str
    low: float
    high: float
    sides: list[list[tuple[float, float, int, float]]]  # x and y in percent, the step, the figure


def changes(tests: Sequence[Entry]) -> list[Remark]:
    found = _grouped((entry, each) for entry in tests for each in entry.changes or ())
    return sorted(found, key=lambda each: _KINDS.index(each.kind))


def known_faults(tests: Sequence[Entry]) -> list[Remark]:
    return _grouped((entry, each) for entry in tests for each in entry.known_diagnoses)


def numerics(tests: Sequence[Entry]) -> str:
    """Of the tests in which they did not change."""
    counts = Counter[str](entry.numerics or "" for entry in tests)
    same = [f"{said} in {plural(counts[n], 'test')}" for n, said in _SAME.items() if counts[n]]
    sentences = [f"Numerics are {', and '.join(same)}."] * bool(same)
    for state, why in _UNCOMPARED.items():
        if counts[state]:
            each = "each of which" if counts[state] > 1 else "which"
            sentences.append(
                f"Numerics were not compared in {plural(counts[state], 'test')}, {each} {why}."
            )
    return " ".join(sentences)


def plots(curve: Sequence[Point]) -> Iterator[Plot]:
    """Steps are evenly spaced, although the later ones are samples."""
    for name, title in _FIGURES.items():
        known = [each for point in curve for each in getattr(point, name) if each is not None]
        if not known:
            continue
        low, high = min(known), max(known)
        sides = [
            [
                (
                    100 * (n + 0.5) / len(curve),
                    95 - 90 * (value - low) / (high - low) if high > low else 50,
                    point.step,
                    value,
                )
                for n, point in enumerate(curve)
                if (value := getattr(point, name)[side]) is not None
            ]
            for side in (0, 1)
        ]
        yield Plot(title, low, high, sides)


def _grouped(found: Iterable[tuple[Entry, Difference | Diagnosis]]) -> list[Remark]:
    by_line = defaultdict(list)
    for entry, each in found:
        by_line[each.kind, each.location].append((entry, each.message))
    return [
        Remark(kind, location, alike[0][1], [entry for entry, _ in alike])
        for (kind, location), alike in by_line.items()
    ]
