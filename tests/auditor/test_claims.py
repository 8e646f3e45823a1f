"""Claims beside equivariance: what must differ, and a potential's physics."""

import numpy as np
import pytest
import torch
from ase.build import bulk, molecule
from ase.calculators.lj import LennardJones

import equipact as eq
from equipact.auditor.claims.conservative import GRADIENT
from equipact.auditor.claims.periodic import DOUBLING, WRAPPING
from tests.auditor.parts import quick

AXES = torch.cat([torch.zeros(1, 3), torch.diag(torch.tensor([1.0, 2, 3]))])


def distances(pos):
    return torch.pdist(pos)


def volume(pos):
    return torch.linalg.det(pos[1:4] - pos[0])


def test_no_function_of_distances_tells_mirror_images_apart():
    mirrored = eq.point.act(eq.Element(np.diag([-1.0, 1, 1])), AXES)
    assert (float(volume(AXES)), float(volume(mirrored))) == (6, -6)
    blind = quick(distances, eq.Contract("E(3)", "point", "scalar", distinguishes="mirror"), AXES)
    assert (blind.verdict, blind.results[0].verdict) == ("broken", "holds")
    assert "blind to handedness" in blind.remedy
    assert (
        quick(
            volume, eq.Contract("E(3)", "point", "pseudoscalar", distinguishes="mirror"), AXES
        ).verdict
        == "holds"
    )


@pytest.mark.parametrize(("model", "blind"), [(distances, True), (volume, False)])
def test_blindness_is_noted_unasked(model, blind):
    report = quick(model, eq.Contract("SE(3)", "point", "scalar"), AXES)
    assert report.verdict == "holds"
    assert ("blind to handedness" in str(report)) == blind


def test_a_vector_that_follows_the_mirror_tells_nothing():
    contract = eq.Contract("SE(3)", "point", "vector", distinguishes="mirror")
    assert quick(lambda pos: pos - pos.mean(0), contract, AXES).verdict == "broken"


def test_a_flat_example_has_no_mirror_image():
    flat = torch.randn(4, 3) * torch.tensor([1, 1, 0])
    contract = eq.Contract("SE(3)", "point", "scalar", distinguishes="mirror")
    assert quick(lambda pos: volume(pos) + distances(pos), contract, flat).verdict == "inconclusive"


@pytest.mark.parametrize(("other", "verdict"), [(2 * AXES, "holds"), (AXES + 1, "broken")])
def test_pairs_of_examples(other, verdict):
    contract = eq.Contract("E(3)", "point", "scalar", distinguishes=[(AXES, other)])
    assert quick(distances, contract, AXES).verdict == verdict


def test_an_ase_calculator_on_a_perfect_crystal_and_a_molecule():
    calculator, crystal = LennardJones(sigma=2.3, rc=4.0, smooth=True), bulk("Cu")
    crystal.calc = calculator
    energy = crystal.get_potential_energy()
    report = quick(calculator, "potential", [crystal * (2, 1, 1), molecule("NH3")], trials=1)
    assert report.verdict == "holds"
    assert {claim.claim for claim in report.claims} == set(eq.presets.potential().claims)
    assert calculator.results["energy"] == energy


def springs(atoms, reach=1, gain=1.0, mean=False, wrap=True):
    cell = atoms.cell.minkowski_reduce()[0]
    fractions = cell.scaled_positions(atoms.positions)
    between = fractions[:, None] - fractions
    images = np.indices([2 * reach + 1] * 3).reshape(3, -1).T - reach
    offsets = ((between - wrap * between.round())[:, :, None] + images) @ cell.array
    overlap = np.clip(9 - (offsets**2).sum(-1), 0, None)
    share = 1 / len(atoms) if mean else 1
    forces = 16 * gain * share * (overlap[..., None] ** 3 * offsets).sum((1, 2))
    return {"energy": share * (overlap**4).sum(), "forces": forces, "stress": None}


@pytest.mark.parametrize(
    ("options", "broken"),
    [
        ({}, set()),
        ({"gain": 1.001}, {GRADIENT}),
        ({"wrap": False}, {WRAPPING}),
        ({"mean": True}, {DOUBLING}),
    ],
)
def test_each_physical_claim_fails_alone(options, broken):
    atoms = bulk("Cu", cubic=True)
    atoms.rattle(0.1, seed=0)
    report = quick(lambda atoms: springs(atoms, **options), "potential", atoms)
    assert {result.verdict for result in report.results} == {"holds"}
    assert {claim.name for claim in report.claims if claim.verdict != "holds"} == broken
    assert report.status == bool(broken)


def atomic_springs(pos, cell, wrap=True):
    lattice = cell.reshape(-1, 3, 3)[0]
    between = (pos[:, None] - pos) @ lattice.inverse()
    offsets = (between - wrap * between.round()) @ lattice
    overlap = (9 - offsets.square().sum(-1)).relu()
    return {
        "energy": overlap.pow(4).sum(1),
        "forces": 16 * (overlap[..., None] ** 3 * offsets).sum(1),
    }


def potential_of_arrays(cell="cell", energy="scalar[atom]"):
    inputs = {"pos": "point[atom]", "cell": cell}
    outputs = {"energy": energy, "forces": "vector[atom]"}
    return eq.Contract("T(3) * S(atom)", inputs, outputs, claims=["conservative", "periodic"])


@pytest.mark.parametrize(
    ("wrap", "gain", "broken"),
    [(True, 1, set()), (True, 1.01, {GRADIENT}), (False, 1, {WRAPPING, DOUBLING})],
)
def test_a_batch_of_one_cell_and_energies_for_each_atom(wrap, gain, broken):
    def model(pos, cell):
        found = atomic_springs(pos, cell, wrap)
        return found | {"forces": gain * found["forces"]}

    example = {"pos": 7 * torch.rand(16, 3), "cell": 7 * torch.eye(3)[None]}
    report = quick(model, potential_of_arrays(), example)
    assert [claim.name for claim in report.claims] == [GRADIENT, WRAPPING, DOUBLING]
    assert {claim.name for claim in report.claims if claim.verdict != "holds"} == broken


@pytest.mark.parametrize(
    ("laws", "cells", "remedy"),
    [
        ({}, 2, "one structure"),
        ({"cell": "fixed"}, 1, "as `cell`"),
        ({"energy": "ignore"}, 1, "scalar energy"),
    ],
)
def test_a_claim_that_cannot_be_tested_does_not_pass(laws, cells, remedy):
    example = {"pos": 7 * torch.rand(16, 3), "cell": 7 * torch.eye(3).repeat(cells, 1, 1)}
    report = quick(atomic_springs, potential_of_arrays(**laws), example)
    assert (report.verdict, report.status) == ("inconclusive", 3)
    assert remedy in report.remedy


def test_a_claim_that_does_not_apply_is_named_in_the_summary():
    report = quick(LennardJones(), "potential", molecule("NH3"), trials=1)
    assert report.verdict == "holds"
    assert "no periodic cell" in str(report)


def springs_beside(names):
    def model(pos):
        offsets = pos - pos.mean(0)
        energy = offsets.square().sum()
        return dict(zip(names, (energy.sqrt(), energy, -2 * offsets), strict=True))

    return model, dict(zip(names, ("scalar", "scalar", "vector[n]"), strict=True))


@pytest.mark.parametrize(
    ("names", "named", "verdict"),
    [
        (("gap", "E", "f"), None, "inconclusive"),
        (("gap", "E", "f"), {"energy": "E"}, "holds"),
        (("gap", "E", "f"), {"energy": "gap"}, "broken"),
        (("energy_variance", "energy", "f"), None, "holds"),
        (("energy", "E", "f"), {"energy": "E"}, "holds"),
    ],
)
def test_a_claim_never_guesses_its_outputs(names, named, verdict, tmp_path):
    model, outputs = springs_beside(names)
    contract = eq.Contract("E(3)", "point[n]", outputs, claims="conservative", claim_outputs=named)
    contract.save(tmp_path / "contract.toml")
    assert eq.Contract.load(tmp_path / "contract.toml") == contract
    report = quick(model, contract, torch.randn(4, 3))
    assert report.verdict == verdict
    assert ("claim_outputs={'energy'" in report.remedy) == (verdict == "inconclusive")


@pytest.mark.parametrize(
    ("named", "message"),
    [({"energy": "e"}, "no output 'e'"), ({"enrgy": "E"}, "'energy'"), ("E", "a dict")],
)
def test_claim_outputs_are_checked(named, message):
    with pytest.raises(eq.ContractError, match=message):
        eq.Contract("E(3)", "point[n]", {"E": "scalar"}, claim_outputs=named)
