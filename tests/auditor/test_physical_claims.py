"""A potential's physics: each planted fault fails its own claim, and sound potentials pass."""

import json

import ase.io
import numpy as np
import pytest
import torch
from ase.calculators.emt import EMT
from ase.calculators.fd import calculate_numerical_stress
from ase.calculators.lj import LennardJones
from scipy.spatial.distance import pdist

import equipact as eq
from tests.auditor.parts import quick
from tests.auditor.toy_potential import (
    CUTOFF,
    Toy,
    alloy,
    boxed_molecule,
    cluster,
    crystal,
    slab,
)

FULL = eq.presets.potential_md()


def claiming(*claims):
    return eq.Contract("T(3)", FULL.inputs, FULL.outputs, claims=claims)


def failure(model, claim, atoms, **options):
    report = quick(model, claiming(claim), atoms, trials=1, **options)
    return next(found for found in report.claims if found.witness)


def single(fault=None, form="morse", **options):
    return Toy(fault, form, np.float32, **{"skin": 0.6, "offset": -3.0, **options})


@pytest.mark.parametrize(
    ("fault", "claim", "example", "told"),
    [
        ("stress_sign", "stress", slab, "opposite sign"),
        ("stress_in_gpa", "stress", crystal, "in GPa"),
        ("stress_scaled", "stress", crystal, "1.03 times"),
        ("slab_stress_by_area", "stress", slab, "times"),
        ("stress_without_embedding", "stress", alloy, "error in stress"),
        ("signed_volume", "lattice", crystal, "handedness"),
        ("two_images", "lattice", crystal, "skewed"),
        ("open_side_is_periodic", "lattice", slab, "little vacuum"),
        ("list_kept_by_size", "stateless", cluster, "reused"),
        ("list_ignores_cell", "stateless", crystal, "reused"),
        ("skin_since_last_call", "stateless", cluster, "reused"),
        ("whole_skin", "stateless", crystal, "steps of"),
        ("keeps_the_atoms", "stateless", cluster, "reused"),
        ("rounded_cache", "stateless", cluster, "tiny step"),
        ("species_kept", "stateless", alloy, "swap of two species"),
        ("tiny_jump_at_cutoff", "smooth", alloy, f"{CUTOFF:.3f}"),
        ("force_jumps_at_cutoff", "smooth", cluster, "jump in forces"),
        ("step_within_cutoff", "smooth", alloy, "3.170"),
        ("three_body_cutoff", "smooth", crystal, "jump in"),
        ("nearest_ten", "smooth", crystal, "moving at once"),
        ("staircase", "smooth", cluster, "jump in"),
        ("depends_on_size", "additive", cluster, "fragments"),
        ("offset_per_structure", "additive", boxed_molecule, "0.05 eV"),
        ("hole_for_unlike_pairs", "repulsive", alloy, "fall in energy"),
        ("dip_in_the_wall", "repulsive", crystal, "fall in energy"),
        ("flat_core", "repulsive", cluster, "missing rise"),
    ],
)
def test_a_fault_in_float32_fails_its_claim_and_the_witness_replays(fault, claim, example, told):
    form = "eam" if "embedding" in fault else "morse"
    found = failure(single(fault, form), claim, example())
    assert (found.claim, found.verdict) == (claim, "broken")
    assert told in found.detail
    assert found.absolute > found.floor
    again = eq.replay(found.witness, single(fault, form), claiming(claim), example())
    repaired = eq.replay(found.witness, single(None, form), claiming(claim), example())
    assert again == pytest.approx(found.defect, rel=1e-3)
    assert repaired < found.defect / 3


@pytest.mark.parametrize(
    ("model", "example"),
    [
        (single(form="lj", offset=-1000.0), slab),
        (single(form="cosine"), boxed_molecule),
        (Toy(form="eam"), cluster),
    ],
)
def test_a_sound_potential_holds(model, example):
    report = quick(model, "potential-md", example(), trials=1)
    assert report.verdict == "holds"
    assert {"smooth", "additive", "repulsive", "stateless"} <= {c.claim for c in report.claims}


def test_a_cell_of_64_atoms_takes_at_most_600_calls_and_most_are_smaller():
    model, told = single(form="eam"), []
    sizes, compute = [], model.compute
    model.compute = lambda atoms, changes: sizes.append(len(atoms)) or compute(atoms, changes)
    report = eq.audit(model, "potential-md", alloy((2, 2, 4)), progress=told.append)
    assert report.verdict == "holds"
    assert {claim.claim for claim in report.claims} == set(FULL.claims)
    assert len(sizes) == told[-1] <= 600
    assert np.median(sizes) < 64


@pytest.mark.parametrize(("place", "energy", "force"), [(1.31, 1e-3, 0), (2.02, 0, 1e-2)])
def test_a_small_jump_on_a_steep_wall_is_placed_and_sized(place, energy, force):
    class Stepped(Toy):
        def pair(self, r, *species):
            return super().pair(r, *species) + (r.real < place) * (energy + force * (place - r))

    claim = quick(Stepped(), claiming("conservative", "smooth"), crystal(), trials=1).claims[-1]
    assert claim.scans[0].marks == pytest.approx([place], abs=1e-5)
    assert claim.absolute == pytest.approx(energy + force, rel=0.2)


def test_the_jump_in_ases_lennard_jones_forces_has_its_closed_form():
    found = failure(LennardJones(sigma=2.3, rc=5.0), "smooth", crystal())
    assert (found.unit, found.scans[0].marks) == ("eV/Å", pytest.approx([5.0], abs=1e-5))
    assert found.absolute == pytest.approx(24 * (0.46**6 - 2 * 0.46**12) / 5, rel=1e-3)


def test_far_charges_interact_and_still_add():
    def charged(atoms):
        offsets = atoms.positions[:, None] - atoms.positions
        r = np.linalg.norm(offsets, axis=-1) + np.diag([np.inf] * len(atoms))
        forces = (offsets / r[..., None] ** 3).sum(1)
        return {"energy": (1 / r).sum() / 2, "forces": forces, "stress": None}

    (claim,) = quick(charged, claiming("additive"), cluster(), trials=1).claims
    assert claim.verdict == "holds"
    assert "fades with distance" in claim.detail


def test_per_atom_energies_have_to_add_up():
    report = quick(Toy("energies_doubled"), claiming("conservative"), cluster(), trials=1)
    assert [claim.verdict for claim in report.claims] == ["holds", "broken"]
    assert "per-atom energies" in report.reason


@pytest.mark.parametrize(
    ("bound", "verdict", "status"), [(1e-2, "approximate", 0), (1e-6, "broken", 1)]
)
def test_a_tolerance_applies_to_a_claim(bound, verdict, status):
    tolerance = eq.Tolerance(absolute=bound)
    report = quick(EMT(), claiming("smooth"), cluster()[:2], trials=1, tolerance=tolerance)
    assert (report.verdict, report.status) == (verdict, status)


def test_the_plain_preset_lists_what_it_leaves_out():
    report = quick(Toy("hole"), "potential", cluster(), trials=1)
    assert report.verdict == "holds"
    assert any("smooth, additive, repulsive" in line for line in report.untested)
    assert "stress" not in eq.presets.potential(conservative=False).claims


@pytest.mark.parametrize("claims", [("conservative", "periodic"), FULL.claims])
def test_a_saved_contract_keeps_the_claims_that_it_has(claims, tmp_path):
    claiming(*claims).save(tmp_path / "contract.toml")
    assert eq.Contract.load(tmp_path / "contract.toml").claims == claims


def test_witnesses_open_in_ase_and_the_page_plots_the_scans(tmp_path):
    class Faulty(Toy):
        def compute(self, atoms, changes):
            found = super().compute(atoms, changes)
            return found | {"stress": -found["stress"]}

    model, contract = Faulty("hard_cutoff"), claiming("stress", "smooth", "repulsive")
    report = quick(model, contract, crystal(), trials=1)
    for suffix in ("xyz", "html", "json", "md"):
        report.save(tmp_path / f"report.{suffix}")
    frames = ase.io.read(tmp_path / "report.xyz", ":")
    strained = next(atoms for atoms in frames if atoms.info["claim"] == "stress")
    strained.calc = model
    numerical = calculate_numerical_stress(strained, 1e-6, force_consistent=False)
    assert strained.get_stress() == pytest.approx(-numerical, abs=1e-6)
    inside, outside = (atoms for atoms in frames if atoms.info["claim"] == "smooth")
    assert inside.get_distance(0, 1) < CUTOFF < outside.get_distance(0, 1)
    jump = model.get_potential_energy(outside) - model.get_potential_energy(inside)
    assert jump == pytest.approx(report.claims[1].absolute, rel=1e-4)
    assert (tmp_path / "report.html").read_text("utf-8").count("Scans: ") == 2
    assert eq.Report.load(tmp_path / "report.json").to_dict() == report.to_dict()
    saved = json.loads((tmp_path / "report.json").read_text("utf-8"))["claims"][1]["witness"]
    assert eq.replay(saved, model, contract, crystal()) == pytest.approx(saved["defect"])
    with pytest.raises(eq.EquipactError, match="another example"):
        eq.replay(saved, model, contract, boxed_molecule())


class Pairs(torch.nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.depth, self.pairs = fault, torch.nn.Parameter(torch.tensor(0.5)), None

    @torch.enable_grad()
    def forward(self, z, pos):
        pos = pos.detach().requires_grad_()
        every = torch.triu_indices(len(z), len(z), 1)
        if self.fault != "stateless" or self.pairs is None or self.pairs[0] != len(z):
            self.pairs = len(z), every[:, (pos[every[0]] - pos[every[1]]).norm(dim=1) < 4]
        i, j = self.pairs[1]
        r = (pos[i] - pos[j]).norm(dim=1)
        core = {"repulsive": 0.0}.get(self.fault, 0.02) * z[i] * z[j] / r**2
        envelope = 1 if self.fault == "smooth" else (1 - r / 4).relu() ** 3
        energy = ((core - self.depth * (-r / 2).exp()) * envelope).sum()
        energy = energy + (self.fault == "additive") * 0.01 * energy**2
        return {"energy": energy, "forces": -torch.autograd.grad(energy, pos)[0]}


@pytest.mark.parametrize("fault", [None, "stateless", "smooth", "additive", "repulsive"])
def test_a_torch_model_of_arrays(fault):
    inputs = {"z": "scalar[atom]", "pos": "point[atom]"}
    outputs = {"energy": "scalar", "forces": "vector[atom]"}
    contract = eq.Contract("T(3)", inputs, outputs, claims=[fault] if fault else FULL.claims[4:])
    example = {"z": torch.full([4], 29), "pos": torch.tensor(cluster().positions).float()}
    report = quick(Pairs(fault), contract, example, trials=1)
    assert {claim.verdict for claim in report.claims} == {"broken" if fault else "holds"}


def altered(change):
    """A sound potential as a function, with `change(atoms, outputs)` applied to what it returns."""

    def model(atoms):
        found = {"stress": None} | Toy().compute(atoms, ["cell"])
        del found["energies"]
        return found | change(atoms, found)

    return model


@pytest.mark.parametrize("claim", ["smooth", "repulsive"])
@pytest.mark.parametrize("second", [cluster, crystal])
def test_forces_that_are_not_finite_are_no_pass_whatever_the_next_example_gives(claim, second):
    def nan_for_close_gold(atoms, found):
        gold = atoms.positions[atoms.numbers == 79]
        close = (pdist(gold) < 1).any()
        return {"forces": found["forces"] * np.nan} if close else {}

    report = quick(altered(nan_for_close_gold), claiming(claim), [cluster(), second()], trials=1)
    assert report.verdict == "inconclusive"
    assert "not finite" in report.remedy


def test_each_example_brings_its_species_whatever_their_input_is_called():
    def model(types, pos):
        return Pairs("repulsive" if types[0] == 6 else None)(types, pos)

    inputs = {"types": "scalar[atom]", "pos": "point[atom]"}
    outputs = {"energy": "scalar", "forces": "vector[atom]"}
    contract = eq.Contract("T(3)", inputs, outputs, claims="repulsive")
    examples = [{"types": torch.full([3], n), "pos": 2 * torch.eye(3)} for n in (14, 6)]
    report = quick(model, contract, examples, trials=1)
    assert (report.verdict, report.witness.example) == ("broken", 1)


@pytest.mark.parametrize(
    ("example", "left"), [(crystal, "open direction"), (cluster, "Other bases")]
)
def test_the_half_of_a_claim_that_does_not_apply_is_listed(example, left):
    report = quick(Toy(), claiming("lattice"), example(), trials=1)
    assert any(left in line for line in report.untested)


def test_outputs_that_a_claim_leaves_out_are_listed():
    def change(atoms, found):
        return {
            "free_energy": found["energy"],
            "energy": np.float32(found["energy"] - 1e7 * len(atoms)),
        }

    outputs = FULL.outputs | {"free_energy": "scalar"}
    contract = eq.Contract("T(3)", FULL.inputs, outputs, claims="periodic")
    report = quick(altered(change), contract, crystal(), trials=1)
    assert {claim.verdict for claim in report.claims} == {"holds"}
    assert "Whether doubling the cell changes nothing, in free_energy." in report.untested
    assert any("in energy: rounding could hide" in line for line in report.untested)


def test_a_total_charge_is_neither_doubled_nor_split():
    charged = crystal()
    charged.info["charge"] = 1
    model = altered(lambda atoms, found: {"energy": found["energy"] + atoms.info["charge"]})
    report = quick(model, claiming("periodic", "additive"), charged, trials=1)
    assert report.verdict == "holds"
    assert sum("the charge" in line for line in report.untested) == 2
