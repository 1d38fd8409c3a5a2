"""Hardware faults, from the timing of collectives. See docs/real-jobs.md."""

from c4.timing._diagnose import diagnose_timing
from c4.timing._records import Fault, Probe, Suspect, Timed, Transfer, Work
from c4.timing._stragglers import stage_loads, stragglers

__all__ = [
    "Fault",
    "Probe",
    "Suspect",
    "Timed",
    "Transfer",
    "Work",
    "diagnose_timing",
    "stage_loads",
    "stragglers",
]
