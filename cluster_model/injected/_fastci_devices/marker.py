"""A pytest plugin for the marker `fastci_inject`. It is loaded only under simulation."""

from __future__ import annotations

import os

import pytest

from _fastci_devices.hub.connection import Connection

_NAME = "fastci_inject"


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", f"{_NAME}(kind, *, rank=0, step=0, ...): a fault for the simulated cluster"
    )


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
