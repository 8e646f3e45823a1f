"""A document as plain text."""

import re
import textwrap

from equipact.render.document import (
    Block,
    Bullets,
    Code,
    Document,
    Facts,
    Heading,
    Paragraph,
    Table,
)

WIDTH = 100
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def to_text(document: Document) -> str:
    title = f"{document.verdict.upper()}: {document.title}" if document.verdict else document.title
    parts = [_wrap(title), *map(_block, document.blocks)]
    # Users' names must not drive the terminal.
    return _CONTROL.sub(" ", "\n\n".join(part for part in parts if part))


def _wrap(text: str, prefix: str = "") -> str:
    return textwrap.fill(
        text,
        WIDTH,
        initial_indent=prefix,
        subsequent_indent=" " * len(prefix),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _block(block: Block) -> str:
    match block:
        case Heading(text) | Paragraph(text):
            return _wrap(text)
        case Bullets(items):
            return "\n".join(_wrap(item, "- ") for item in items)
        case Facts(pairs):
            width = max((len(label) for label, _ in pairs), default=0) + 2
            return "\n".join(_wrap(str(value), label.ljust(width)) for label, value in pairs)
        case Table(header, rows):
            cells = [[str(cell) for cell in row] for row in (header, *rows)]
            widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
            return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
        case Code():
            return "\n".join(f"  {gutter}{line.expandtabs(4)}" for gutter, line in block.numbered())
    return ""
