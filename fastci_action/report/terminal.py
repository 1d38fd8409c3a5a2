"""The report on a terminal or in a log. The user's text is never read as markup."""

from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from c4 import Diagnosis
from fastci_action.report import wording
from fastci_action.report.model import Report

_MOST_ROWS = 20
_MOST_FAILURES = 5
_LINES_OF_OUTPUT = 25
_STYLES = {"passed": "green", "failed": "red", "missing": "red", "planned": "blue"}


class Terminal:
    def __init__(self) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)

    def line(self, text: str = "", style: str = "") -> None:
        self._console.print(text, style=style)

    def diff(self, patch: str) -> None:
        for text in patch.splitlines():
            if not text.startswith(("diff ", "index ", "--- ", "@@ ")):
                style = (
                    "bold"
                    if text.startswith("+++ ")
                    else {"+": "green", "-": "red"}.get(text[:1], "")
                )
                self.line(text.removeprefix("+++ b/"), style)

    def failure(self, title: str, diagnoses: Iterable[Diagnosis], output: str) -> None:
        self.line()
        self.line(wording.printable(title), "bold red")
        findings = [
            f"{each.kind.capitalize()} at {each.location or 'an unknown line'}: {each.message}"
            for each in diagnoses
        ]
        for text in findings or output.splitlines()[-_LINES_OF_OUTPUT:]:
            self._console.print(Text("  ") + Text.from_ansi(text))

    def report(self, report: Report) -> None:
        for error in report.errors:
            title, _, output = error.partition("\n")
            self.failure(title, (), output)
        failures = [entry for entry in report.tests if entry.fails_the_run]
        for entry in failures[:_MOST_FAILURES]:
            title = f"{entry.id} {wording.result(entry)}"
            self.failure(title, entry.diagnoses, entry.output or entry.message)
        self._ranking(report)
        self.line()
        for note in report.notes:
            self.line(wording.printable(note), "yellow")
        self._coverage(report)
        if any(entry.seconds is not None for entry in report.tests):
            for saving in wording.savings(report):
                self.line(saving)
        if report.shadow:
            self.line(wording.shadow(report), "red" if report.shadow.missed else "")
        self.line(wording.verdict(report), f"bold {_STYLES[report.verdict]}")

    def _ranking(self, report: Report) -> None:
        selected = [entry for entry in report.tests if entry.decision != "unaffected"]
        if selected:
            self.line()
            self.line("Risk  Test", "bold")
        for entry in selected[:_MOST_ROWS]:
            result = Text(wording.result(entry), _STYLES.get(entry.outcome or "", "yellow"))
            self._console.print(f"{entry.risk:.2f} ", wording.printable(entry.id), result)
            details = [
                wording.reason(report, entry),
                ", ".join(entry.risk_factors),
                wording.workload(entry),
                f"simulated GPU memory {wording.memory(entry)}" * bool(entry.peak_gpu_bytes),
                entry.stand_in and f"see {entry.stand_in}",
            ]
            self.line("        " + wording.printable("; ".join(filter(None, details))), "dim")
        if len(selected) > _MOST_ROWS:
            self.line(f"and {len(selected) - _MOST_ROWS:,} more, which --json lists")

    def _coverage(self, report: Report) -> None:
        coverage = report.coverage
        if coverage.head_percent is None or report.shard:
            return
        base, head, patch = map(
            wording.percent, (coverage.base_percent, coverage.head_percent, coverage.patch_percent)
        )
        self.line(f"Coverage: base {base}, head {head}{wording.delta(coverage)}, patch {patch}")
        for path, lines in list(coverage.uncovered.items())[:_MOST_ROWS]:
            self.line(f"  not run: {wording.printable(path)}: {wording.ranges(lines)}")
