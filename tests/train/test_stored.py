"""Runs that were written in format 1 load, and predict what they did then."""

import json

import pytest
import torch
from safetensors.torch import load_file

import equipact as eq
from equipact.train.recipes import RECIPES
from tests.train.store_runs import RUNS, STORED, outputs_of


def test_every_recipe_has_a_stored_run():
    records = [json.loads(path.read_text()) for path in STORED.glob("*/run.json")]
    assert {record["recipe"] for record in records if record["format"] == 1} == set(RECIPES)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_predicts_the_same(name):
    sides = {"inputs": {}, "outputs": {}}
    for key, value in load_file(STORED / name / "example.safetensors").items():
        side, _, label = key.partition("/")
        sides[side][label] = value
    outputs = outputs_of(eq.load(STORED / name), sides["inputs"])
    for label, expected in sides["outputs"].items():
        size = expected.abs().max().item()
        assert size > 0
        torch.testing.assert_close(outputs[label], expected, rtol=0, atol=2e-5 * size)
