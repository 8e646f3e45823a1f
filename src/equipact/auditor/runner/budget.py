"""Which optional experiments a model is cheap enough for. None of them decides a pass."""

from __future__ import annotations

from dataclasses import dataclass

LARGE_MODEL = 2_000_000  # parameters; from here a call takes about a tenth of a second on a CPU


@dataclass(frozen=True)
class Budget:
    """The default is everything.

    Attributes:
        confirm_in_float64: Repeat a failure in float64 even where it is far above rounding.
        confirm_nearby: Repeat a diagnosis on other inputs, even where it is the likely one.
        extra_traces: Trace other factors, nearby inputs and the trace's own rounding.
        typed_layers: Test each layer that declares its types on its own.
        angle_sweep: Measure the defect all round the witness's axis, for the page.
        image_sizes: How many smaller and larger images are tried, to find an exact size.
    """

    confirm_in_float64: bool = True
    confirm_nearby: bool = True
    extra_traces: bool = True
    typed_layers: bool = True
    angle_sweep: bool = True
    image_sizes: int = 16

    @classmethod
    def for_model(cls, parameters: int) -> Budget:
        return cls() if parameters <= LARGE_MODEL else cls(False, False, False, False, False, 1)
