"""What a replay measured. Its fields are those of the JSON."""

from collections.abc import Sequence
from statistics import median

from msgspec import Struct

FORMAT = 1
STAGES = ("select", "prune", "shrink", "other")


class Side(Struct, frozen=True):
    """One run of FastCI, or of the full suite."""

    seconds: float  # of wall time
    gpu_seconds: float
    first_failure_seconds: float | None


class Comparison(Struct, frozen=True, kw_only=True):
    full: Side
    fastci: Side
    breaks: bool  # the full suite has a failure that the parent had not
    missed: bool  # and FastCI showed none of those
    failed_tests: tuple[str, ...] = ()  # those failures
    missed_tests: tuple[str, ...] = ()
    flaky_tests: tuple[str, ...] = ()  # would be those, but passed in a second full run


class Seeded(Comparison, frozen=True):
    fault: str


class Commit(Comparison, frozen=True):
    commit: str
    subject: str
    saved_seconds: dict[str, float]  # by stage
    lines_covered: int  # changed ones, by the full suite
    lines_kept: int  # those of them that FastCI covered
    recording_seconds: float  # of its parent and of itself
    calibration_seconds: float
    seeded: Seeded | None = None


class Totals(Struct, frozen=True):
    """Shares run from 0 to 1, and are None where there is nothing to divide by."""

    full_seconds: float
    fastci_seconds: float
    latency_saved: float | None
    gpu_time_saved: float | None
    stage_shares: dict[str, float | None]
    lines_covered: int
    lines_kept: int
    failures: int
    failures_missed: int
    first_failure_ratio: float | None  # the median
    recording_seconds: float
    calibration_seconds: float


class Replay(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    simulated_gpus: int = 0
    totals: Totals | None = None
    commits: tuple[Commit, ...] = ()
    skipped: dict[str, str] = {}  # by commit, why it could not be measured


def totals_of(commits: Sequence[Commit]) -> Totals:
    full, fastci = sum(c.full.seconds for c in commits), sum(c.fastci.seconds for c in commits)
    full_gpu = sum(each.full.gpu_seconds for each in commits)
    gpu_saved = full_gpu - sum(each.fastci.gpu_seconds for each in commits)
    failing = [each for c in commits for each in (c, c.seeded) if each and each.breaks]
    ratios = [
        ours / theirs
        for each in failing
        if (ours := each.fastci.first_failure_seconds) is not None
        and (theirs := each.full.first_failure_seconds)
    ]
    return Totals(
        full_seconds=round(full, 3),
        fastci_seconds=round(fastci, 3),
        latency_saved=_share(full - fastci, full),
        gpu_time_saved=_share(gpu_saved, full_gpu),
        stage_shares={
            stage: _share(sum(each.saved_seconds[stage] for each in commits), full - fastci)
            for stage in STAGES
        },
        lines_covered=sum(each.lines_covered for each in commits),
        lines_kept=sum(each.lines_kept for each in commits),
        failures=len(failing),
        failures_missed=sum(each.missed for each in failing),
        first_failure_ratio=round(median(ratios), 4) if ratios else None,
        recording_seconds=round(sum(each.recording_seconds for each in commits), 3),
        calibration_seconds=round(sum(each.calibration_seconds for each in commits), 3),
    )


def _share(part: float, whole: float) -> float | None:
    return round(part / whole, 4) if whole > 0 else None
