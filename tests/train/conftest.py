import pytest

from equipact.train.recipes import RECIPES


@pytest.fixture
def toy_recipe(monkeypatch):
    monkeypatch.setitem(RECIPES, "toy", "tests.train.toy:Toy")


@pytest.fixture
def no_curve(monkeypatch):
    """Drawing the learning curve takes longer than training a toy does."""
    monkeypatch.setattr("equipact.train.results.learning_curve", lambda *_: b"")
