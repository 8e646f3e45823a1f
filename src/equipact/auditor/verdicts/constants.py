"""Rounding a model's constants another way, to see whether a defect is theirs.

A model built in float32 keeps float32 errors in its Clebsch-Gordan tables and filter bases after
a cast. Free weights may take any value, so changing their last bits leaves a defect as it is; if
the defect changes by its own size, rounded constants made it.
"""

import struct
from typing import Any

import torch
from torch import Tensor

from equipact.auditor.runner.dispatch import Handler, Operation
from equipact.laws.arrays import (
    EPS32,
)

_MANTISSA = 0x7FFFFF
_LOW_BITS, _HALF_LOW_BITS = 0xFFF, 0xFFFFF  # zero in a number that is exact, such as 0.5 or 3


def rerounding(salt: int, stored: torch.dtype = torch.float32) -> Handler:
    """Moves each constant by about its rounding error, that of `stored` where it fits that type.

    Equal magnitudes move equally.
    """
    multiplier = 2_654_435_761 + 81_006 * salt

    def nudge(bits: Any) -> Any:
        return ((bits & _MANTISSA) * multiplier >> 12 & 0xFFFF) / 0x8000 - 1

    def rerounded(value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.dtype != torch.float64 or value.layout != torch.strided:
                return value
            single = value.float()
            bits = single.view(torch.int32).long()
            rounded = (single == value) & (bits & _LOW_BITS != 0)
            spacing = rounded * EPS32
            if stored != torch.float32:
                coarse = (value.to(stored) == value) & (bits & _HALF_LOW_BITS != 0)
                spacing = spacing.where(~coarse, torch.finfo(stored).eps)
            return value + value * (spacing / 2 * nudge(bits)) if spacing.any() else value
        if isinstance(value, float) and 1e-30 < abs(value) < 1e30:
            bits = struct.unpack("i", struct.pack("f", value))[0]
            digits = len(f"{abs(value):.15e}".partition("e")[0].rstrip("0")) - 1
            if bits & _LOW_BITS and struct.unpack("f", struct.pack("f", value))[0] == value:
                return value * (1 + EPS32 / 2 * nudge(bits))
            if 6 <= digits <= 10:  # typed from a table, as 0.28209479 is
                return value * (1 + 10.0**-digits * nudge(bits))
        return list(map(rerounded, value)) if isinstance(value, list) else value

    def handle(op: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.is_view:
            return op.run(*args, **kwargs)
        kept = int(op.writes)
        return op.run(*args[:kept], *map(rerounded, args[kept:]), **kwargs)

    return handle
