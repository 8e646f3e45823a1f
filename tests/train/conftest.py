import pytest

from tests.train import toy


@pytest.fixture
def toy_recipe(monkeypatch):
    toy.register(monkeypatch.setitem)


@pytest.fixture
def no_curve(monkeypatch):
    """Drawing the learning curve takes longer than training a toy does."""
    monkeypatch.setattr("equipact.train.results.learning_curve", lambda *_: b"")
