"""C4: finds the culprit in a distributed job from records of its communication.

After Dong et al., "Enhancing Large-Scale AI Training Efficiency: The C4 Solution" (HPCA 2025).
"""

from c4._agreement import disagreeing
from c4._graph import wait_graph
from c4._mismatches import describe_garbling
from c4._records import Cohort, Diagnosis, Failure, Group, Operation, Race, Rank
from c4._rules import describe_stall, diagnose, diagnose_races
from c4._wording import ranks as name_ranks

__all__ = [
    "Cohort",
    "Diagnosis",
    "Failure",
    "Group",
    "Operation",
    "Race",
    "Rank",
    "describe_garbling",
    "describe_stall",
    "diagnose",
    "diagnose_races",
    "disagreeing",
    "name_ranks",
    "wait_graph",
]
