"""The parts in which two snapshots of a value differ."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from _fastci.state.parts import NUMBERED, Attributes, Items, Node, Unnamed, address
from _fastci.state.stamps import TensorStamp

Keys = tuple[object, ...]  # the way from a name to a part of its value

ABSENT = object()
_CACHE = re.compile("cache|memo(?!ry)", re.IGNORECASE)
_LEAST_ADDRESS = 1 << 40


class Difference(NamedTuple):
    keys: Keys
    before: object
    after: object
    is_in_cache: bool
    step: object = None  # what was added, which does not depend on what was there

    @property
    def place(self) -> Keys:
        """Its keys as they are in every run, which an `id` is not."""
        return tuple("<id>" if type(k) is int and abs(k) > _LEAST_ADDRESS else k for k in self.keys)


def is_named_as_cache(name: object) -> bool:
    return type(name) is str and bool(_CACHE.search(name))


def differences(keys: Keys, before: Any, after: Any, in_cache: bool) -> Iterator[Difference]:
    """Of a cache only the entries count, and not their order, their eviction or a tally of hits."""
    # A list of ranks or sizes is one value, whether it was None before or another list.
    is_one_value = type(after) is Items and all(type(each) is int for each in after.values())
    if is_one_value or not isinstance(before, Node) or type(before) is not type(after):
        if type(before) is type(after) is TensorStamp:
            yield Difference(keys, tuple(before), tuple(after), in_cache)
        elif in_cache and after is not ABSENT and _fills_unnamed(keys, before):
            if not any(map(_is_private, keys)):
                yield Difference(keys, before, _public(after, {}), in_cache)
        elif not (in_cache and after is ABSENT):
            yield Difference(keys, before, after, in_cache, _added(keys, before, after))
        return
    keeps_books = in_cache and type(after) is Attributes
    keeps_books &= not keys or is_named_as_cache(keys[-1])
    for key in before.keys() | after.keys():
        old, new = before.get(key, ABSENT), after.get(key, ABSENT)
        is_books = keeps_books and (type(new) is Items or not isinstance(new, Node))
        if old is new or old == new or is_books:
            continue
        if type(after) is Items and old is ABSENT:
            yield Difference((*keys, key), old, new, in_cache, (keys, key - len(before), new))
        elif type(key) is tuple and key[:1] == (NUMBERED,) and old is ABSENT:
            yield Difference((*keys, key), old, new, in_cache, (keys, key[1] - len(before), new))
        else:
            is_cache = in_cache or (type(after) is Attributes and is_named_as_cache(key))
            yield from differences((*keys, key), old, new, is_cache)


def _fills_unnamed(keys: Keys, before: Any) -> bool:
    return (before is ABSENT or before is None) and bool(keys) and type(keys[0]) is Unnamed


def _is_private(key: object) -> bool:
    return type(key) is str and key.startswith("_")


def _public(value: object, copies: dict[int, Node]) -> object:
    """An object works out the rest on first use, so that depends on the tests before."""
    if not isinstance(value, Node):
        return value
    if address(value) not in copies:  # many ways may lead to one part
        is_object = type(value) is Attributes
        kept = ((k, v) for k, v in value.items() if not (is_object and _is_private(k)))
        copies[address(value)] = Node((k, _public(v, copies)) for k, v in kept)
    return copies[address(value)]


def _added(keys: Keys, before: Any, after: Any) -> object:
    """To a count or a list of numbers."""
    if type(before) is type(after) is int:
        return keys, after - before
    if type(before) is type(after) is Items and before.items() <= after.items():
        return keys, tuple(after.values())[len(before) :]
    return None
