from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import equipact as eq
from equipact.datacheck.cost.comparison import recommend
from equipact.datacheck.cost.fitting import Split
from examples import field_relaxation, mixing_sweep

RNG = np.random.default_rng(3)
VECTORS = RNG.normal(size=(300, 2))
QUARTERS = eq.Contract("C(4)", "vector", "vector")


def test_the_sweep_of_a_stretch_follows_its_closed_forms():
    points = mixing_sweep.sweep()
    assert len(points) == 11
    for point in points:
        assert point.error == pytest.approx(point.mix**2 / 4, abs=1e-12)
        assert point.defect == pytest.approx((1 - point.mix) ** 2, abs=1e-12)


def test_a_users_model_pays_the_known_price_of_a_wrong_symmetry(tmp_path):
    state = torch.get_rng_state()
    report = eq.symmetry_cost(
        QUARTERS, VECTORS, VECTORS * [2, 1], lambda: nn.Linear(2, 2), steps=40, lr=0.2
    )
    assert (report.recommendation, report.subgroup) == ("use subgroup", "C(2)")
    errors = {name: variant.error.mean for name, variant in report.variants.items()}
    assert errors["symmetrised"] == pytest.approx(0.5, rel=0.25)
    assert errors["augmented"] > 0.25
    assert max(errors["free"], errors["subgroup"]) < errors["symmetrised"] / 5
    assert report.variants["symmetrised"].against_free.low > 0
    assert report.curve[-1].defect < 1e-10 < 1 < report.curve[0].defect
    assert torch.equal(state, torch.get_rng_state())
    assert report.to_dict()["cost"]["recommendation"] == "use subgroup"
    report.save(tmp_path / "cost.html")
    assert "data:image/png" in (tmp_path / "cost.html").read_text(encoding="utf-8")


def test_a_field_gives_the_subgroup_about_its_axis():
    data = field_relaxation.simulate((0, 0, 2.0), 200, 0)
    report = eq.symmetry_cost(field_relaxation.ONE_SYSTEM, *data, seeds=2, steps=8, batch_size=16)
    assert report.subgroup == "O(2, axis=z) * T(3) * S(atom)"
    assert report.recommendation == "use subgroup"


def test_a_learnt_relaxation_follows_the_field_and_keeps_its_bound():
    on, off = (field_relaxation.compare(field, steps=40) for field in ((0, 0, 1.0), None))
    assert on["relaxed"] < on["strict"] / 2
    assert off["weight"] < on["weight"] / 4
    assert on["audit"].status == off["audit"].status == 0


@pytest.mark.parametrize("kind", ["classes", "masks", "molecules"])
def test_the_default_model_fits_each_kind_of_data_and_its_average_is_exact(kind):
    images = RNG.random((30, 1, 6, 6))
    clouds = [RNG.normal(size=(2 + n % 2, 2)) for n in range(30)]
    contract, inputs, targets = {
        "classes": (eq.Contract("D(1)", "image", "labels(flip=[1, 0])"), images, np.arange(30) % 2),
        "masks": (eq.Contract("C(2)", "image", "image"), images, (images[:, 0] > 0.5).astype(int)),
        "molecules": (
            eq.Contract("SE(2)", {"pos": "point[atom]"}, {"y": "vector[atom]", "size": "scalar"}),
            {"pos": clouds},
            {"y": [x - x.mean(0) for x in clouds], "size": [x.var(0).sum() for x in clouds]},
        ),
    }[kind]
    report = eq.symmetry_cost(contract, inputs, targets, seeds=2, steps=2)
    assert report.curve[-1].defect < 1e-6 * report.curve[0].defect


@pytest.mark.parametrize(
    ("symmetrised", "relaxed", "advice"),
    [(1.02, 1, "enforce"), (2, 1, "relax"), (2, 2, "leave free")],
)
def test_the_recommendation_is_the_most_symmetric_that_does_not_lose(symmetrised, relaxed, advice):
    free = np.array([1.0, 1.2, 0.9])
    errors = {"free": free, "symmetrised": symmetrised * free, "relaxed": relaxed * free}
    assert recommend(SimpleNamespace(law="undetermined", posed=True), errors)[0] == advice


def test_no_group_lies_on_both_sides_of_a_split():
    groups = np.arange(100) // 10
    split = Split.draw(groups, RNG)
    parts = [set(groups[rows]) for rows in (split.train, split.validation, split.test)]
    assert [len(part) for part in parts] == [7, 1, 2]
    assert len(set.union(*parts)) == 10


def test_what_cannot_be_compared_is_named():
    with pytest.raises(eq.InputError, match="function that builds the model"):
        eq.symmetry_cost(QUARTERS, VECTORS, VECTORS, nn.Linear(2, 2))
    with pytest.raises(eq.InputError, match=r"returned shape \(64, 3\)"):
        eq.symmetry_cost(QUARTERS, VECTORS, VECTORS, lambda: nn.Linear(2, 3))
    hands = eq.Contract("D(1)", "vector", "labels(flip=[1, 0])")
    with pytest.raises(eq.InputError, match="holds the class -100"):
        eq.datacheck.mixing_sweep(nn.Identity(), hands, VECTORS[:3], [0, 1, -100])
    with pytest.raises(eq.ContractError, match="needs rotations or reflections"):
        eq.symmetry_cost(eq.Contract("T(2)", "point", "point"), VECTORS, VECTORS)
