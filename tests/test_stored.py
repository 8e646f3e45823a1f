"""Contracts and reports that a release saved keep opening. Never edit the stored files."""

import json
from pathlib import Path

import pytest
from ase.build import bulk
from ase.calculators.lj import LennardJones

import equipact as eq

STORED = Path(__file__).parent / "stored"


def test_a_contract_of_format_1():
    contract = eq.Contract.load(STORED / "contract-1.toml")
    assert contract.group == eq.E(3) * eq.S("atom")
    assert contract.inputs == {"z": eq.scalar["atom"], "pos": eq.point["atom"]}
    assert contract.outputs == {"energy": eq.scalar, "forces": eq.vector["atom"]}
    assert (contract.distinguishes[0], contract.distinguishes[1].scale) == ("mirror", 2)
    assert (contract.preprocessing, contract.claims) == ("positions in Å", ("conservative",))


def stored(name):
    return eq.Contract.load(STORED / "contracts" / f"{name}-1.toml")


def test_contracts_of_poses_and_masks():
    contract, axes = stored("poses"), ("_", "res")
    laws = [eq.pose, eq.rotation, eq.mask, eq.mask(real=0)]
    laws += [eq.quaternion, eq.point + eq.quaternion("xyzw")]
    assert list(contract.laws().values()) == [law[axes] for law in laws]


def test_contracts_of_detections_signals_and_volumes():
    contract = stored("detection")
    assert (contract.group, contract.unordered) == (eq.D(4) * eq.Shift(2, margin=3), ("found",))
    places = [eq.box, eq.box("cxcywh", "relative"), eq.keypoint([(1, 2)])]
    laws = [eq.image(layout="hwc"), *(law["found"] for law in places), eq.tokens(1)]
    assert list(contract.laws().values()) == laws
    assert stored("signal").group == eq.Shift(1, dim=1)
    assert stored("volume").group == eq.Cube(48) * eq.Shift(1, dim=3)


def test_contracts_of_four_vectors_and_own_matrices():
    assert stored("jet").group == eq.Lorentz * eq.S("n")
    contract, mirror = stored("matrices"), eq.D(1).elements()[1]
    assert contract.inputs.matrix(mirror).tolist() == [[0, -1, 0], [-1, 0, 0], [0, 0, 1]]
    assert contract.outputs.matrix(mirror).tolist() == [[1, 0], [1, -1]]


def test_an_audit_report_of_format_1_opens_whole(tmp_path):
    saved = json.loads((STORED / "audit-1.json").read_text())
    report = eq.Report.load(STORED / "audit-1.json")
    assert {key: report.to_dict()[key] for key in saved} == saved
    report.save(tmp_path / "audit.html")
    assert (tmp_path / "audit.html").read_text().count("<img") == 3


def test_a_contract_with_every_physical_claim():
    contract = eq.Contract.load(STORED / "contract-1-claims.toml")
    assert " ".join(contract.claims) == (
        "conservative periodic stress lattice stateless smooth additive repulsive"
    )


def test_a_report_with_physical_claims_opens_whole_and_replays(tmp_path):
    saved = json.loads((STORED / "audit-1-claims.json").read_text("utf-8"))
    report = eq.Report.load(STORED / "audit-1-claims.json")
    assert {key: report.to_dict()[key] for key in saved} == saved
    report.save(tmp_path / "audit.html")
    assert (tmp_path / "audit.html").read_text("utf-8").count("<img") == 3
    given = LennardJones(sigma=2.3, rc=4.0), "potential-md", bulk("Cu", cubic=True)
    assert eq.replay(report.witness, *given) == pytest.approx(saved["witness"]["defect"])
