"""Rules of the auditor's design that import-linter cannot see."""

import importlib

import pytest
import torch

import equipact as eq
from equipact.auditor import pipeline
from equipact.auditor.assemble import assemble
from equipact.contracts.claims import CLAIMS


def test_building_a_report_never_calls_the_model(monkeypatch):
    calls, counts = [], []

    def model(pos):
        calls.append(None)
        return torch.pdist(pos).sum(), (pos - pos.mean(0)).relu()

    def counting(*stages):
        counts.append(len(calls))
        return assemble(*stages)

    monkeypatch.setattr(pipeline, "assemble", counting)
    contract = eq.Contract("E(3)", "point[n]", ("scalar", "vector[n]"), claims="conservative")
    report = eq.audit(model, contract, torch.randn(5, 3))
    assert report.suspect.op == "relu"
    assert counts == [len(calls)] == [int(report.method["model calls"])]


@pytest.mark.parametrize("claim", CLAIMS)
def test_each_claim_in_the_table_has_its_check(claim):
    module = importlib.import_module(f"equipact.auditor.claims.{claim}")
    assert callable(module.check)
    assert callable(module.residuals)


def test_an_unused_buffer_does_not_make_a_model_large():
    model = torch.nn.Linear(3, 3)
    model.register_buffer("unused", torch.zeros(3_000_000))
    report = eq.audit(model, eq.Contract("O(3)", "vector", "vector"), torch.randn(5, 3))
    assert {result.precision for result in report.results} == {"float64"}
