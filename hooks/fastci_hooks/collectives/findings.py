"""What the check reports, and the comment that silences it."""

import ast
import io
import re
import tokenize
from collections.abc import Iterable
from importlib.util import decode_source
from typing import Literal, NamedTuple

_IGNORE = re.compile(r"#\s*fastci\s*:\s*ignore\b\s*(\[(?P<rules>[^]]*))?", re.IGNORECASE)


class Finding(NamedTuple):
    rule: Literal["rank-only-collective", "unwaited-work", "used-before-wait"]
    node: ast.expr
    message: str
    cause: ast.expr | None = None  # the comment may stand there too


def unsilenced(findings: Iterable[Finding], source: bytes) -> list[Finding]:
    """In order, with one for each place and rule."""
    found = {(each.node.lineno, each.node.col_offset, each.rule): each for each in findings}
    comments = _comments(source) if found else {}
    return [found[place] for place in sorted(found) if not _is_silenced(found[place], comments)]


def _comments(source: bytes) -> dict[int, str | None]:
    """The rules that each line's comment names; None for all."""
    tokens = tokenize.generate_tokens(io.StringIO(decode_source(source)).readline)
    return {
        token.start[0]: match["rules"]
        for token in tokens
        if token.type == tokenize.COMMENT and (match := _IGNORE.search(token.string))
    }


def _is_silenced(finding: Finding, comments: dict[int, str | None]) -> bool:
    return any(
        rules is None or finding.rule in re.findall(r"[\w-]+", rules.lower())
        for node in filter(None, (finding.node, finding.cause))
        for line, rules in comments.items()
        if node.lineno <= line <= (node.end_lineno or node.lineno)
    )
