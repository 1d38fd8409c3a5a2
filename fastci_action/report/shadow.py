"""Shadow mode: after FastCI's own run every other test runs too, and the two are compared."""

from msgspec import structs

from fastci_action.report.build import cost_of
from fastci_action.report.model import Cost, Entry, Report, Shadow, Spared


def compared(alone: Report, whole: Report) -> Report:
    """`whole`, with what `alone` would have saved and missed."""
    before = {entry.id: entry for entry in alone.tests}
    tests = tuple(structs.replace(e, spared=_spared(before.get(e.id))) for e in whole.tests)
    missed = sum(entry.was_missed for entry in tests) + len({*whole.errors} - {*alone.errors})
    assert alone.verdict != "planned"
    full_suite = cost_of((entry.seconds or 0, entry.gpus) for entry in tests)
    as_it_ran = round(whole.startup_seconds + full_suite.seconds, 3)
    return structs.replace(
        whole,
        shadow=Shadow(alone.verdict, alone.spent or Cost(), missed, alone.elapsed_seconds),
        full_suite=full_suite,
        # The estimate is the lower where xdist shares the tests among workers.
        full_suite_seconds=min(as_it_ran, whole.full_suite_seconds or as_it_ran),
        tests=tests,
    )


def _spared(entry: Entry | None) -> Spared | None:
    """FastCI has no entry for a test that it did not know to exist."""
    if not entry or entry.decision != "run":
        return "pruned" if entry and entry.decision == "pruned" else "unaffected"
    if entry.outcome == "deferred":
        return "deferred"
    return "shrunk" if entry.workload and entry.outcome == "passed" else None
