"""Numbers as people type them, and tables as they read them."""

import re
from argparse import ArgumentTypeError
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table

_SUFFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}


def number(text: str) -> float:
    """A comma must divide thousands: 1,5 might be a decimal."""
    form = (
        r"((?:[1-9]\d{0,2}(?:[,_]\d{3})+|\d{0,20})(?:\.\d*)?(?<=[\d.])(?:e[+-]?\d\d?)?) ?([kmbt]?)"
    )
    if not (found := re.fullmatch(form, text.strip().lower())) or not re.search(r"\d", found[1]):
        raise ArgumentTypeError(f"{text!r} is no number such as 0.5, 16,000, 3e11 or 175B")
    return float(found[1].replace(",", "")) * _SUFFIXES[found[2]]


def count(text: str) -> int:
    if (value := round(number(text), 6)) < 1 or value % 1:
        raise ArgumentTypeError(f"{text!r} is no whole number from 1")
    return int(value)


def show(title: str, rows: Iterable[Sequence[str]], heads: Sequence[str] = ("",)) -> None:
    columns = (Column(head, justify="right") for head in heads)
    table = Table("", *columns, box=None, show_header=any(heads))
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(title, style="bold", soft_wrap=True)
    console.print(table)
