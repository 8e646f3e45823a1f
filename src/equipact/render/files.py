"""Saving a report in the format that its file name asks for."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from equipact.errors import InputError
from equipact.render.document import Document
from equipact.render.markdown import to_markdown
from equipact.render.page import to_html
from equipact.render.terminal import to_text

_WRITERS = {".html": to_html, ".md": to_markdown, ".txt": to_text}


def report_format(path: str | os.PathLike[str]) -> str:
    """The suffix of a report's file name. Call it before long work, to fail early."""
    suffix = Path(path).suffix.lower()
    if suffix not in (*_WRITERS, ".json"):
        raise InputError(
            f"Cannot save a report as {path}. End the name in .html, .json, .md or .txt."
        )
    return suffix


def to_json(data: Mapping[str, Any]) -> str:
    """Strict JSON: NaN and infinity become null."""
    return json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None), indent=2)


def save(document: Document, data: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write `data` to a .json file, or `document` to a .html, .md or .txt file."""
    suffix = report_format(path)
    text = to_json(data) + "\n" if suffix == ".json" else _WRITERS[suffix](document)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")
