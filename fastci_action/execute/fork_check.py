"""Whether a batch that ran in a fork may count, or must run again in a new interpreter.

An earlier batch may have removed what start-up made, such as a folder or a container. So a fork
is believed when a test passes, and when it only repeats what a new interpreter has shown.
"""

import re
from collections.abc import Mapping

from fastci_action.evidence.model import Recording
from fastci_action.execute.batch import Batch, Request
from fastci_action.execute.results import Result
from fastci_action.execute.tracebacks import first_line

_VARYING = re.compile(r"0x[0-9a-f]+|\d+")


class ForkCheck:
    def __init__(self) -> None:
        self._endings: set[tuple[str, str]] = set()
        self._broken: set[str] = set()

    def learn_from(self, batch: Batch) -> None:
        """Of a new interpreter."""
        self._endings.update(map(_ending, batch.results.of.values()))
        self._broken.update(batch.broken)

    def accepts(self, batch: Batch, request: Request, base: Mapping[str, Recording]) -> bool:
        def is_expected(test: str, result: Result) -> bool:
            outcome = result.outcome
            is_as_recorded = outcome != "failed" and test in base and base[test].outcome == outcome
            return outcome == "passed" or is_as_recorded or _ending(result) in self._endings

        functions = {test.partition("[")[0] for test in batch.cases}
        has_all = all(test.partition("[")[0] in functions for test in request.tests or ())
        is_sound = has_all and not batch.problem and self._broken.issuperset(batch.broken)
        return batch.was_interrupted or (
            is_sound and all(is_expected(*each) for each in batch.results.of.items())
        )


def _ending(result: Result) -> tuple[str, str]:
    return result.outcome, _VARYING.sub("", first_line(result.test.message))
