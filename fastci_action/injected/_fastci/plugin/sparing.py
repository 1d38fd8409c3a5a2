"""Stops tracing and watching tests once that can tell FastCI little more."""

from __future__ import annotations

from typing import Any

from _fastci.plugin import ranks
from _fastci.trace import tracing
from _fastci.trace.entries import Entries
from _fastci.trace.recorder import current as recorder

_MOST_CALLS, _MOST_CALLS_IF_UNWATCHED = 2_000_000, 200_000  # about a second, and a tenth


class Sparing:
    def __init__(self, asked: dict[str, Any] | None, needs_every_line: bool) -> None:
        """`asked` is a `Sparing` of execute/batch.py."""
        self._is_on, self._needs_every_line = bool(asked), needs_every_line
        functions = asked["functions"] if asked else ()
        self._unseen = [(each["path"], each["statements"], {*each["tests"]}) for each in functions]
        self._sought: dict[str, set[int]] = {}  # the lines of those that no test has run yet
        self._lines_seen = -1
        self._entries, self._is_resting, self._may_rest = Entries(), False, True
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
        self._update_sought()
        can_rest = self._entries.watch(self._sought) and self._may_rest
        if not tracing.narrow(None if is_early or test in self._unlike_base else self._sought):
            return True
        self._is_resting = can_rest and not any(test in tests for _, _, tests in self._unseen)
        if self._is_resting:
            tracing.rest()
        return False

    def end(self, test: str, has_failed: bool) -> bool:
        """Whether it may have run a changed statement unseen."""
        self.has_failed |= self._is_on and has_failed and test not in self._unlike_base
        has_strayed, self._is_resting = self._is_resting and self._entries.were_any, False
        self._may_rest &= not has_strayed
        return has_strayed

    def _update_sought(self) -> None:
        before, self._lines_seen = self._lines_seen, sum(map(len, recorder.seen.values()))
        if before == self._lines_seen:
            return
        self._sought = {}
        for path, spans, _ in self._unseen:
            seen = recorder.seen[path]
            spans[:] = [(a, b) for a, b in spans if seen.isdisjoint(range(a, b + 1))]
            for first, last in spans:
                self._sought.setdefault(path, set()).update(range(first, last + 1))
        self._unseen = [each for each in self._unseen if each[1]]
