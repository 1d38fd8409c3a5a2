"""Attributes the work of a broader-scoped fixture to that fixture, and notes who uses it."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from _fastci.plugin.context import HEAVY_SECONDS, Context
from _fastci.runtime.real_os import real
from _fastci.trace.recorder import current as recorder

_LASTING = ("session", "package")  # such a fixture is still there for tests that do not use it


class SharedFixtures:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.requested: set[tuple[str, str, int]] = set()  # by the test in hand
        self._costly: set[tuple[str, str, int]] = set()

    @property
    def costly(self) -> list[str]:
        """Of those requested, the ones that another order of tests would set up again."""
        return [name for _, name, _ in self.requested & self._costly]

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[object]) -> Generator[None]:
        if fixturedef.scope == "function":
            yield
            return
        actor, watcher = _actor_of(fixturedef), self._context.watcher
        interrupted: list[tuple[str, str, int]] = []
        is_lasting = fixturedef.scope in _LASTING

        def start_work() -> None:
            interrupted.append(recorder.work_for(actor))
            if watcher:
                watcher.start_fixture(actor[1])

        def end_work(is_over: bool, value: object = None) -> None:
            if watcher:
                watcher.end_fixture(actor[1], is_over, value)
            recorder.work_for(interrupted.pop())

        # It is torn down during some later test, which need not use it. Finalizers run last first.
        fixturedef.addfinalizer(lambda: end_work(is_over=not is_lasting))
        start_work()
        start = real.monotonic()
        with self._context.reducer.suspended():  # it serves other tests too
            yield
        fixturedef.addfinalizer(start_work)
        is_slow = real.monotonic() - start >= HEAVY_SECONDS
        if is_slow and (fixturedef.scope == "package" or fixturedef.params):
            self._costly.add(actor)
        end_work(is_lasting, (fixturedef.cached_result or [None])[0])

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        # These include the fixtures that were asked for by `getfixturevalue`.
        active = getattr(getattr(item, "_request", None), "_fixture_defs", {})
        self.requested |= {_actor_of(each) for each in active.values() if each.scope != "function"}
        for name in active.keys() - getattr(item, "fixturenames", ()):
            recorder.note("probed", f"<fixture> {name}")  # collection cannot show an override


def _actor_of(fixture: pytest.FixtureDef[object]) -> tuple[str, str, int]:
    return "fixture", f"{fixture.baseid}::{fixture.argname}", 0
