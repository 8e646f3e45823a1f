"""Figures, drawn without pyplot so that the user's backend and settings stay as they are."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING

from equipact.render.document import Picture

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def figure(width: float = 6.0, height: float = 3.2) -> Figure:
    """An empty figure of this size in inches."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def plain(text: str) -> str:
    """Users' text for a label, kept from being read as a formula."""
    return text.replace("$", r"\$")


def picture(drawn: Figure, caption: str) -> Picture:
    buffer = io.BytesIO()
    drawn.savefig(buffer, format="png", dpi=120)
    return Picture(buffer.getvalue(), caption)
