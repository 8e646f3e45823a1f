"""The kinds of flag that commands share, and what `--json` and `--save` do."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from equipact.errors import InputError
from equipact.render import to_json

_PLAIN = Parameter(negative=(), show_default=False)

Switch = Annotated[bool, _PLAIN]
Files = Annotated[tuple[Path, ...], _PLAIN]
Texts = Annotated[tuple[str, ...], _PLAIN]
# These also take several values after one flag.
FileList = Annotated[tuple[Path, ...], _PLAIN, Parameter(consume_multiple=True)]
TextList = Annotated[tuple[str, ...], _PLAIN, Parameter(consume_multiple=True)]


def show(report: Any, as_json: bool, paths: Sequence[Path]) -> None:
    print(to_json(report.to_dict()) if as_json else report)
    for path in paths:
        report.save(path)


def check_suffix(out: Path, *suffixes: str) -> None:
    if out.suffix.lower() not in suffixes:
        raise InputError(f"--out must be a file that ends in {', '.join(suffixes)}; got {out}.")
