"""Rotating images by angles that the pixel grid does not allow.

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

from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.outputs import Output, Outputs, radius, residuals
from equipact.auditor.runner.tensors import ULPS, as_tensor
from equipact.auditor.verdicts.baseline import Baseline, Trial
from equipact.auditor.verdicts.findings import Finding, by_factor
from equipact.auditor.verdicts.rounding import Rounding
from equipact.contracts.leaves import Leaf
from equipact.errors import ModelError
from equipact.groups import Element, Factor, Probe
from equipact.laws.arrays import (
    is_real,
    like,
    norm,
    widen,
)
from equipact.laws.images import likely_dim
from equipact.laws.pixels import move_pixels

SCORED_DISC, _WAVE_DISC = 0.7, 0.4  # of the radius: clear of where the input is faded
_IMAGE_FADE, _WAVE_FADE = (0.8, 0.97), (0.5, 0.9)  # of the radius
# A rotation's effect over a zoom's, as measured on steerable networks and isotropic stencils.
_ISOTROPIC_RATIOS, _RATIO_TIMES_WAVELENGTH = (0.2, 0.65), 6.4
_ROUND_TRIPS = 3  # an error within this many round trips is interpolation alone
_ZOOM = 1.25
# (image size, wavelength) in pixels, for images and for volumes.
_WAVES = {2: ((97, 32.0), (161, 64.0)), 3: ((49, 16.0),)}
_OTHER_GRIDS = {
    1: ("a signal", "so it rolled the channels as well as the length"),
    3: ("a volume", "so shifts in depth (z) were not tested"),
}


def is_off_grid(inputs: Inputs, g: Element) -> bool:
    images = any(law.traits.pixels for law in inputs.contract.laws().values())
    return images and not g.on_grid


def unshifted_axes(inputs: Inputs) -> str | None:
    """A note where the default `Shift` meets what looks like a signal or a volume."""
    group = inputs.contract.group
    for leaf in inputs.images if group.has("shift") and group.dim in (None, 2) else ():
        if (dim := likely_dim(leaf.law, leaf.shape)) != 2:
            kind, missed = _OTHER_GRIDS[dim]
            return (
                f"{leaf.name} has shape {leaf.shape}, which looks like {kind}. Shift moved two "
                f"axes, as those of an image, {missed}. Write Shift(k, dim={dim}) for that."
            )
    return None


def disc_baseline(native: Baseline) -> Baseline:
    """The example faded to zero outside its disc, since a turn would lose the corners."""
    dim = native.group.dim or 2

    def faded(leaf: Leaf) -> Any:
        if not leaf.law.traits.pixels:
            return leaf.value
        value = leaf.law.channels_first(widen(as_tensor(leaf.value)), dim)
        window = _window(value.shape[-dim:], *_IMAGE_FADE)
        value = value * (window if _is_intensity(value) else window > 0.5)
        return like(leaf.law.channels_back(value, dim), leaf.value)

    return Baseline(native.runner, native.inputs.map(faded), native.setting, (dim, SCORED_DISC))


def examine_off_grid(
    native: Baseline, probes: Sequence[Probe], on_grid: Sequence[Finding]
) -> list[Finding]:
    baseline = disc_baseline(native)
    rounding, waves = Rounding(baseline), _Waves(baseline)
    trials = [baseline.trial(p.element, Factor(p.factor.kind, off_grid=True)) for p in probes]
    findings = []
    for factor, ours in by_factor(trials).items():
        for name in baseline.base:
            found = Finding(factor, name, "broken", rounding, ours)
            exact = [f for f in on_grid if f.output == name and f.factor.kind == factor.kind]
            findings.append(_judge(found, native, waves, exact))
    return findings


def _judge(found: Finding, native: Baseline, waves: _Waves, exact: Sequence[Finding]) -> Finding:
    baseline, name = found.baseline, found.output
    unsure = replace(found, verdict="inconclusive", cause="degenerate")
    if name in native.random:
        return replace(unsure, cause="random", reason=f"{name} differs between two calls.")
    if not all(math.isfinite(trial.errors[name].norm) for trial in found.trials):
        return replace(unsure, reason=f"{name} holds NaN or infinity.")
    worst = max(found.trials, key=lambda trial: trial.errors[name].defect)
    if not baseline.can_fail(name, found.factor) and not worst.errors[name].norm:
        return replace(unsure, reason=f"{name} is constant on nearby inputs too.", vacuous=True)
    floor = _round_trip(baseline, baseline.inputs, baseline.base, worst.element, SCORED_DISC)[name]
    found = replace(found, witness=worst, floor=worst.errors[name].relative(floor))
    if any(finding.witness is not None for finding in exact):
        return found
    if not any(_is_intensity(as_tensor(leaf.value)) for leaf in baseline.inputs.images):
        reason = "Off the grid only a smooth image can decide, and no input is one."
        return replace(unsure, cause="discretisation", reason=reason)
    # The error on the user's image may peak at another angle than a lack of isotropy does.
    farthest = max(found.trials, key=lambda trial: _distance_from_grid(trial.element))
    ratio, fades = waves.anisotropy(name, farthest)
    measured = f"on smooth waves a rotation changes {name} {ratio:.2g} times as much as a 25% zoom"
    if math.isnan(ratio):
        return replace(unsure, reason=f"{name} is not finite on smooth waves.")
    if fades:
        reason = (
            f"Pixels have no exact rotation by this angle. The error is discretisation: {measured}."
        )
        return replace(found, verdict="approximate", cause="discretisation", reason=reason)
    reason = f"The error is not from interpolation: {measured}, however large they are."
    return replace(found, cause="operation", reason=reason)


class _Waves:
    def __init__(self, baseline: Baseline) -> None:
        self.baseline = baseline
        self.dim = baseline.group.dim or 2
        self._measured: dict[tuple[Element, int], dict[str, tuple[float, float, float]]] = {}

    def anisotropy(self, name: str, trial: Trial) -> tuple[float, bool]:
        """The turn's effect over the zoom's, and whether the grid explains it."""
        own = min(self.baseline.inputs.canvas or ())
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
                for output in self.baseline.base
            }
        turn, zoom, floor = self._measured[key][name]
        ratio = turn / (zoom or turn or 1.0)
        bound = float(np.clip(_RATIO_TIMES_WAVELENGTH / wavelength, *_ISOTROPIC_RATIOS))
        return ratio, ratio <= bound or turn <= _ROUND_TRIPS * floor

    def _run(
        self, g: Element, grown: int, wavelength: float, angle: float
    ) -> dict[str, tuple[float, float, float]]:
        baseline, disc = self.baseline, (self.dim, _WAVE_DISC)
        wave, longer = (self._wave(grown, wavelength * zoom, angle) for zoom in (1, _ZOOM))
        base = baseline.call(wave, "a smooth wave")
        turned = residuals(baseline.expected(g, base), baseline.call(wave.moved(g), "a wave"), disc)
        enlarge = Element(_ZOOM * np.eye(self.dim))

        def enlarged(output: Output) -> Output:
            if not output.law.traits.pixels:
                return output.moved(enlarge) if output.law.traits.on_canvas else output
            pixels = move_pixels(enlarge, output.law.channels_first(output.value, self.dim))
            return replace(output, value=output.law.channels_back(pixels, self.dim))

        larger = {name: enlarged(output) for name, output in base.items()}
        zoomed = residuals(larger, baseline.call(longer, "a smooth wave"), disc)
        floor = _round_trip(baseline, wave, base, g, _WAVE_DISC)
        return {name: (_size(turned[name]), _size(zoomed[name]), floor[name]) for name in base}

    def _wave(self, grown: int, wavelength: float, angle: float) -> Inputs:
        def waved(leaf: Leaf) -> Any:
            if not leaf.law.traits.pixels:
                return leaf.value
            value = leaf.law.channels_first(as_tensor(leaf.value), self.dim)
            leading, shape = value.shape[: -self.dim], [n + grown for n in value.shape[-self.dim :]]
            if not _is_intensity(value):
                flat = value.flatten()[0].expand(*leading, *shape)
                return like(leaf.law.channels_back(flat, self.dim), leaf.value)
            offsets = [torch.arange(n, dtype=torch.float64) - (n - 1) / 2 for n in shape]
            *_, y, x = torch.meshgrid(*offsets, indexing="ij")
            along = (math.cos(angle) * x + math.sin(angle) * y) * (2 * math.pi / wavelength)
            phases = 0.7 + 1.9 * torch.arange(math.prod(leading)).view(*leading, *[1] * self.dim)
            pixels = value.real.double()
            wave = pixels.mean() + 2**0.5 * (pixels.std() or 1.0) * torch.sin(along + phases)
            wave = wave.clamp(0, 255) if value.dtype == torch.uint8 else wave
            wave = wave * _window(tuple(shape), *_WAVE_FADE)
            return like(leaf.law.channels_back(wave, self.dim), leaf.value)

        return self.baseline.inputs.map(waved)


def _round_trip(
    baseline: Baseline, inputs: Inputs, outputs: Outputs, g: Element, share: float
) -> dict[str, float]:
    """The interpolation floor: what turning there and back does to the input and the output."""
    disc, back = (baseline.group.dim or 2, share), g.inverse()
    of_input = residuals(outputs, baseline.call(inputs.moved(g).moved(back), "a round trip"), disc)
    of_output = residuals(outputs, baseline.expected(back, baseline.expected(g, outputs)), disc)
    return {
        name: _size(of_input[name])
        + _size(of_output[name])
        + ULPS * output.eps * norm(output.value)
        for name, output in outputs.items()
    }


def _size(error: Tensor | None) -> float:
    return math.inf if error is None else norm(error)


def _window(shape: tuple[int, ...], inner: float, outer: float) -> Tensor:
    ramp = ((radius(shape) - inner) / (outer - inner)).clamp(0, 1)
    return (1 + torch.cos(math.pi * ramp)) / 2


def _is_intensity(value: Tensor) -> bool:
    return is_real(value) or value.dtype == torch.uint8


def _distance_from_grid(g: Element) -> float:
    return 0.0 if g.matrix is None else float(np.abs(g.matrix).sum())
