"""Lines that Python 3.14 runs with no event.

It copies a short block such as `return x` to each way out of a loop. If the copy for `break` lies
just before the one for the loop's end, the second is not taken for the start of a line.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType
    from typing import Any

_silent: dict[CodeType, dict[int, int]] = {}


def watch(tool: int, on_line: Callable[[CodeType, int], object]) -> Callable[[CodeType], int]:
    """Returns what gives the further events that some code needs. They then go to `on_line`."""
    monitoring: Any = vars(sys)["monitoring"]
    event = getattr(monitoring.events, "BRANCH_RIGHT", 0)
    if not event:
        return lambda _code: 0
    from opcode import opmap

    ending = bytes([opmap["END_FOR"], 0, opmap["POP_ITER"], 0])

    def on_branch(code: CodeType, _source: int, destination: int) -> object:
        line = _silent_lines(code, ending).get(destination)
        return on_line(code, line) if line else monitoring.DISABLE

    monitoring.register_callback(tool, event, on_branch)
    return lambda code: event if _silent_lines(code, ending) else 0


def _silent_lines(code: CodeType, ending: bytes) -> dict[int, int]:
    """By offset."""
    if (found := _silent.get(code)) is None:
        found, operations = {}, code.co_code
        if ending in operations:
            lines = [each[0] for each in code.co_positions()]
            for at in range(2, len(operations) - len(ending), 2):
                before, after = lines[at // 2 - 1], lines[at // 2 + 2]
                if after and before == after and operations.startswith(ending, at):
                    found[at + len(ending)] = after
        _silent[code] = found
    return found
