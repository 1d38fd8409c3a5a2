"""Which shard has each test, and whether all shards are accounted for."""

import re
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from zlib import crc32

from msgspec import Meta, Struct

from fastci_action.errors import UserError
from fastci_action.support.versioned_json import read_stored

FORMAT = 1
MOST_SHARDS = 256  # as many jobs as a matrix may have
_Number = Annotated[int, Meta(ge=1, le=MOST_SHARDS)]


class Shard(Struct, frozen=True):
    """Says whose a report or a part of a recording is."""

    number: _Number
    count: _Number
    split: str = ""  # a hash; empty if it failed before it had one

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"


class Split(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    seconds: Annotated[tuple[float, ...], Meta(min_length=1)]  # predicted, for each shard
    shards: dict[str, _Number]  # of the tests that are expected to run

    def shard_of(self, test: str) -> int:
        """Every test has one, so shards that select differently still leave none out."""
        file = test.partition("::")[0]
        return self.shards.get(test) or crc32(ascii(file).encode()) % len(self.seconds) + 1


@dataclass(frozen=True)
class Share:
    """One shard's tests."""

    number: int
    split: Split

    def __contains__(self, test: str) -> bool:
        return self.split.shard_of(test) == self.number

    @property
    def shard(self) -> Shard:
        digest = crc32(ascii(sorted(self.split.shards.items())).encode())
        return Shard(self.number, len(self.split.seconds), f"{digest:08x}")


def parse_shard(text: str) -> Shard:
    match = re.fullmatch(r"([0-9]{1,3}) ?/ ?([0-9]{1,3})", text.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]) <= MOST_SHARDS:
        raise UserError(f"{text!r} is no shard such as 2/3. They count from 1 to {MOST_SHARDS}.")
    return Shard(int(match[1]), int(match[2]))


def shard_in(arguments: Namespace) -> Shard | Share | None:
    """Of --shard and --split."""
    if arguments.shard is None:
        if arguments.split:
            raise UserError("--split needs --shard, as in --shard 2/3")
        return None
    shard = parse_shard(arguments.shard)
    return read_share(shard, arguments.split) if arguments.split else shard


def read_share(shard: Shard, file: Path) -> Share:
    split = read_stored(file, Split, FORMAT, "fastci split --json")
    if max(split.shards.values(), default=1) > len(split.seconds):
        raise UserError(f"{file} gives a test to a shard that it does not have")
    if len(split.seconds) != shard.count:
        raise UserError(f"this is shard {shard}, but the split is into {len(split.seconds)}")
    return Share(shard.number, split)


def gaps_in(shards: Sequence[Shard]) -> list[str]:
    """Why these may have left a test out. Each fails the run."""
    counts = sorted({shard.count for shard in shards})
    if len(counts) > 1:
        raise UserError(f"some shards are of {counts[0]}, and some of {counts[1]}")
    seen = Counter(shard.number for shard in shards)
    if twice := [number for number in seen if seen[number] > 1]:
        raise UserError(f"shard {twice[0]}/{counts[0]} is there twice. Merge each suite apart.")
    missing = [str(number) for number in range(1, counts[0] + 1) if number not in seen]
    gaps = [f"Shard {', '.join(missing)} of {counts[0]} left no result."] * bool(missing)
    if len({shard.split for shard in shards if shard.split}) > 1:
        gaps.append(
            "The shards split the tests differently, as when their evidence differs. "
            "Run all of them again, or plan the split once."
        )
    return gaps
