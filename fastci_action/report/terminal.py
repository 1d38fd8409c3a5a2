"""The report on a terminal or in a log. The user's text is never read as markup."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from fastci_action.report import training, wording
from fastci_action.report.model import Entry, Report
from fastci_action.report.sections import FailureGroup, group_failures
from fastci_action.support.redaction import redacted
from fastci_action.support.text import printable

_MOST_ROWS = 20
_FEW = 5
_MOST_GROUPS = 3
_LINES_OF_OUTPUT = 25
_LONGEST_ERROR = 200
_STYLES = {"passed": "green", "failed": "red", "missing": "red", "planned": "blue"}


class Terminal:
    def __init__(self) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)

    def line(self, text: str = "", style: str = "") -> None:
        self._console.print(redacted(text), style=style)

    def diff(self, patch: str) -> None:
        for text in patch.splitlines():
            if not text.startswith(("diff ", "index ", "--- ", "@@ ")):
                style = (
                    "bold"
                    if text.startswith("+++ ")
                    else {"+": "green", "-": "red"}.get(text[:1], "")
                )
                self.line(text.removeprefix("+++ b/"), style)

    def errors(self, errors: Iterable[str]) -> None:
        for error in redacted(list(errors)):
            title, _, output = error.partition("\n")
            self.line()
            self.line(printable(title), "bold red")
            self._indented(output.splitlines()[-_LINES_OF_OUTPUT:])

    def failures(self, tests: Sequence[Entry]) -> None:
        """Each group is shown once. Secrets must have been masked."""
        found, old = group_failures(tests)
        for group in found[:_MOST_GROUPS]:
            self._group(group)
        others = [alike for group in found[_MOST_GROUPS:] for alike in group.by_error]
        self._briefly("Other failures:", others, _MOST_ROWS)
        self._briefly("Already failing on the base:", old, _FEW)

    def _group(self, group: FailureGroup) -> None:
        (first, *alike), *other_errors = group.by_error
        self.line()
        if suspect := group.suspect:
            heading = f"{wording.suspect_heading(suspect, len(group.tests))} {suspect.location}"
            self.line(printable(heading), "bold red")
            self._indented([_brief(suspect.code)] * bool(suspect.code))
            self.line()
        self.line(printable(f"{first.id} {wording.result(first)}"), "bold red")
        findings = [
            f"{each.kind.capitalize()} at {each.location or 'an unknown line'}: {each.message}"
            for each in first.diagnoses
        ]
        self._indented(findings or (first.output or first.message).splitlines()[-_LINES_OF_OUTPUT:])
        self._briefly("Likewise:", [*filter(None, [alike]), *other_errors], 2 * _FEW)

    def _briefly(self, title: str, by_error: Sequence[Sequence[Entry]], most: int) -> None:
        if by_error:
            self.line()
            self.line(title, "bold")
        for first, *alike in by_error[:most]:
            name = first.id + f" and {len(alike):,} more" * bool(alike)
            said = f"{name} {wording.result(first)}: {_brief(wording.short_error(first))}"
            self.line(f"  {printable(said)}")
        if left := sum(map(len, by_error[most:])):
            self.line(f"  and {left:,} more")

    def _indented(self, lines: Iterable[str]) -> None:
        for text in lines:
            self._console.print(Text("  ") + Text.from_ansi(text))

    def report(self, report: Report) -> None:
        self.errors(report.errors)
        self.failures(report.tests)
        self._training(report.tests)
        self._ranking(report)
        self.line()
        for note in report.notes:
            self.line(printable(note), "yellow")
        self._coverage(report)
        if report.verdict == "passed" and (places := report.unchecked):
            named = ", ".join(places[:_FEW]) + ", …" * (len(places) > _FEW)
            self.line(printable(f"No test that reaches {named} ran to a result."), "yellow")
        for saving in wording.savings(report):
            self.line(saving)
        if report.shadow:
            self.line(wording.shadow(report), "red" if report.shadow.missed else "")
        self.line(wording.verdict(report), f"bold {_STYLES.get(report.standing, 'yellow')}")

    def _training(self, tests: Sequence[Entry]) -> None:
        self.remarks("Training differs from the base's:", training.changes(tests))
        self.remarks("Faults of training that are not new:", training.known_faults(tests))
        if said := training.numerics(tests):
            self.line()
            self.line(said)

    def remarks(self, title: str, remarks: Sequence[training.Remark]) -> None:
        if remarks:
            self.line()
            self.line(title, "bold yellow")
        for kind, location, message, (first, *alike) in remarks[: 2 * _FEW]:
            self.line(
                printable(f"  {kind.capitalize()} at {location or 'an unknown line'}: {message}")
            )
            self.line(
                printable(f"    in {first.id}" + f" and {len(alike):,} more" * bool(alike)), "dim"
            )
        if left := remarks[2 * _FEW :]:
            self.line(f"  and {len(left):,} more")

    def _ranking(self, report: Report) -> None:
        """Of the tests that do not fail the run. Beside failures, they matter little."""
        selected = [e for e in report.tests if e.decision != "unaffected" and not e.fails_the_run]
        most = _FEW if report.verdict == "failed" else _MOST_ROWS
        if selected:
            self.line()
            self.line("Risk  Test", "bold")
        for entry in selected[:most]:
            result = Text(wording.result(entry), _STYLES.get(entry.outcome or "", "yellow"))
            self._console.print(f"{entry.risk:.2f} ", printable(entry.id), result)
            details = [
                ", ".join(entry.risk_factors),
                wording.workload(entry),
                f"simulated GPU memory {wording.memory(entry)}" * bool(entry.peak_gpu_bytes),
                entry.stand_in and f"see {entry.stand_in}",
            ]
            reason = printable(wording.reason(report, entry))
            rest = printable("".join(f"; {each}" for each in details if each))
            self._console.print(Text.assemble(f"        {reason}", (rest, "dim")))
        if len(selected) > most:
            self.line(f"and {len(selected) - most:,} more, which --json lists")

    def _coverage(self, report: Report) -> None:
        coverage = report.coverage
        if coverage.head_percent is None or report.shard:
            return
        base, head, patch = map(
            wording.percent, (coverage.base_percent, coverage.head_percent, coverage.patch_percent)
        )
        self.line(f"Coverage: base {base}, head {head}{wording.delta(coverage)}, patch {patch}")
        for path, lines in list(coverage.uncovered.items())[:_MOST_ROWS]:
            self.line(f"  not run: {printable(path)}: {wording.ranges(lines)}")


def _brief(text: str) -> str:
    text = printable(text)
    return text[:_LONGEST_ERROR] + "…" * (len(text) > _LONGEST_ERROR)
