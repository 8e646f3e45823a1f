"""A report as plain data, ready for any format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class Facts:
    """Labelled values, one to a line."""

    pairs: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Table:
    """Cells are shown with `str`. In a page, one that starts with a verdict takes its colour."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Code:
    """Source text. With `first_line` the lines are numbered, and line `marked` stands out."""

    text: str
    first_line: int | None = None
    marked: int | None = None

    def numbered(self) -> list[tuple[str, str]]:
        """(gutter, text) for each line. The marked line's gutter starts with `>`."""
        lines = self.text.splitlines()
        if self.first_line is None:
            return [("", line) for line in lines]
        width = len(str(self.first_line + len(lines) - 1))
        return [
            (f"{'>' if number == self.marked else ' '} {number:>{width}}  ", line)
            for number, line in enumerate(lines, self.first_line)
        ]


@dataclass(frozen=True)
class Picture:
    """A PNG image. The terminal leaves it out."""

    png: bytes
    caption: str


Block: TypeAlias = Heading | Paragraph | Bullets | Facts | Table | Code | Picture


@dataclass(frozen=True)
class Document:
    title: str
    blocks: Sequence[Block]
    verdict: str | None = None
