"""A file's statements as coverage.py counts them, so that any set of lines can be scored."""

from msgspec import Struct

from fastci_action.source.lines import Lines, lines_of, numbers_in, packed, unpacked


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
        for line in numbers_in(lines & continued):
            while continued >> line & 1:
                line -= 1
            lines |= 1 << line
        return lines & self.lines
