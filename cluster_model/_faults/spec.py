"""A fault that is to be injected, as a person writes it."""

from __future__ import annotations

from typing import Annotated, Literal, get_args

import msgspec

Kind = Literal["kill", "kill-node", "hang", "slow-gpu", "slow-nic", "cut-link"]
_Count = Annotated[int, msgspec.Meta(ge=0)]
_ONLY_FOR = {"factor": ("slow-gpu", "slow-nic"), "link": ("cut-link",)}


class Injection(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """It fires as `rank` begins its optimiser step `step`; with 0, as it first communicates."""

    kind: Kind
    rank: _Count = 0
    step: _Count = 0
    factor: Annotated[float, msgspec.Meta(gt=1, le=1000)] = 2.0
    link: Annotated[str, msgspec.Meta(pattern="^[^/]+/[^/]+$")] | None = None

    @classmethod
    def parse(cls, text: str) -> Injection:
        """From text such as "slow-gpu:rank=1,step=5,factor=3". Raises `ValueError`."""
        kind, _, settings = text.partition(":")
        kind = kind.strip().lower().replace("_", "-")
        pairs = [each.partition("=") for each in settings.split(",") if each.strip()]
        given = {name.strip().lower(): value.strip() for name, _, value in pairs}
        try:
            if kind not in get_args(Kind):
                raise ValueError(f"the kinds are {', '.join(get_args(Kind))}")
            if len(given) < len(pairs) or "kind" in given:
                raise ValueError("a setting is given twice")
            for name, kinds in _ONLY_FOR.items():
                if name in given and kind not in kinds:
                    raise ValueError(f"{name} is only for {' and '.join(kinds)}")
            return msgspec.convert(given | {"kind": kind}, cls, strict=False)
        except (ValueError, msgspec.ValidationError) as error:
            raise ValueError(
                f"Cannot inject {text!r}: {error}. Write it as in kill:rank=1,step=5."
            ) from error

    def __str__(self) -> str:
        return f"{self.kind}:rank={self.rank},step={self.step}"
