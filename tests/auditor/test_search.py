"""Faults that random poses of the example miss. Each is confirmed by direct calls."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ase.build import bulk
from ase.calculators.emt import EMT
from scipy.spatial.transform import Rotation
from torch import nn

import equipact as eq
from tests.auditor.parts import Wired, chain, gated

FIELD = eq.Contract("E(3) * S(n)", "point[n]", "vector[n]")
BATCH = {"pos": "point[n]", "batch": "batch(n)"}
TURN = torch.tensor(Rotation.from_rotvec([0.3, 1.1, -0.7]).as_matrix())


def cloud(count=6):
    return 1.5 * torch.randn(count, 3, dtype=torch.float64, generator=torch.manual_seed(1))


def audit(model, contract=FIELD, example=None, **options):
    example = cloud() if example is None else example
    return eq.audit(model, contract, example, explain=False, **options)


def pair_field(edit):
    def model(pos):
        offsets = pos[:, None] - pos
        return (edit(offsets) * torch.exp(-offsets.norm(dim=-1, keepdim=True) / 5)).sum(1)

    return model


def rotation_error(model, pos, matrix=TURN):
    return float((model(pos @ matrix.T) - model(pos) @ matrix.T).norm())


def test_a_rotation_is_aimed_at_a_clamp_that_few_poses_reach():
    pos = cloud()
    longest = max(pos - pos.mean(0), key=torch.norm)
    limit = 0.9999 * float(longest.norm())
    model = chain(centre=lambda x: x - x.mean(0), clip=lambda v: v.clamp(-limit, limit))
    onto_x = torch.tensor(Rotation.align_vectors([1, 0, 0], longest.numpy())[0].as_matrix())
    assert rotation_error(model, pos) < 1e-12 < 1e-5 < rotation_error(model, pos, onto_x)
    report = audit(model)
    assert (report.verdict, report.witness.variation) == ("broken", None)
    moved = longest.numpy() @ np.array(report.witness.element["matrix"]).T
    assert np.abs(moved).max() > limit


@pytest.mark.parametrize("library", [torch, np])
def test_a_translation_goes_far_enough_to_meet_a_clip(library):
    def model(pos):
        clipped = torch.as_tensor(library.clip(library.asarray(pos), -2e3, 2e3))
        return clipped - clipped.mean(0)

    assert (model(cloud() + 3e3) - model(cloud())).norm() > 1
    report = audit(model)
    assert report.verdict == "broken"
    assert np.abs(report.witness.element["translation"]).max() > 1.9e3


@pytest.mark.parametrize("axis", range(3))
def test_a_bond_is_put_on_each_axis(axis):
    def across(offsets):
        side = F.normalize(
            torch.linalg.cross(offsets, torch.eye(3)[axis].expand_as(offsets).to(offsets)),
            dim=-1,
            eps=1e-9,
        )
        return offsets * side.square().sum(-1, keepdim=True)

    assert rotation_error(pair_field(across), cloud()) < 1e-12
    assert audit(pair_field(across)).verdict == "broken"


def first_32(offsets):
    return offsets * (torch.arange(len(offsets)) < 32)[:, None]


def guarded(offsets):
    return torch.where(offsets.norm(dim=-1, keepdim=True) < 0.6, offsets.relu(), offsets)


def clipped_beyond_the_example(offsets):
    limit = 1.2 * float(torch.pdist(cloud()).max())
    return offsets.clamp(-limit, limit)


@pytest.mark.parametrize(
    ("edit", "variation"),
    [
        (guarded, "with a close pair"),
        (clipped_beyond_the_example, "with its points spread out"),
        (first_32, "with 48 points"),
    ],
)
def test_the_example_is_varied_and_the_witness_replays(edit, variation):
    model = pair_field(edit)
    assert rotation_error(model, cloud()) < 1e-12
    report = audit(model)
    assert (report.verdict, report.witness.variation) == ("broken", variation)
    assert variation in " ".join(str(report).split())
    witness = report.to_dict()["witness"]
    assert eq.replay(witness, model, FIELD, cloud()) == pytest.approx(report.witness.defect)
    assert eq.replay(witness, pair_field(gated), FIELD, cloud()) < 1e-12


@pytest.mark.parametrize(("counts_padding", "verdict"), [(True, "broken"), (False, "holds")])
def test_a_full_mask_gets_some_padding(counts_padding, verdict):
    def model(pos, mask):
        centre = pos[mask].sum(0) / (len(pos) if counts_padding else mask.sum())
        return (pos - centre) * mask[:, None]

    contract = eq.Contract("E(3)", {"pos": "point[n]", "mask": "scalar[n]"}, "vector[n]")
    example = {"pos": cloud(), "mask": torch.ones(6, dtype=torch.bool)}
    assert audit(model, contract, example).verdict == verdict


def centring(leaks):
    def model(pos, batch):
        same = (batch[:, None] == batch).to(pos) + leaks
        return pos - same @ pos / same.sum(1, keepdim=True)

    return model, {"pos": cloud(8), "batch": torch.tensor([0, 0, 0, 1, 1, 1, 2, 2])}


@pytest.mark.parametrize(("leaks", "verdict"), [(0.01, "broken"), (0, "holds")])
def test_graphs_are_moved_apart(leaks, verdict):
    model, example = centring(leaks)
    shifted = example["pos"] + (example["batch"] == 1)[:, None]
    change = (model(shifted, example["batch"]) - model(**example))[:3].norm()
    assert (change > 1e-9) == bool(leaks)
    report = audit(model, eq.Contract("E(3) * S(n)", BATCH, "vector[n]"), example)
    assert report.verdict == verdict
    assert not any("Leaks" in line for line in report.untested)


def test_graphs_stay_together_in_training_mode_or_with_a_shared_value():
    model, example = centring(0.01)
    contract = eq.Contract("E(3)", BATCH, "vector[n]")
    training = audit(Wired(lambda _, **x: model(**x)), contract, example, training=True)
    pooled = audit(lambda **x: model(**x)[0], eq.Contract("E(3)", BATCH, "vector"), example)
    for report, why in ((training, "training mode"), (pooled, "outputs is not tied")):
        assert report.verdict == "holds"
        assert any("Leaks" in line and why in line for line in report.untested)


@pytest.mark.parametrize(("axes", "mixes"), [((0, 1), True), (1, False)])
def test_mixing_along_an_unnamed_axis_is_listed_and_no_failure(axes, mixes):
    model = chain(centre=lambda pos: pos - pos.mean(axes, keepdim=True), gate=gated)
    contract = eq.Contract("E(3)", "point[_, n]", "vector[_, n]")
    report = audit(model, contract, cloud(12).view(2, 6, 3))
    assert report.verdict == "holds"
    assert any("batch" in line and "`centre`" in line for line in report.untested) == mixes


def test_what_never_ran_is_named_whether_or_not_a_cause_is_sought():
    def wiring(self, v):
        rare = v.norm(dim=-1) > 1e3
        v = v.index_add(0, rare.nonzero()[:, 0], self.empty(v[rare]))
        return self.drop(self.clip(self.switch(self.floor(v))))

    parts = chain(
        clip=lambda v: v.clamp(-1e3, 1e3),
        switch=lambda v: torch.where(v.isnan(), 0, v),
        floor=lambda v: v / v.norm(dim=-1, keepdim=True).clamp(min=1e-9),
    )
    model = Wired(
        wiring,
        spare=nn.Sequential(nn.Linear(3, 3)),
        empty=nn.Linear(3, 3),
        drop=nn.Dropout(0.1),
        **dict(parts.named_children()),
    ).double()
    contract = eq.Contract("O(3)", "vector", "vector")
    report = audit(model, contract, cloud())
    assert report.verdict == "holds"
    assert report.untested == eq.audit(model, contract, cloud()).untested
    text = "\n".join(report.untested)
    for expected in ("called: `spare`.", "rows: `empty`.", "clamp in `clip`", "where in `switch`"):
        assert expected in text
    assert "runs: `drop`." in text
    assert "`floor`" not in text  # a clamp of a length cannot break the symmetry


def test_the_search_adds_at_most_half_to_the_calls(monkeypatch):
    model = pair_field(lambda offsets: offsets.clamp(-1e6, 1e6).tanh() * 0 + gated(offsets))
    contract = eq.Contract("O(3)", "point[n]", "vector[n]")
    searched = audit(model, contract, trials=1)
    monkeypatch.setattr("equipact.auditor.pipeline.search", lambda *_: None)
    calls = [int(r.method["model calls"]) for r in (searched, audit(model, contract, trials=1))]
    assert calls[1] < calls[0] <= 1.5 * calls[1]
    assert any(line.startswith("To spare calls") for line in searched.untested)


def test_no_input_of_ours_is_much_denser_than_the_example():
    volumes = []

    def model(atoms):
        volumes.append(atoms.get_volume() / len(atoms))
        atoms.calc = EMT()
        return {"energy": atoms.get_potential_energy(), "forces": np.abs(atoms.get_forces())}

    crystal = bulk("Cu") * (2, 1, 1)
    crystal.rattle(0.05, seed=0)
    laws = {"positions": "point[atom]", "cell": "cell"}
    contract = eq.Contract("O(3)", laws, {"energy": "scalar", "forces": "vector[atom]"})
    assert eq.audit(model, contract, crystal, trials=1).verdict == "broken"
    assert min(volumes) > crystal.get_volume() / len(crystal) / 2


def test_a_maximum_is_watched_as_a_clamp():
    model = chain(clip=lambda v: torch.maximum(v, torch.tensor(-1e3)))
    report = audit(model, eq.Contract("O(3)", "vector", "vector"), cloud())
    assert report.verdict == "holds"
    assert any("a clamp in `clip`" in line for line in report.untested)


def test_an_error_too_small_to_judge_in_float32_is_listed():
    pos = cloud().float()
    limit = 0.997 * float(pos.norm(dim=1).max())

    def model(v):
        return F.hardtanh(torch.from_numpy(v.numpy().astype("float32")), -limit, limit)

    report = audit(model, eq.Contract("O(3)", "vector", "vector"), pos)
    assert report.verdict == "holds"
    assert any("with a vector on an axis" in line for line in report.untested)


def test_a_model_that_raises_with_a_bond_on_an_axis_does_not_pass():
    def framed(offsets):
        across = offsets[..., :2].norm(dim=-1) + torch.eye(len(offsets))
        assert across.min() > 1e-6, "a bond is along z"
        return offsets

    assert rotation_error(pair_field(framed), cloud()) < 1e-12
    report = eq.audit(pair_field(framed), FIELD, cloud())
    assert report.verdict == "inconclusive"
    assert "a bond is along z" in report.reason
    assert "a bond is along z" in " ".join(str(report).split())


@pytest.mark.parametrize(("raises", "text"), [(True, "too close"), (False, "not finite")])
def test_a_variation_that_the_model_cannot_take_is_listed(raises, text):
    def fragile(offsets):
        lengths = offsets.norm(dim=-1, keepdim=True)
        close = (lengths > 0) & (lengths < 0.6)
        assert not (raises and close.any()), "too close"
        return offsets.where(~close, torch.nan)

    report = audit(pair_field(fragile))
    assert report.verdict == "holds"
    assert any("close pair" in line and text in line for line in report.untested)


@pytest.mark.parametrize(("leaks", "verdict"), [(0.1, "broken"), (0, "approximate")])
def test_a_tolerance_for_a_small_error_does_not_hide_a_leak(leaks, verdict):
    centred, example = centring(leaks)

    def model(pos, batch):
        return centred(pos, batch) * torch.tensor([1, 1, 1.0001])

    contract = eq.Contract("E(3)", BATCH, "vector[n]")
    assert audit(model, contract, example, tolerance=1e-3).verdict == verdict
