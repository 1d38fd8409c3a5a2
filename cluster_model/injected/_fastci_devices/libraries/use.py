"""What each stand-in does as it is called."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from _fastci_devices import settings, torch_private
from _fastci_devices.build import native
from _fastci_devices.hub.connection import tell_once

HALVES = torch.float16, torch.bfloat16
_told: set[tuple[object, ...]] = set()


def note(library: str) -> None:
    """So that the report names it."""
    if torch.compiler.is_compiling():
        return
    key = library, os.getpid(), settings.session(), native.library.fastci_test()
    if key not in _told:
        _told.add(key)
        tell_once("call", library=library)


def noting(library: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(kernel)
    def noted(*arguments: object) -> object:
        note(library)
        return kernel(*arguments)

    return noted


def require(condition: object, message: str, kind: type[Exception] = RuntimeError) -> None:
    if not condition:
        raise kind(message)


def lacks(what: str) -> NoReturn:
    raise NotImplementedError(f"This needs a real GPU: the stand-in has no {what}")


def refuse(library: str, **options: object) -> None:
    for name, value in options.items():
        if isinstance(value, Tensor) or value:
            lacks(f"{name} of {library}")


def values_of(tensor: Tensor) -> list[int]:
    """A real kernel reads them on the GPU, so the host is not seen to wait."""
    with native.internal():
        return list(tensor.cpu().tolist())


torch_private.hide_from_dynamo(note)
