"""A document as Markdown."""

import base64
import re

from equipact.render.document import (
    Block,
    Bullets,
    Code,
    Document,
    Facts,
    Heading,
    Paragraph,
    Picture,
    Table,
)

# An underscore inside a word has no meaning in Markdown, and is left readable.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])|^[-+=](?=\s|[-=]|$)")


def to_markdown(document: Document) -> str:
    parts = [f"# {_escape(document.title)}"]
    if document.verdict:
        parts.append(f"**Verdict: {_escape(document.verdict)}**")
    return "\n\n".join(part for part in (*parts, *map(_block, document.blocks)) if part) + "\n"


def _escape(text: object) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(str(text).split()))


def _block(block: Block) -> str:
    match block:
        case Heading(text):
            return f"## {_escape(text)}"
        case Paragraph(text):
            return _escape(text)
        case Bullets(items):
            return "\n".join(f"- {_escape(item)}" for item in items)
        case Facts(pairs):
            return "\n".join(f"- **{_escape(label)}:** {_escape(value)}" for label, value in pairs)
        case Table(header, rows):
            lines = [map(_escape, header), ["---"] * len(header), *(map(_escape, r) for r in rows)]
            return "\n".join(f"| {' | '.join(line)} |" for line in lines)
        case Code(text):
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            return "\n".join([fence, *map("".join, block.numbered()), fence])
        case Picture(png, caption):
            return f"![{_escape(caption)}](data:image/png;base64,{base64.b64encode(png).decode()})"
