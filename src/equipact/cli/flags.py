"""The kinds of flag that commands share, and what `--json` and `--save` do."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from equipact.errors import InputError
from equipact.render import report_format, to_json

_PLAIN = Parameter(negative=(), show_default=False)

Switch = Annotated[bool, _PLAIN]
Files = Annotated[tuple[Path, ...], _PLAIN]
Texts = Annotated[tuple[str, ...], _PLAIN]
# These also take several values after one flag.
FileList = Annotated[tuple[Path, ...], _PLAIN, Parameter(consume_multiple=True)]
TextList = Annotated[tuple[str, ...], _PLAIN, Parameter(consume_multiple=True)]


@Parameter(name="*", group="Energies, forces and stress in structure files")
@dataclass(frozen=True, kw_only=True)
class LabelOptions:
    """The keys and units of a potential's labels.

    Parameters
    ----------
    energy_key
        The label of the energy: by default a run's own, energy or REF_energy. The other keys follow
        its prefix.
    force_key
        The label of the forces.
    stress_key
        The label of the stress.
    virial_key
        The label of the virial.
    energy_unit
        The unit of energies, in files that state none: by default a run's own, or eV.
    length_unit
        Likewise of positions and cells.
    force_unit
        Likewise of forces.
    stress_unit
        Likewise of stress.
    """

    energy_key: str | None = None
    force_key: str | None = None
    stress_key: str | None = None
    virial_key: str | None = None
    energy_unit: str | None = None
    length_unit: str | None = None
    force_unit: str | None = None
    stress_unit: str | None = None


def given_options(options: LabelOptions | None) -> dict[str, Any]:
    return {k: v for k, v in asdict(options or LabelOptions()).items() if v is not None}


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


def read_tolerances(relative: Sequence[str], absolute: Sequence[str]) -> Any:
    from equipact.auditor import Tolerance

    bounds: dict[str, dict[str, float]] = {}
    for kind, texts in (("relative", relative), ("absolute", absolute)):
        for text in texts:
            output, _, number = text.rpartition("=")
            try:
                bounds.setdefault(output.strip(), {})[kind] = float(number)
            except ValueError:
                raise InputError(f"Write the tolerance {text!r} as 1e-3 or forces=1e-3.") from None
    if "" in bounds and len(bounds) > 1:
        raise InputError("Give a tolerance for all outputs, or for each by name, but not both.")
    found = {output: Tolerance(**kinds) for output, kinds in bounds.items()}
    return found.get("", found or None)


@contextmanager
def counting_calls(doing: str) -> Iterator[Callable[[int], None]]:
    """A live count on a terminal; elsewhere a line every ten seconds."""
    start = shown = time.monotonic()
    live = sys.stderr.isatty()

    def show_count(calls: int) -> None:
        nonlocal shown
        now = time.monotonic()
        if now - shown > (0.5 if live else 10):
            text = f"{doing}: {calls} model calls, {now - start:.0f} s"
            print(f"\r{text}" if live else text, end="" if live else "\n", file=sys.stderr)
            shown = now

    try:
        yield show_count
    finally:
        if live and shown != start:
            print("\r\x1b[K", end="", file=sys.stderr)
