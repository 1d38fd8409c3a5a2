"""Stops tracing and watching tests once that can tell FastCI little more."""

from __future__ import annotations

from typing import Any

from _fastci.plugin import ranks
from _fastci.trace import tracing
from _fastci.trace.recorder import current as recorder

_MOST_CALLS, _MOST_CALLS_IF_UNWATCHED = 2_000_000, 200_000  # about a second, and a tenth


class Sparing:
    def __init__(self, asked: dict[str, Any] | None, needs_every_line: bool) -> None:
        """`asked` is a `Sparing` of execute/batch.py."""
        self._is_on, self._needs_every_line = bool(asked), needs_every_line
        self._unseen: dict[str, list[tuple[int, int]]] = asked["statements"] if asked else {}
        self._unlike_base = set(asked["unlike_base"] if asked else ())
        self.has_failed = bool(asked and asked["has_failed"])
        self._is_whole = bool(asked and asked["is_whole"])
        self._ranks = ranks.launched_together() or 1
        self._calls_before = tracing.calls_traced

    @property
    def watches(self) -> bool:
        """Whether the state that tests leave is of interest."""
        return not (self.has_failed or self._is_whole)

    def begin(self, test: str) -> bool:
        """Whether all that it runs is traced."""
        if not self._is_on or self._needs_every_line:
            return True
        most = _MOST_CALLS if self.watches else _MOST_CALLS_IF_UNWATCHED
        is_early = (tracing.calls_traced - self._calls_before) * self._ranks < most
        return not tracing.narrow(None if is_early or test in self._unlike_base else self._sought())

    def end(self, test: str, has_failed: bool) -> None:
        self.has_failed |= self._is_on and has_failed and test not in self._unlike_base

    def _sought(self) -> dict[str, set[int]]:
        """The lines of the changed statements that no test has run yet."""
        sought = {}
        for path, spans in self._unseen.items():
            seen = recorder.seen[path]
            spans[:] = [(a, b) for a, b in spans if seen.isdisjoint(range(a, b + 1))]
            if spans:
                sought[path] = {line for first, last in spans for line in range(first, last + 1)}
        return sought
