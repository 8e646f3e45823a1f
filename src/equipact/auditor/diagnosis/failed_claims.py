"""The line behind a failed claim of a potential."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from equipact.auditor.claims.checks import ClaimResults, Evidence
from equipact.auditor.claims.layout import Layout
from equipact.auditor.claims.structures import random_displacement, random_strain
from equipact.auditor.diagnosis.explain import Explanation
from equipact.auditor.diagnosis.suspects import distinct
from equipact.auditor.report.records import Claim
from equipact.auditor.tracing.comparison import SAME_NORM
from equipact.auditor.tracing.gradients import Step, gradient_fault
from equipact.auditor.tracing.locate import Location, Root, locate
from equipact.auditor.tracing.trace import INPUT, Node
from equipact.errors import EquipactError
from equipact.groups import Element
from equipact.laws.arrays import EPS32

_STEP, _FLOAT32_STEP = 1e-4, 1e-2  # in spacings, or as a strain: rounding spoils shorter ones
_DIRECTIONS = 2  # a fault can do no work along one
_VOIGT_ROWS, _VOIGT_COLUMNS = [0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1]


def explain_claim(claim: Claim, claims: ClaimResults, found: Explanation) -> Explanation:
    """`found` with the claim's suspects in place of those of a lesser failure."""
    roots: list[Root] = []
    with suppress(EquipactError):
        if evidence := claims.evidence(claim.name):
            roots = _roots(claim, evidence)
    notes = tuple(f"Suspect confirmed: {root.evidence}" for root in roots[:1] if root.evidence)
    suspects = distinct(root.node.place.suspect(root.node.op) for root in roots)
    return replace(found, suspects=suspects, notes=notes)


def _roots(claim: Claim, evidence: Evidence) -> list[Root]:
    baseline, output = evidence.baseline, evidence.output
    if evidence.energy is not None:
        steps = list(_steps(evidence, by_strain=claim.claim == "stress"))
        return gradient_fault(baseline, evidence.energy, output, steps)
    location = locate(baseline, Element(), output, evidence.other)
    if claim.claim == "smooth":
        return location.roots
    # Another cell or image changes sound tensors too, so a difference alone shows nothing.
    signs = [root for root in location.roots if root.kind == "sign"]
    return signs or [Root(node, []) for node in _last_use_of_cell(location, evidence)]


def _steps(evidence: Evidence, by_strain: bool) -> Iterator[Step]:
    baseline, layout = evidence.baseline, Layout(evidence.baseline.inputs)
    centre, rng = layout.example, baseline.rng("work")
    size = _STEP if baseline.eps[evidence.energy or ""] < EPS32 else _FLOAT32_STEP
    value = baseline.base[evidence.output].value
    for _ in range(_DIRECTIONS):
        if by_strain:
            step = size * random_strain(3, rng)
            ends, weights = map(centre.strained, (-step, step)), 2 * centre.volume * step
            if value.numel() == len(_VOIGT_ROWS):
                weights = (weights * (2 - np.eye(3)))[_VOIGT_ROWS, _VOIGT_COLUMNS]
        else:
            step = size * baseline.inputs.spacing * random_displacement(centre, rng)
            ends, weights = map(centre.displaced, (-step, step)), -2 * step
        behind, ahead = map(layout.inputs_for, ends)
        yield Step(behind, ahead, torch.from_numpy(weights).reshape(value.shape))


def _last_use_of_cell(location: Location, evidence: Evidence) -> list[Node]:
    """Where lattice vectors last join the positions: after it, every image should be in place."""
    cell = Layout(evidence.baseline.inputs).example.cell
    assert cell is not None
    of_cell, uses = set[Node](), []
    for node in location.ancestors:
        if node.op == INPUT:
            same = math.isclose(node.fingerprint.norm, np.linalg.norm(cell), rel_tol=SAME_NORM)
            of_cell |= {node} if same else set()
        elif node.parents and of_cell.issuperset(node.parents):
            of_cell.add(node)
        elif any(p in of_cell and p.fingerprint.count >= len(cell) for p in node.parents):
            uses += [] if node.place.forward else [node]
    return uses[-1:]
