"""Turning images by angles that the pixel grid does not allow.

No network is exact there, and the size of its error proves little: a network that is only C(4)
can be closer at 45° than a true C(8) one is on a rough image. The two differ on smooth input. We
show the model plane waves, and compare what a turn does to its output with what a change of
wavelength does. In an isotropic model the first fades as the waves lengthen; in any other it
keeps pace with the second.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipact.auditor.findings import Finding, by_factor
from equipact.auditor.inputs import Inputs
from equipact.auditor.outputs import Outputs, radius, residuals
from equipact.auditor.rounding import Rounding
from equipact.auditor.survey import Survey, Trial
from equipact.auditor.values import as_tensor, is_real, like, norm, widen
from equipact.contracts.leaves import Leaf
from equipact.errors import ModelError
from equipact.groups import Element, Probe
from equipact.laws import Image
from equipact.laws.pixels import move_pixels

PREFIX = "off-grid "
SCORED_DISC = 0.7
_WAVE_DISC = 0.4
_ZOOM = 1.25
# (image size, wavelength) in pixels, for images and for volumes.
_WAVES = {2: ((97, 32.0), (161, 64.0)), 3: ((49, 16.0),)}


def is_off_grid(inputs: Inputs, g: Element) -> bool:
    images = any(isinstance(law.bare, Image) for law in inputs.contract.laws().values())
    return images and not g.on_grid


def disc_survey(native: Survey) -> Survey:
    """The example faded to zero outside its disc, since a turn would lose the corners."""
    dim = native.group.dim or 2

    def faded(leaf: Leaf) -> Any:
        if not isinstance(leaf.law.bare, Image):
            return leaf.value
        value = widen(as_tensor(leaf.value))
        window = _window(value.shape[-dim:], 0.8, 0.97)
        return like(value * (window if _is_brightness(value) else window > 0.5), leaf.value)

    return Survey(native.subject, native.inputs.map(faded), native.setting, (dim, SCORED_DISC))


def examine_off_grid(
    native: Survey, probes: Sequence[Probe], on_grid: Sequence[Finding]
) -> list[Finding]:
    survey = disc_survey(native)
    rounding, waves = Rounding(survey), _Waves(survey)
    trials = [survey.trial(probe.element, PREFIX + probe.factor) for probe in probes]
    findings = []
    for factor, ours in by_factor(trials).items():
        for name in survey.base:
            found = Finding(factor, name, "broken", rounding, ours)
            exact = [f for f in on_grid if f.output == name and PREFIX + f.factor == factor]
            findings.append(_judge(found, native, waves, exact))
    return findings


def _judge(found: Finding, native: Survey, waves: _Waves, exact: Sequence[Finding]) -> Finding:
    survey, name = found.survey, found.output
    unsure = replace(found, verdict="inconclusive", cause="degenerate")
    if name in native.random:
        return replace(unsure, cause="random", reason=f"{name} differs between two calls.")
    if not all(math.isfinite(trial.gaps[name].norm) for trial in found.trials):
        return replace(unsure, reason=f"{name} holds NaN or infinity.")
    worst = max(found.trials, key=lambda trial: trial.gaps[name].defect)
    if not survey.can_fail(name, found.factor) and not worst.gaps[name].norm:
        return replace(unsure, reason=f"{name} is constant on nearby inputs too.", vacuous=True)
    floor = _round_trip(survey, survey.inputs, survey.base, worst.element, SCORED_DISC)[name]
    found = replace(found, witness=worst, floor=worst.gaps[name].relative(floor))
    if any(finding.witness is not None for finding in exact):
        return found
    if not any(_is_brightness(as_tensor(leaf.value)) for leaf in survey.inputs.images):
        reason = "Off the grid only a smooth image can decide, and no input is one."
        return replace(unsure, cause="discretisation", reason=reason)
    # The error on the user's image may peak at another angle than a lack of isotropy does.
    farthest = max(found.trials, key=lambda trial: _distance_from_grid(trial.element))
    ratio, fades = waves.anisotropy(name, farthest)
    measured = f"on smooth waves a turn changes {name} {ratio:.2g} times as much as a 25% zoom"
    if math.isnan(ratio):
        return replace(unsure, reason=f"{name} is not finite on smooth waves.")
    if fades:
        reason = f"Pixels have no exact turn by this angle. The error fades with them: {measured}."
        return replace(found, verdict="approximate", cause="discretisation", reason=reason)
    reason = f"The error is not from interpolation: {measured}, however large they are."
    return replace(found, cause="operation", reason=reason)


class _Waves:
    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self.dim = survey.group.dim or 2
        self._measured: dict[tuple[Element, int], dict[str, tuple[float, float, float]]] = {}

    def anisotropy(self, name: str, trial: Trial) -> tuple[float, bool]:
        """The turn's effect over the zoom's, and whether the grid explains it."""
        own = min(self.survey.inputs.images[0].shape[-self.dim :])
        ratio, fades = None, False
        for size, wavelength in _WAVES.get(self.dim, ()):
            try:
                grown = max(0, size - own + (size - own) % 2)  # strides care about parity
                ratio, fades = self._compare(name, trial.element, grown, wavelength)
            except ModelError:  # the model takes one size only
                break
            if fades:
                break
        if ratio is None:
            return self._compare(name, trial.element, 0, min(64.0, own / 3))
        return ratio, fades

    def _compare(self, name: str, g: Element, grown: int, wavelength: float) -> tuple[float, bool]:
        key = (g, int(wavelength))
        if key not in self._measured:
            runs = [self._run(g, grown, wavelength, angle) for angle in (0.0, math.pi / 8)]
            self._measured[key] = {
                output: tuple(map(math.hypot, *(run[output] for run in runs)))  # type: ignore[misc]
                for output in self.survey.base
            }
        turn, zoom, floor = self._measured[key][name]
        ratio = turn / (zoom or turn or 1.0)
        # Measured on steerable networks and isotropic stencils, which stay under these bounds.
        bound = min(0.65, max(0.2, 6.4 / wavelength))
        return ratio, ratio <= bound or turn <= 3 * floor

    def _run(
        self, g: Element, grown: int, wavelength: float, angle: float
    ) -> dict[str, tuple[float, float, float]]:
        survey, disc = self.survey, (self.dim, _WAVE_DISC)
        wave, longer = (self._wave(grown, wavelength * zoom, angle) for zoom in (1, _ZOOM))
        base = survey.call(wave, "a smooth wave")
        turned = residuals(survey.expected(g, base), survey.call(wave.moved(g), "a wave"), disc)
        enlarge = Element(_ZOOM * np.eye(self.dim))
        enlarged = {
            name: replace(reading, value=move_pixels(enlarge, reading.value))
            if isinstance(reading.law.bare, Image)
            else reading
            for name, reading in base.items()
        }
        zoomed = residuals(enlarged, survey.call(longer, "a smooth wave"), disc)
        floor = _round_trip(survey, wave, base, g, _WAVE_DISC)
        return {name: (_size(turned[name]), _size(zoomed[name]), floor[name]) for name in base}

    def _wave(self, grown: int, wavelength: float, angle: float) -> Inputs:
        def waved(leaf: Leaf) -> Any:
            if not isinstance(leaf.law.bare, Image):
                return leaf.value
            value = as_tensor(leaf.value)
            leading, shape = value.shape[: -self.dim], [n + grown for n in value.shape[-self.dim :]]
            if not _is_brightness(value):
                return like(value.flatten()[0].expand(*leading, *shape), leaf.value)
            offsets = [torch.arange(n, dtype=torch.float64) - (n - 1) / 2 for n in shape]
            *_, y, x = torch.meshgrid(*offsets, indexing="ij")
            along = (math.cos(angle) * x + math.sin(angle) * y) * (2 * math.pi / wavelength)
            phases = 0.7 + 1.9 * torch.arange(math.prod(leading)).view(*leading, *[1] * self.dim)
            pixels = value.real.double()
            wave = pixels.mean() + 2**0.5 * (pixels.std() or 1.0) * torch.sin(along + phases)
            wave = wave.clamp(0, 255) if value.dtype == torch.uint8 else wave
            return like(wave * _window(tuple(shape), 0.5, 0.9), leaf.value)

        return self.survey.inputs.map(waved)


def _round_trip(
    survey: Survey, inputs: Inputs, outputs: Outputs, g: Element, share: float
) -> dict[str, float]:
    """The interpolation floor: what turning there and back does to the input and the output."""
    disc, back = (survey.group.dim or 2, share), g.inverse()
    of_input = residuals(outputs, survey.call(inputs.moved(g).moved(back), "a round trip"), disc)
    of_output = residuals(outputs, survey.expected(back, survey.expected(g, outputs)), disc)
    return {
        name: _size(of_input[name]) + _size(of_output[name]) + 4 * reading.eps * norm(reading.value)
        for name, reading in outputs.items()
    }


def _size(error: Tensor | None) -> float:
    return math.inf if error is None else norm(error)


def _window(shape: tuple[int, ...], inner: float, outer: float) -> Tensor:
    ramp = ((radius(shape) - inner) / (outer - inner)).clamp(0, 1)
    return (1 + torch.cos(math.pi * ramp)) / 2


def _is_brightness(value: Tensor) -> bool:
    return is_real(value) or value.dtype == torch.uint8


def _distance_from_grid(g: Element) -> float:
    return 0.0 if g.matrix is None else float(np.abs(g.matrix).sum())
