"""Sums of many fractions. Over a common denominator they are ten times as fast."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from fractions import Fraction
from math import lcm

from forestcoll._flow import Key


def in_integers(values: Mapping[Key, Fraction]) -> tuple[dict[Key, int], int]:
    """Return the values times their common denominator, and that."""
    ratios = {key: value.as_integer_ratio() for key, value in values.items()}
    scale = lcm(*{denominator for _, denominator in ratios.values()})
    return {key: top * scale // bottom for key, (top, bottom) in ratios.items()}, scale


def totals(shares: Iterable[tuple[Iterable[Key], Fraction]]) -> tuple[dict[Key, int], int]:
    """Total the share that each key is given, and return them as `in_integers` does."""
    alike: dict[tuple[int, int], list[Key]] = defaultdict(list)
    for keys, share in shares:
        alike[share.as_integer_ratio()] += keys
    scale = lcm(*{bottom for _, bottom in alike})
    sums: dict[Key, int] = {}
    for (top, bottom), keys in alike.items():
        amount = top * scale // bottom
        for key in keys:
            sums[key] = sums.get(key, 0) + amount
    return sums, scale


def add_up(shares: Iterable[tuple[Iterable[Key], Fraction]]) -> dict[Key, Fraction]:
    sums, scale = totals(shares)
    exact = {total: Fraction(total, scale) for total in set(sums.values())}
    return {key: exact[total] for key, total in sums.items()}
