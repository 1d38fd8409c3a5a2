"""Aligns two outlines of a file, statement by statement."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cached_property
from itertools import islice

from fastci_action.source.lines import Lines, numbers_in, span
from fastci_action.source.outline import Outline, Place, Statement

Block = Sequence[Statement]
Parents = tuple[Statement, ...]


@dataclass(frozen=True)
class Edit:
    """Statements that went and came at one spot.

    With `is_header`, one def or class stays under a new header, and its body has edits of its own.
    """

    old: tuple[Place, ...]
    new: tuple[Place, ...]
    # Statements of the old version: only a run through one of them can meet the difference.
    witnesses: tuple[Place, ...]
    is_header: bool = False

    @property
    def place(self) -> Place:
        return (self.new or self.old)[0]

    @property
    def is_signature(self) -> bool:
        if not self.is_header:
            return False
        before, after = self.old[0].statement, self.new[0].statement
        return after.kind == "def" and before.decoration == after.decoration

    @property
    def new_statements(self) -> list[Statement]:
        if self.is_header:
            return [self.new[0].statement]
        return [each for place in self.new for each in place.statement.walk()]


@dataclass
class Diff:
    edits: list[Edit] = field(default_factory=list)
    kept: list[tuple[Statement, Statement]] = field(default_factory=list)
    docs_differ: bool = False
    redocumented: list[Place] = field(default_factory=list)  # in the old version
    is_reordered: bool = False  # at the top level, where the order can break an import

    def carry(self, lines: Lines) -> Lines:
        """Where lines that ran in the old version are now, if they still exist."""
        carried = lines & 1  # line 0 is the file itself
        for line in numbers_in(lines):
            carried |= self._moves.get(line, 0)
        return carried

    def line_of(self, line: int) -> int | None:
        moved = self._moves.get(line, 0)
        return (moved & -moved).bit_length() - 1 if moved else None

    @cached_property
    def _moves(self) -> dict[int, Lines]:
        """To the first line of each statement that had the line."""
        moves: dict[int, Lines] = defaultdict(int)
        for old, new in self.kept:
            for (first, last), (now, _) in zip(old.starts, new.starts, strict=False):
                for line in range(first, last + 1):
                    moves[line] |= 1 << now
        return moves


def diff(old: Outline, new: Outline) -> Diff:
    result = Diff(docs_differ=old.doc != new.doc)
    _align(result, old.body, new.body, (), ())
    return result


def reworded(old: bytes, new: bytes) -> Lines:
    """The lines of `old` whose text differs, or that have new ones before them."""
    lines = 0
    matcher = SequenceMatcher(None, old.splitlines(), new.splitlines())
    for tag, start, end, _, _ in matcher.get_opcodes():
        if tag != "equal":
            lines |= span(start + 1, max(end, start + 1))
    return lines


def displaced(before: Sequence[str], after: Sequence[str]) -> set[str]:
    """Those in both that have changed places with another."""
    common = set(before).intersection(after)
    ranks = {
        name: rank for rank, name in enumerate(n for n in dict.fromkeys(before) if n in common)
    }
    found, highest = set(), -1
    for position, name in enumerate(n for n in dict.fromkeys(after) if n in common):
        highest = max(highest, ranks[name])
        if not position == ranks[name] == highest:
            found.add(name)
    return found


def _align(
    result: Diff, old: Block, new: Block, old_parents: Parents, new_parents: Parents
) -> None:
    def keep(before: Statement, after: Statement) -> None:
        result.kept.append((before, after))
        if before.doc != after.doc:
            result.docs_differ = True
            result.redocumented.append(Place(before, old_parents))
        for blocks in zip(before.blocks, after.blocks, strict=True):
            _align(result, *blocks, (*old_parents, before), (*new_parents, after))

    def edit(went: Block, came: Block, witnesses: Sequence[Place], is_header: bool = False) -> None:
        before = tuple(Place(each, old_parents) for each in went)
        after = tuple(Place(each, new_parents) for each in came)
        result.edits.append(Edit(before, after, tuple(witnesses), is_header))

    old_rest, new_rest = list(old), list(new)
    if not any(parent.kind == "def" for parent in old_parents):
        if [each.fingerprint for each in old] != [each.fingerprint for each in new]:
            result.is_reordered = True
        in_class = any(parent.kind == "class" for parent in old_parents)
        paired = set()
        for before, after in _pairs_by_name(old, new, in_class):
            paired |= {before, after}
            if before.fingerprint != after.fingerprint:
                edit([before], [after], [Place(before, old_parents)], is_header=True)
            keep(before, after)
        old_rest = [each for each in old if each not in paired]
        new_rest = [each for each in new if each not in paired]

    prints = [[each.fingerprint for each in block] for block in (old_rest, new_rest)]
    matcher = SequenceMatcher(None, prints[0], prints[1], autojunk=False)
    for tag, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        went, came = old_rest[old_start:old_end], new_rest[new_start:new_end]
        if tag == "equal":
            for pair in zip(went, came, strict=True):
                keep(*pair)
        else:
            edit(went, came, _witnesses(old_rest, old_start, old_end, old_parents))


def _pairs_by_name(old: Block, new: Block, in_class: bool) -> Iterator[tuple[Statement, Statement]]:
    """Definitions whose position does not matter, and those that kept their name and place."""
    before, after = _bound_once(old), _bound_once(new)
    common = [name for name in before if name in after and before[name].kind == after[name].kind]
    moved = displaced(*([_key(each) for each in block if _acts(each)] for block in (old, new)))
    for name in common:
        first, second = before[name], after[name]
        if first.kind in ("def", "class"):
            if name not in moved:
                yield first, second
        elif first.fingerprint == second.fingerprint and not (in_class or first.reads):
            is_import = first.kind == "import"
            if not is_import or _effects_before(first, old) == _effects_before(second, new):
                yield first, second


def _acts(statement: Statement) -> bool:
    """A decorator or a base class may register a definition, and then the order counts."""
    if statement.kind == "def":
        return not (statement.is_plain or statement.is_only_marked)
    return bool(statement.reads)


def _key(statement: Statement) -> str:
    return statement.name if statement.kind in ("def", "class") else statement.fingerprint


def _effects_before(statement: Statement, block: Block) -> set[str]:
    """Such as setting an environment variable that the imported module reads."""
    earlier = block[: block.index(statement)]
    return {each.fingerprint for each in earlier if each.kind == "expression" or each.writes}


def _bound_once(block: Block) -> dict[str, Statement]:
    places = (place for each in block for place in Place(each).walk(enter_functions=False))
    counts = Counter(name for place in places if not place.owner for name in place.statement.binds)
    return {
        each.binds[0]: each for each in block if len(each.binds) == 1 and counts[each.binds[0]] == 1
    }


def _witnesses(block: Block, start: int, end: int, parents: Parents) -> list[Place]:
    """The replaced statements, or else the nearest one that shows that the spot was come to."""
    neighbours = (
        each for each in (*block[end:], *reversed(block[:start])) if each.kind != "silent"
    )
    found = [each for each in block[start:end] if each.kind != "silent"] or list(
        islice(neighbours, 1)
    )
    if found or not parents:
        return [Place(each, parents) for each in found]
    return [Place(parents[-1], parents[:-1])]
