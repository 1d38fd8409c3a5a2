"""Draws who waits for whom."""

import re

from c4 import _wording as say
from c4._records import Cohort, Diagnosis

# More is unreadable. Mermaid itself refuses over 500 edges or 50,000 characters.
_MOST_COHORTS = 16
_LONGEST_LINE = 160
# Mermaid takes a line with "direction TB" anywhere in it for a statement.
_NOT_PLAIN = re.compile(r"[^A-Za-z0-9, ]|(?<=direction) ")


def wait_graph(diagnosis: Diagnosis) -> str:
    """A Mermaid flowchart with the culprits outlined, or "" if no rank waits for another.

    It holds no backtick, so it can go in a fenced block as it is.
    """
    if not any(cohort.waits_for for cohort in diagnosis.cohorts):
        return ""
    shown, left_out = diagnosis.cohorts[:_MOST_COHORTS], diagnosis.cohorts[_MOST_COHORTS:]
    if left_out:
        others = tuple(rank for cohort in left_out for rank in cohort.ranks)
        awaited = tuple({rank for cohort in left_out for rank in cohort.waits_for} - set(others))
        shown += (Cohort(others, "not shown", waits_for=awaited),)
    place = {rank: index for index, cohort in enumerate(shown) for rank in cohort.ranks}
    culprits = set(diagnosis.ranks)
    lines = ["flowchart LR"]
    for index, cohort in enumerate(shown):
        lines.append(f'n{index}["{_text(say.ranks(cohort.ranks))}<br>{_text(cohort.doing)}"]')
        targets = sorted({place[rank] for rank in cohort.waits_for if rank in place})
        lines += [f"n{index} -->|waits for| n{target}" for target in targets]
        if culprits.issuperset(cohort.ranks):
            lines.append(f"style n{index} stroke:#d1242f,stroke-width:3px")
    return "\n  ".join(lines)


def _text(text: str) -> str:
    """Entity codes keep it from being read as Mermaid, Markdown or HTML."""
    if len(text) > _LONGEST_LINE:
        text = f"{text[: _LONGEST_LINE // 2]}…{text[-_LONGEST_LINE // 2 :]}"
    return _NOT_PLAIN.sub(
        lambda found: f"#{ord(found[0] if found[0].isprintable() else ' ')};", text
    )
