"""The kinds of flag that commands share, and what `--json` and `--save` do."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from equipact.render import report_format, to_json

_PLAIN = Parameter(negative=(), show_default=False)

Switch = Annotated[bool, _PLAIN]
Files = Annotated[tuple[Path, ...], _PLAIN]
Texts = Annotated[tuple[str, ...], _PLAIN]
# These also take several values after one flag.
FileList = Annotated[tuple[Path, ...], _PLAIN, Parameter(consume_multiple=True)]
TextList = Annotated[tuple[str, ...], _PLAIN, Parameter(consume_multiple=True)]


def check_saves(paths: Sequence[Path], *other_suffixes: str) -> None:
    """Refuse a `--save` of no known format, or over a run's file, before any work is done."""
    for path in paths:
        if path.suffix.lower() not in other_suffixes:
            report_format(path)
        from equipact.data.run_files import check_not_own

        check_not_own(path)


def show(report: Any, as_json: bool, paths: Sequence[Path]) -> None:
    print(to_json(report.to_dict()) if as_json else report)
    for path in paths:
        report.save(path)
