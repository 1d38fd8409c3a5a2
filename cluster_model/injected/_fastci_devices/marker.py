"""A pytest plugin for the markers `fastci_inject` and `fastci_accept`, under simulation."""

from __future__ import annotations

import os
from collections.abc import Generator

import pytest

import _fastci_devices
from _fastci_devices.hub.connection import Connection, clock, tell_once

_NAME, _ACCEPT = "fastci_inject", "fastci_accept"


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", f"{_NAME}(kind, *, rank=0, step=0, ...): a fault for the simulated cluster"
    )
    config.addinivalue_line("markers", f"{_ACCEPT}(*kinds): what the training checks may find")


@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None]:
    since = clock.now()
    yield
    _fastci_devices.end_test()
    if marks := list(item.iter_markers(_ACCEPT)):
        kinds = [str(kind) for mark in marks for kind in mark.args or ["*"]]
        tell_once("accept", since=since, kinds=kinds)


@pytest.hookimpl(trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if injections := [_spelt(mark) for mark in item.iter_markers(_NAME)]:
        hub = Connection()  # if this pytest is killed, its faults end with the connection
        item.addfinalizer(hub.close)
        _ask(hub, "arm", test=item.nodeid, pid=os.getpid(), injections=injections)
        item.addfinalizer(lambda: _ask(hub, "disarm"))


def _spelt(mark: pytest.Mark) -> str:
    """As for `fastci sim --inject`."""
    named = dict(mark.kwargs)
    kind, _, settings = ",".join(map(str, mark.args or [named.pop("kind", "")])).partition(":")
    return f"{kind}:{','.join([settings, *(f'{k}={v}' for k, v in named.items())]).strip(',')}"


def _ask(hub: Connection, verb: str, **fields: object) -> None:
    hub.tell(verb, (), **fields)
    if (reply := hub.reply_to(0)) and reply.error:
        pytest.fail(reply.error, pytrace=False)
