"""A replay in words, and as a chart."""

from pathlib import Path

from fastci_action.replay.model import Commit, Comparison, Replay
from fastci_action.report.wording import duration
from fastci_action.support.text import printable


def line_of(commit: Commit) -> str:
    parts = [
        f"{commit.commit[:8]} {commit.fastci.seconds:6.1f} s of {commit.full.seconds:6.1f} s",
        f"lines {commit.lines_kept}/{commit.lines_covered}",
        _verdict("failure", commit),
        _verdict("seeded fault", commit.seeded),
        printable(commit.subject)[:60],
    ]
    return "  ".join(filter(None, parts))


def _verdict(what: str, pair: Comparison | None) -> str:
    if not pair or not pair.breaks:
        return f"flaky: {printable(pair.flaky_tests[0])}" if pair and pair.flaky_tests else ""
    first = "".join(f" ({printable(test)})" for test in pair.missed_tests[:1])
    return f"{what} MISSED{first}" if pair.missed else f"{what} caught"


def summary(replay: Replay) -> list[str]:
    totals = replay.totals
    assert totals
    stages = (
        f"{stage.replace('shrink', 'reduce')} {_percent(share)}"
        for stage, share in totals.stage_shares.items()
    )
    ratio = totals.first_failure_ratio
    return [
        f"Latency saved: {_percent(totals.latency_saved)} ({duration(totals.fastci_seconds)} "
        f"against {duration(totals.full_seconds)} for the full suite)",
        f"Each stage's share of that: {', '.join(stages)}",
        f"GPU time saved{' (simulated)' * bool(replay.simulated_gpus)}: "
        + _percent(totals.gpu_time_saved),
        f"Changed lines still covered: {totals.lines_kept:,} of {totals.lines_covered:,}",
        f"Failures missed: {totals.failures_missed:,} of {totals.failures:,}",
        "Time to the first failure: "
        + ("n/a" if ratio is None else f"{ratio:.2f} of the full suite's, in the median"),
        f"On the default branch: {duration(totals.recording_seconds)} of recording, "
        f"{duration(totals.calibration_seconds)} of calibration",
    ]


def chart(replay: Replay) -> str:
    import jinja2

    source = Path(__file__).with_name("chart.svg.j2").read_text(encoding="utf-8")
    template: jinja2.Template = jinja2.Template(
        source, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    longest = max(max(each.full.seconds, each.fastci.seconds) for each in replay.commits)
    return template.render(
        commits=replay.commits, title=summary(replay)[0], longest=longest, printable=printable
    )


def _percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"
