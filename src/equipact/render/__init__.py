"""Plain data to terminal text, HTML, Markdown and plots. Users' text always stays text."""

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
from equipact.render.files import report_format, save, to_json
from equipact.render.markdown import to_markdown
from equipact.render.page import to_html
from equipact.render.reportable import Reportable
from equipact.render.terminal import to_text

__all__ = [
    "Block",
    "Bullets",
    "Code",
    "Document",
    "Facts",
    "Heading",
    "Paragraph",
    "Picture",
    "Reportable",
    "Table",
    "report_format",
    "save",
    "to_html",
    "to_json",
    "to_markdown",
    "to_text",
]
