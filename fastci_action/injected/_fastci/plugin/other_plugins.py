"""What other plugins need so that they judge a part of a suite as they would the whole."""

from __future__ import annotations

import sys

import pytest

_ORDER_MARKS = {"order", "run", "dependency", "depends"}


def keep_order(config: pytest.Config) -> None:
    """Which tests follow one that leaves state must not be left to pytest-randomly's chance."""
    config.option.randomly_reorganize = False


def excuse_absent_prerequisites() -> None:
    """pytest-dependency would skip a selected test because one before it was not selected."""
    if plugin := sys.modules.get("pytest_dependency"):
        vars(plugin)["_ignore_unknown"] = True  # its option, which it has read by now


def mention_uncollected(file: pytest.Collector) -> None:
    """Unless syrupy has seen a test that does not run, it calls that file's snapshots unused."""
    if (snapshots := getattr(file.config, "_syrupy", None)) and isinstance(file, pytest.Module):
        absent = pytest.Function.from_parent(file, name="uncollected", callobj=lambda: None)
        snapshots.collect_items([absent])


def has_its_place(item: pytest.Item) -> bool:
    """Whether a mark, as pytest-order's, says when it is to run."""
    return any(mark.name in _ORDER_MARKS for mark in item.iter_markers())
