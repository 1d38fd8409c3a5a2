"""Takes secrets out of what FastCI shows or writes. GitHub masks them only in the log."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar, get_args, get_type_hints

import msgspec

if TYPE_CHECKING:
    from _fastci.secrets import credentials, masking
else:
    from fastci_action.injected._fastci.secrets import credentials, masking

MASK = masking.MASK
is_named_as_secret = credentials.is_named_as_secret
T = TypeVar("T")


def redacted(value: T) -> T:
    """A text, or any structs, dataclasses and containers with texts in them."""
    texts: dict[str, str] = {}
    _mapped(value, lambda text: texts.setdefault(text, text))
    hidden = masking.masked(texts, os.environ)
    result: T = _mapped(value, lambda text: hidden.get(text, text)) if hidden else value
    return result


def masked_arguments(arguments: Sequence[str]) -> tuple[str, ...]:
    return masking.masked_arguments(arguments, os.environ)


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(_mapped(each, change) for each in value)
    if isinstance(value, dict):
        return {_mapped(key, change): _mapped(each, change) for key, each in value.items()}
    before = {name: getattr(value, name) for name in _fields_with_text(value.__class__)}
    after = {name: _mapped(each, change) for name, each in before.items() if each}
    if after.items() <= before.items():
        return value
    is_struct = isinstance(value, msgspec.Struct)
    return (msgspec.structs.replace if is_struct else dataclasses.replace)(value, **after)


@cache
def _fields_with_text(kind: type) -> list[str]:
    """Not those of a `Literal` type, such as an outcome, which must stay what they are."""

    def has_text(hint: Any) -> bool:
        return hint is str or _is_record(hint) or any(map(has_text, get_args(hint)))

    hints = get_type_hints(kind) if _is_record(kind) else {}
    return [name for name, hint in hints.items() if has_text(hint) and not name.startswith("__")]


def _is_record(kind: object) -> bool:
    return hasattr(kind, "__struct_fields__") or dataclasses.is_dataclass(kind)
