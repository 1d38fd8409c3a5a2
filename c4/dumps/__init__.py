"""Diagnoses a real job from the files that it left. See docs/real-jobs.md."""

from c4.dumps._files import Skipped
from c4.dumps._folder import Findings, diagnose_folder
from c4.dumps._recorder import Unreadable
from c4.dumps._request import dump_environment, request_dumps

__all__ = [
    "Findings",
    "Skipped",
    "Unreadable",
    "diagnose_folder",
    "dump_environment",
    "request_dumps",
]
