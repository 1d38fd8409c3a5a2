"""A plugin that keeps secrets out of test ids, which go into a store that forks can read."""

from __future__ import annotations

import os
from typing import Any

import pytest

from _fastci.secrets.masking import Names


@pytest.hookimpl(trylast=True)  # -k and --deselect still see pytest's own ids
def pytest_collection_modifyitems(items: list[Any]) -> None:
    names = Names(os.environ)
    for item in items:
        function, bracket, parameters = item.nodeid.partition("[")
        if (named := names.put_in(parameters)) == parameters:
            continue
        if hasattr(item, "_nodeid"):  # before pytest 9.2
            item._nodeid = function + bracket + named
        else:
            item._id = item._id.parse(function + bracket + named)
