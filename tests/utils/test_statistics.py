import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import linear_model, preprocessing

from equipact.utils.intervals import Interval, margin_of_error
from equipact.utils.regression import Ridge, ZScore


@pytest.fixture
def problem():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, 4)) * [1, 10, 0.1, 3] + 5
    return x, x @ rng.normal(size=(4, 2)) + rng.normal(size=(30, 2))


def test_ridge_agrees_with_scikit_learn(problem):
    x, y = problem
    z = preprocessing.scale(x)
    expected = linear_model.Ridge(alpha=0.3 * len(x)).fit(z, y).predict(z)
    found = Ridge(torch.tensor(x), torch.tensor(y)).predictor(0.3)(torch.tensor(x))
    np.testing.assert_allclose(found, expected)


def test_leaving_one_out_equals_refitting(problem):
    x, y = problem
    z, centred = preprocessing.scale(x), y - y.mean(0)
    penalty, held_out = Ridge(torch.tensor(x), torch.tensor(y)).leave_one_out([0.01, 100.0])
    refitted = linear_model.Ridge(alpha=0.01 * len(x), fit_intercept=False).fit(z[1:], centred[1:])
    assert penalty == 0.01
    np.testing.assert_allclose(held_out[:1], refitted.predict(z[:1]))


def test_a_constant_column_scores_zero():
    rows = torch.stack([torch.full((700,), 0.1), torch.arange(700.0)], 1)
    scores = ZScore(rows)(rows)
    assert not scores[:, 0].any()
    assert scores[:, 1].std(correction=0) == pytest.approx(1)


def test_intervals_agree_with_scipy():
    values = [1.0, 2.5, 4.0, 4.5]
    interval = Interval.of(values)
    expected = stats.t.interval(0.95, 3, np.mean(values), stats.sem(values))
    assert (interval.low, interval.high) == pytest.approx(expected)
    assert margin_of_error(values) == pytest.approx(1.96 * stats.sem(values))
    assert np.isnan(margin_of_error([1.0]))
