"""Hides secrets in text, also where they were shortened, wrapped, quoted or encoded.

FastCI's own process imports this too, under another name: hence the relative import.
"""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from urllib.parse import quote, quote_plus

from . import credentials
from .credentials import Span

MASK = "***"
_PIECE = 8  # characters of a secret that are recognised wherever they stand
_PIECE_OF_WORDS = 20  # likewise, if they could be ordinary text
_PIECE_AT_ELLIPSIS = 4
_VARIABLES_IN_A_DUMP = 3
# An ellipsis, or a line's end with the quotes and margins of pprint and of pytest's diffs.
_CUT = re.compile(r"""(\.\.\.|…)|['"]?(?:\n|\\n)(?:E(?= ))? *(?:[-+] +)?['"]?""")
_BEFORE_A_REMNANT = re.compile(r"(\.\.\.|…|^E? *[-+] )\Z", re.MULTILINE)
_VARIABLE = re.compile(r"""(?<!\w)(\w+)(?:=|['"]: ['"])""")


def masked(texts: Collection[str], environment: Mapping[str, str]) -> dict[str, str]:
    """The texts that hold a secret, each without it. What one text gives away is hidden in all."""
    found = {text: list(credentials.in_text(text)) for text in texts}
    shown = {text[start:end] for text, spans in found.items() for start, end in spans}
    learnt = {each for each in shown if len(each) >= _PIECE and credentials.is_opaque(each)}
    secrets, values = _of_environment(frozenset(environment.items()))
    known = _known(secrets | learnt)
    hidden = {
        text: [*spans, *known.spans(text), *_in_dump(text, environment, values)]
        for text, spans in found.items()
    }
    return {text: _without(text, spans) for text, spans in hidden.items() if spans}


def masked_arguments(arguments: Sequence[str], environment: Mapping[str, str]) -> tuple[str, ...]:
    """They tell suites apart, so a word stays although it is some variable's password."""
    names, hidden = Names(environment), []
    for before, argument in zip(("", *arguments), map(names.put_in, arguments), strict=False):
        option = f"{before}=" if re.fullmatch(r"--[\w-]+", before) and argument[:1] != "-" else ""
        text = option + argument
        value = text.partition("=")[2] if text.startswith("--") else ""
        spans = list(credentials.in_text(text))
        spans += [(start, len(text)) for start, _ in spans if start == len(text) - len(value)]
        hidden.append(_without(text, spans).removeprefix(option))
    return tuple(hidden)


class Names:
    """Puts `${NAME}` for the secret in a variable, so that texts which differ still do."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._names = {
            form: f"${{{name}}}"
            for name, value in sorted(environment.items())
            for secret in credentials.in_environment({name: value})
            if len(secret) >= _PIECE and not re.fullmatch("[a-z]{,11}", secret)
            for form in (secret, ascii(secret)[1:-1])
        }
        self._longest_first = sorted(self._names, key=len, reverse=True)

    def put_in(self, text: str) -> str:
        for secret in self._longest_first:
            text = text.replace(secret, self._names[secret])
        return text


class Known:
    """Finds given secrets, and what is left of them."""

    def __init__(self, secrets: Iterable[str]) -> None:
        forms = {form for secret in secrets for form in _forms(secret)}
        words = {form for form in forms if len(form) < _PIECE or re.fullmatch("[a-z]{,11}", form)}
        # Not within a name or a path: `postgres` is a common password.
        either = "|".join(re.escape(word) for word in words if not re.fullmatch("[a-z]{,6}", word))
        self._words = either and re.compile(rf"(?<![\w/.-])(?:{either})(?![\w/]|\.\w)")
        self._whole = forms = forms - words
        self._pieces = {piece for form in forms for piece in _pieces(form)}
        # Both as they read from a cut outwards.
        self._heads = {form[:size][::-1] for form in forms for size in range(1, _PIECE)}
        self._tails = {form[-size:] for form in forms for size in range(1, _PIECE)}

    def spans(self, text: str) -> Iterator[Span]:
        if self._words:
            yield from (found.span() for found in self._words.finditer(text))
        if self._pieces:
            runs = [run for run in self._runs(text) if self._is_telling(text, *run)]
            yield from runs
            yield from self._remnants(text, runs)

    def _runs(self, text: str) -> list[Span]:
        if self._pieces.isdisjoint(pieces := _pieces(text)):
            return []
        return _joined((at, at + _PIECE) for at, each in enumerate(pieces) if each in self._pieces)

    def _is_telling(self, text: str, start: int, end: int) -> bool:
        run = text[start:end]
        return bool(
            len(run) >= _PIECE_OF_WORDS
            or credentials.is_opaque(run)
            or any(form in run for form in self._whole)
            or text.startswith(("...", "…"), end)
            or _BEFORE_A_REMNANT.search(text, max(start - 20, 0), start)
        )

    def _remnants(self, text: str, runs: list[Span]) -> Iterator[Span]:
        """A secret's first or last few characters, on either side of a cut."""
        edges = {edge for run in runs for edge in run}
        for cut in _CUT.finditer(text):
            start, end = cut.span()
            head = _longest(text[max(start - _PIECE, 0) : start][::-1], self._heads)
            tail = _longest(text[end : end + _PIECE], self._tails)
            remnant = text[start - head : start] + text[end : end + tail]
            is_likely = (head and tail) or credentials.is_opaque(remnant) or not remnant.isalpha()
            is_enough = len(remnant) >= (_PIECE_AT_ELLIPSIS if cut[1] and is_likely else _PIECE - 1)
            if is_enough or start in edges or end in edges:
                yield from [(start - head, start)] * bool(head) + [(end, end + tail)] * bool(tail)


_known = lru_cache(maxsize=4)(Known)


@lru_cache(maxsize=1)
def _of_environment(variables: frozenset[tuple[str, str]]) -> tuple[frozenset[str], frozenset[str]]:
    """Its secrets, and all values that could be one."""
    values = (value for name, value in variables if not credentials.is_setting(name, value))
    long_values = frozenset(value for value in values if len(value) >= _PIECE)
    return frozenset(credentials.in_environment(dict(variables))), long_values


def _in_dump(text: str, environment: Mapping[str, str], values: frozenset[str]) -> Iterator[Span]:
    """Where the environment is listed, a secret may go by any name."""
    listed = [
        found
        for found in (_VARIABLE.finditer(text) if "=" in text or ": " in text else ())
        if found[1] in environment and text.startswith(environment[found[1]][:3], found.end())
    ]
    starts = [found.start() for found in re.finditer(r"environ\(\{", text)]
    if len({found[1] for found in listed}) >= _VARIABLES_IN_A_DUMP:
        starts += [found.start() for found in listed]
    if starts:
        known = _known(values)
        for start in {text.rfind("\n", 0, start) + 1 for start in starts}:
            line = text[start:].partition("\n")[0]
            yield from ((start + first, start + last) for first, last in known.spans(line))


def _forms(secret: str) -> set[str]:
    data = secret.encode(errors="replace")
    lines = [line.strip() for line in secret.splitlines()]
    if len(lines) > 1:  # without its braces and its armour
        lines = [line for line in lines if len(line) >= _PIECE and not line.startswith("-----")]
    forms = set(lines)
    for line in lines:
        forms |= {repr(line)[1:-1], json.dumps(line)[1:-1], line.replace("'", "'\"'\"'")}
        raw = line.encode(errors="replace")
        forms |= {repr(raw)[2:-1], quote(raw), quote(raw, safe=""), quote_plus(raw)}
    for shift in range(3):  # it may start at any byte of what was encoded
        digits = base64.b64encode(bytes(shift) + data).decode()
        own = digits[(shift * 4 + 2) // 3 : (shift + len(data)) * 4 // 3]
        if len(own) >= _PIECE:
            forms |= {own, own.replace("+", "-").replace("/", "_")}
    return forms


def _longest(text: str, ends: set[str]) -> int:
    """The length of the longest of `ends` that the text starts with, up to a word's edge."""
    sizes = range(min(len(text), _PIECE - 1), 0, -1)
    return next((n for n in sizes if text[:n] in ends and not text[n : n + 1].isalnum()), 0)


def _pieces(text: str) -> list[str]:
    return [text[at : at + _PIECE] for at in range(len(text) - _PIECE + 1)]


def _joined(spans: Iterable[Span]) -> list[Span]:
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined


def _without(text: str, spans: Iterable[Span]) -> str:
    edges = [0, *(edge for span in _joined(spans) for edge in span), len(text)]
    return MASK.join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
