"""Searches the data files that tests open for the names of code, and of other files."""

import re
from collections.abc import Callable, Iterator
from functools import cache, cached_property

from fastci_action.evidence.model import Evidence
from fastci_action.select.modules import parts_of


class Texts:
    def __init__(self, evidence: Evidence, read: Callable[[str], str]) -> None:
        self._evidence, self._read = evidence, read
        self.holding = cache(self._holding)

    def naming(self, module: str, name: str) -> Iterator[str]:
        """As in `_target_: lib.models.Config`, or with the module and the name apart."""
        parts = parts_of(module)
        together = rf"\b{re.escape(parts[-1])}[.:]+{re.escape(name)}\b"
        module_alone = rf"\b{re.escape('.'.join(parts[-2:]))}(?![\w.])"
        for path in self.holding(parts[-1]):
            text = self._texts[path]
            if name in text and (
                re.search(together, text)
                or (re.search(module_alone, text) and re.search(rf"\b{re.escape(name)}\b", text))
            ):
                yield path

    def _holding(self, word: str) -> list[str]:
        return [path for path, text in self._texts.items() if word in text]

    @cached_property
    def _texts(self) -> dict[str, str]:
        uses = self._evidence.uses
        paths = (path for path in uses if path[:1] != "<" and not path.endswith(".py"))
        return {p: self._read(p) for p in paths if any(use.how == "opened" for use in uses[p])}
