import pytest

from equipact.ssl.evaluation import classifiers


@pytest.fixture
def quick(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("equipact.train.results.learning_curve", lambda *_: b"")
    monkeypatch.setattr("equipact.ssl.evaluation.equivariance.MOST_VIEWS", 2)
    monkeypatch.setattr("equipact.ssl.augment.views.STATISTICS_SAMPLES", 500)
    monkeypatch.setattr(classifiers, "EPISODES", 20)
