"""A pytest plugin for the marker `fastci_inject`. It is loaded only under simulation."""

from __future__ import annotations

import pytest

from _fastci_devices.hub import connection

_NAME = "fastci_inject"


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", f"{_NAME}(kind, *, rank=0, step=0, ...): a fault for the simulated cluster"
    )


@pytest.hookimpl(trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if injections := [_spelt(mark) for mark in item.iter_markers(_NAME)]:
        _ask("arm", injections=injections)
        item.addfinalizer(lambda: _ask("disarm"))


def _spelt(mark: pytest.Mark) -> str:
    """As for `fastci sim --inject`."""
    named = dict(mark.kwargs)
    kind, _, settings = ",".join(map(str, mark.args or [named.pop("kind", "")])).partition(":")
    return f"{kind}:{','.join([settings, *(f'{k}={v}' for k, v in named.items())]).strip(',')}"


def _ask(verb: str, **fields: object) -> None:
    if error := connection.ask_once(verb, **fields):
        pytest.fail(error, pytrace=False)
