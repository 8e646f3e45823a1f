"""The error that a user accepts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

from equipact.auditor.runner.outputs import Output, Outputs
from equipact.errors import InputError, suggest


@dataclass(frozen=True, kw_only=True)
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
        if not bounds or not all(isinstance(b, Real) and 0 <= float(b) < 1e300 for b in bounds):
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
    if (keyed := _keyed(given)) is None:
        return {} if given is None else dict.fromkeys(outputs, _read(given))
    return {
        name: tolerance
        for key, tolerance in keyed.items()
        for name, output in outputs.items()
        if key in (name, _key_of(output))
    }


def check_keys(given: Tolerances, outputs: Outputs) -> None:
    """`outputs` are those of every example, since only some may have a stress."""
    keys = set(map(_key_of, outputs.values()))
    for key in (_keyed(given) or {}).keys() - keys - outputs.keys():
        raise InputError(f"tolerance: there is no output {key!r}. {suggest(key, keys)}")


def _keyed(given: Tolerances) -> dict[str, Tolerance] | None:
    if isinstance(given, str) or not isinstance(given, Mapping | Sequence):
        return None
    items = given.items() if isinstance(given, Mapping) else enumerate(given)
    return {str(key): _read(value) for key, value in items if value is not None}


def _key_of(output: Output) -> str:
    return str(output.leaf.path[0]) if output.leaf.path else "0"


def _read(value: Any) -> Tolerance:
    return value if isinstance(value, Tolerance) else Tolerance(relative=value)
