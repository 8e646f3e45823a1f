"""What every report can do."""

import os
from abc import ABC, abstractmethod
from typing import Any

from equipact.render.document import Document
from equipact.render.files import report_format, save
from equipact.render.terminal import to_text


class Reportable(ABC):
    """A result that prints and saves itself, from its `document` and its `to_dict`.

    The module that builds the document imports the report's class for annotations only.
    """

    @abstractmethod
    def to_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def document(self, *, pictures: bool) -> Document:
        """The report's blocks. Plots are slow to draw, so they are made only with `pictures`."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as .html, .md, .json or .txt."""
        pictures = report_format(path) in (".html", ".md")
        save(self.document(pictures=pictures), self.to_dict(), path)

    def __str__(self) -> str:
        return to_text(self.document(pictures=False))
