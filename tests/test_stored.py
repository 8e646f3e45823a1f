"""Contracts and reports that a release saved keep opening. Never edit the stored files."""

import json
from pathlib import Path

import equipact as eq

STORED = Path(__file__).parent / "stored"


def test_a_contract_of_format_1():
    contract = eq.Contract.load(STORED / "contract-1.toml")
    assert contract.group == eq.E(3) * eq.S("atom")
    assert contract.inputs == {"z": eq.scalar["atom"], "pos": eq.point["atom"]}
    assert contract.outputs == {"energy": eq.scalar, "forces": eq.vector["atom"]}
    assert (contract.distinguishes[0], contract.distinguishes[1].scale) == ("mirror", 2)
    assert (contract.preprocessing, contract.claims) == ("positions in Å", ("conservative",))


def test_an_audit_report_of_format_1_opens_whole(tmp_path):
    saved = json.loads((STORED / "audit-1.json").read_text())
    report = eq.Report.load(STORED / "audit-1.json")
    assert {key: report.to_dict()[key] for key in saved} == saved
    report.save(tmp_path / "audit.html")
    assert (tmp_path / "audit.html").read_text().count("<img") == 3
