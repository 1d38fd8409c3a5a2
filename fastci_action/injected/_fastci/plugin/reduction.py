"""pytest's end of workload reduction: which knobs a test has, and when they are reduced."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pytest

from _fastci.plugin.descriptions import function_of, parameters_of
from _fastci.reduce import knobs, values
from _fastci.reduce.patch import KnobPatch, Workload
from _fastci.trace import tracing
from _fastci.trace.recorder import Recorder

MARKER = "fastci_knobs"


class Reducer:
    def __init__(self, recorder: Recorder) -> None:
        self.has_leaked = False  # into a process that is still there, so pytest must start anew
        self._recorder = recorder
        self._patch: KnobPatch | None = None

    def knobs_of(
        self, item: pytest.Item, declared: Sequence[str], pinned: Sequence[str]
    ) -> dict[str, int]:
        names = {"declare": list(declared), "pin": list(pinned)}
        for mark in item.iter_markers(MARKER):
            for key, listed in names.items():
                given = mark.kwargs.get(key, ())
                listed += given if isinstance(given, (list, tuple, set)) else [given]
        declared, pinned = ([knobs.normalised(str(n)) for n in each] for each in names.values())
        function = function_of(item)
        if not function or "*" in pinned or not self._path_of(item):
            return {}
        return knobs.knobs_of(function, parameters_of(item), declared, pinned)

    def _path_of(self, item: pytest.Item) -> str | None:
        """None for a function that is not from a file of the project's."""
        function = function_of(item)
        file = function.__code__.co_filename
        is_from_source = file == function.__globals__.get("__file__")
        return self._recorder.paths.relative(file) if is_from_source else None

    @contextmanager
    def of(self, item: pytest.Item, workload: Workload | None) -> Iterator[None]:
        if not workload:
            yield
            return
        shared, leads = self._recorder.workload, not self._recorder.is_child
        self._patch = KnobPatch(function_of(item).__globals__, workload, parameters_of(item))
        self._patch.apply()
        if leads:
            shared.share(self._path_of(item) or "", workload)
        tracing.watch_values(self._recorder, is_on=True)
        try:
            with values.seeded():
                yield
        finally:
            tracing.watch_values(self._recorder, is_on=False)
            self._patch.undo()
            self._patch = None
            self.has_leaked = leads and not shared.withdraw()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        patch, self._patch = self._patch, None
        if patch:
            patch.undo()
        try:
            yield
        finally:
            self._patch = patch
            if patch:
                patch.apply()
