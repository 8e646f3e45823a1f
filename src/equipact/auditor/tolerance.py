"""The error that a user accepts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from equipact.auditor.outputs import Outputs
from equipact.errors import InputError, suggest


@dataclass(frozen=True)
class Tolerance:
    """An error passes if it is within either bound.

    `relative` bounds the defect. `absolute` bounds the largest error of any entry, in the
    output's own units.

    >>> Tolerance(absolute=1e-3).accepts(defect=0.2, largest=5e-4)
    True
    """

    relative: float | None = None
    absolute: float | None = None

    def __post_init__(self) -> None:
        bounds = [bound for bound in (self.relative, self.absolute) if bound is not None]
        if not bounds or not all(isinstance(b, int | float) and 0 <= b < 1e300 for b in bounds):
            raise InputError(
                f"A tolerance needs a relative or an absolute bound of 0 or more, got {bounds}."
            )

    def accepts(self, defect: float, largest: float) -> bool:
        bounds = ((defect, self.relative), (largest, self.absolute))
        return any(bound is not None and error <= bound for error, bound in bounds)

    def __str__(self) -> str:
        bounds = (("relative", self.relative), ("absolute", self.absolute))
        return " or ".join(f"{bound:g} {kind}" for kind, bound in bounds if bound is not None)


Tolerances: TypeAlias = float | Tolerance | Mapping[Any, Any] | Sequence[Any] | None


def by_output(given: Tolerances, outputs: Outputs) -> dict[str, Tolerance]:
    """One tolerance for all outputs, or a dict or tuple with one for each."""
    if given is None:
        return {}
    if isinstance(given, str) or not isinstance(given, Mapping | Sequence):
        return dict.fromkeys(outputs, _read(given))
    found: dict[str, Tolerance] = {}
    for key, value in given.items() if isinstance(given, Mapping) else enumerate(given):
        names = [
            name
            for name, reading in outputs.items()
            if str(key) in (name, *map(str, reading.leaf.path[:1] or (0,)))
        ]
        if not names and value is not None:
            keys = {str(r.leaf.path[0]) if r.leaf.path else "0" for r in outputs.values()}
            raise InputError(f"tolerance: there is no output {key!r}. {suggest(str(key), keys)}")
        found |= {name: _read(value) for name in names if value is not None}
    return found


def _read(value: Any) -> Tolerance:
    return value if isinstance(value, Tolerance) else Tolerance(relative=value)
