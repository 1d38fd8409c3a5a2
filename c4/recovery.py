"""Whether a fault is one that new hardware cures, and which nodes to replace for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from c4 import _wording as say
from c4._records import Diagnosis

__all__ = ["Decision", "decide"]


@dataclass(frozen=True)
class Decision:
    """The job is restarted if any node is replaced, so the spares also cap its restarts."""

    replaced: Mapping[str, str]  # the spare for each node that is isolated
    message: str


def decide(diagnosis: Diagnosis, nodes: Mapping[int, str], spares: Sequence[str]) -> Decision:
    """`nodes` gives each rank's, and `spares` are taken in order."""
    faulty = list(dict.fromkeys(nodes[rank] for rank in diagnosis.ranks))
    if _is_in_the_code(diagnosis):
        return Decision({}, "Not restarted: the fault is in the code, which no spare would cure.")
    if not faulty:
        return Decision({}, "Not restarted: no node is known to be at fault.")
    if len(faulty) > len(spares):
        return Decision({}, f"Not restarted: too few spares are left for {say.listed(faulty)}.")
    replaced = dict(zip(faulty, spares, strict=False))
    moves = [f"{spare} in place of {node}" for node, spare in replaced.items()]
    return Decision(replaced, f"Restarted with {say.listed(moves)}.")


def _is_in_the_code(diagnosis: Diagnosis) -> bool:
    """A rank that finished or raised chose to. One that died or went still did not."""
    culprits = (each for each in diagnosis.cohorts if set(each.ranks) & set(diagnosis.ranks))
    return diagnosis.kind in ("mismatch", "deadlock", "race") or any(
        each.state == "finished" or (each.state == "crashed" and each.stack) for each in culprits
    )
