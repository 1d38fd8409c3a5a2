"""A table's number must change whenever its content does, however the interpreter writes to it."""

import random
import sys
from collections import Counter, OrderedDict, defaultdict
from importlib import import_module
from types import ModuleType

import pytest

from fastci_action.project.environment import INJECTED_PATH

WRITES = [
    *("t[k] = v", "t.pop(k, None)", "t.setdefault(k, v)", "t.update({k: v})", "t |= {k: v}"),
    *("t.clear()", "t and t.popitem()", "t[k] = t.pop(k, v)", "t.get(k)"),
]


@pytest.fixture
def versions_of(monkeypatch):
    monkeypatch.syspath_prepend(INJECTED_PATH)
    return import_module("_fastci.state.versions").Versions


@pytest.mark.parametrize("kind", [dict, Counter, defaultdict, OrderedDict])
def test_no_change_to_a_table_goes_unseen(versions_of, kind):
    draw, table = random.Random(0), kind()
    table["a"] = 0
    versions, quiet = versions_of([table]), 0
    for _ in range(2000):
        before = list(table.items())
        versions.may_have_changed()
        exec(draw.choice(WRITES), {"t": table, "k": draw.choice("abc"), "v": draw.randrange(3)})
        is_doubted = versions.may_have_changed()
        assert is_doubted or list(table.items()) == before
        quiet += not is_doubted
    assert bool(quiet) == (kind is not OrderedDict and sys.version_info < (3, 14))


@pytest.mark.parametrize("holder", ["module", "instance", "given"])
def test_nor_one_by_an_instruction_that_python_has_specialised(versions_of, holder):
    class Plain:
        def __init__(self):
            self.count = -1

    owner = ModuleType("m") if holder == "module" else Plain()
    if holder == "given":
        owner.__dict__ = {}
    versions = versions_of([vars(owner)])
    for number in range(200):
        owner.count = number
        assert versions.may_have_changed()
