"""A file's statements as coverage.py counts them, so that any set of lines can be scored."""

from msgspec import Struct

from fastci_action.source.lines import Lines, lines_of, packed, unpacked


class Statements(Struct, frozen=True, array_like=True):
    packed_lines: bytes
    packed_continued: bytes  # lines that belong to the statement on the line before

    @classmethod
    def of(cls, statements: list[int], continued: list[int]) -> "Statements":
        return cls(packed(lines_of(statements)), packed(lines_of(continued)))

    @property
    def lines(self) -> Lines:
        return unpacked(self.packed_lines)

    def among(self, lines: Lines) -> Lines:
        """The statements that have one of these lines, each by its first."""
        continued = unpacked(self.packed_continued)
        step = 1
        while lines & continued:  # a table may be one statement of thousands of lines
            lines |= (lines & continued) >> step
            continued &= continued << step
            step *= 2
        return lines & self.lines
