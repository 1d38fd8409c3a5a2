"""Shows long work on standard error: a bar on a terminal, plain lines elsewhere."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastci_action.execute.events import Finished
from fastci_action.support.redaction import redacted
from fastci_action.support.text import printable

_NOTABLE_SECONDS = 1.0
_MOST_FAILURES = 5  # the report sums up the others


class Progress:
    def __init__(self) -> None:
        self._advance: Callable[[], None] = lambda: None
        self._failures = 0

    @contextmanager
    def stage(self, title: str, total: int | None = None) -> Iterator[None]:
        print(f"fastci: {title}", file=sys.stderr, flush=True)
        if not sys.stderr.isatty():
            yield
            return
        from rich import console, progress

        columns = [progress.SpinnerColumn(), progress.TimeElapsedColumn()]
        if total:
            columns += [progress.BarColumn(), progress.MofNCompleteColumn()]
        with progress.Progress(
            *columns, console=console.Console(stderr=True), transient=True
        ) as bar:
            task = bar.add_task(title, total=total)
            self._advance = lambda: bar.advance(task)
            yield

    def finished(self, test: Finished) -> None:
        self._advance()
        self._failures += test.outcome == "failed"
        is_news = test.outcome == "failed" and self._failures <= _MOST_FAILURES
        if is_news or test.seconds >= _NOTABLE_SECONDS:
            line = f"  {test.outcome:7} {test.seconds:5.1f} s  {printable(redacted(test.id))}"
            print(line, file=sys.stderr, flush=True)
