import csv

import ase.io
import numpy as np
import pytest
import torch
from ase import units
from scipy.spatial.transform import Rotation

import equipact as eq
from equipact.errors import InputError
from equipact.train import evaluate, open_run, predict, train
from equipact.train.recipes import find_recipe
from tests.train.samples import molecules, qm9_text, write_molecules

pytestmark = pytest.mark.usefixtures("no_curve")
TINY = {"features": 8, "layers": 1, "steps": 2, "validations": 1, "audit": False, "progress": False}
MIRROR = -Rotation.from_rotvec([0.3, -1.0, 0.5]).as_matrix()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_molecules(tmp_path_factory.mktemp("data") / "molecules.xyz")


def call(model, atoms, matrix=None):
    pos = atoms.positions if matrix is None else atoms.positions @ matrix.T + 1.0
    dtype = next(model.parameters()).dtype
    return model(torch.tensor(pos, dtype=dtype), torch.tensor(atoms.numbers)).detach().numpy()


def as_matrix(voigt):
    return voigt[:, [[0, 5, 4], [5, 1, 3], [4, 3, 2]]]


@pytest.mark.parametrize(
    ("settings", "law", "moved"),
    [
        ({"target": "total", "model": "schnet"}, "scalar", lambda y: y),
        ({"target": "crowding"}, "scalar", lambda y: y),
        ({"target": "moment", "model": "tfn"}, "vector", lambda y: y @ MIRROR.T),
        ({"target": "moment", "law": "pseudovector"}, "pseudovector", lambda y: -y @ MIRROR.T),
        ({"target": "moment", "law": "3*scalar"}, "3*scalar", lambda y: y),
        ({"target": "polar", "model": "many_body"}, "tensor(2)", lambda y: MIRROR @ y @ MIRROR.T),
        ({"target": "push"}, "vector", lambda y: y @ MIRROR.T),
        ({"target": "polar"}, "tensor(2)", lambda y: MIRROR @ y @ MIRROR.T),
        ({"target": "polar", "law": "Voigt"}, "voigt", lambda y: MIRROR @ y @ MIRROR.T),
    ],
)
def test_the_loaded_model_keeps_the_law_with_its_offsets(tmp_path, data, settings, law, moved):
    train("property", tmp_path, data=data, precision="64", **TINY, **settings)
    assert open_run(tmp_path).metadata["law"] == law
    model, (atoms,) = eq.load(tmp_path), molecules(1, seed=1)
    before, after = call(model, atoms), call(model, atoms, MIRROR)
    if law == "voigt":
        before, after = as_matrix(before), as_matrix(after)
    assert np.abs(before).max() > 1e-7
    np.testing.assert_allclose(after, moved(before), rtol=1e-12, atol=1e-12)


def test_a_small_term_on_a_huge_offset_is_learnt(tmp_path):
    data = write_molecules(tmp_path / "many.xyz", 120)
    settings = {**TINY, "features": 16, "steps": 100, "lr": 0.02}
    metrics = train("property", tmp_path / "run", data=data, target="total", **settings)
    facts = open_run(tmp_path / "run").metadata
    assert facts["pool"] == "sum"
    assert metrics["test"]["rmse"] < 0.3 * facts["normalisation"]["scale"][0] < 1


def test_predictions_read_back_in_ase_and_give_the_test_metric(tmp_path, data):
    held_out = write_molecules(tmp_path / "test.xyz", 5, seed=2)
    run = tmp_path / "run"
    metrics = train("property", run, data=data, test=held_out, target="push", batch_size=2, **TINY)
    assert predict(run, held_out, tmp_path / "out.xyz") == 5
    frames = ase.io.read(tmp_path / "out.xyz", ":")
    errors = np.concatenate([f.arrays["push"] - f.arrays["ref_push"] for f in frames])
    assert np.abs(errors).mean() == pytest.approx(metrics["test"]["mae"], rel=1e-5)
    assert evaluate(run, held_out, audit=False)["test"] == metrics["test"]
    assert frames[4].info["name"] == "m4"
    assert open_run(run).config.model == "many_body"
    predict(run, held_out, tmp_path / "out.CSV")
    last = list(csv.DictReader((tmp_path / "out.CSV").read_text().splitlines()))[-1]
    assert (last["frame"], last["element"]) == ("5", frames[4].symbols[-1])
    assert float(last["push_y"]) == pytest.approx(call(eq.load(run), frames[4])[-1, 1], abs=1e-6)


def test_labels_from_a_table_train_as_those_in_the_file_do(tmp_path, data):
    rows = [f"{a.info['name']},{a.info['total']}" for a in reversed(ase.io.read(data, ":"))]
    (table := tmp_path / "labels.csv").write_text("\n".join(["name,y", *rows]))
    inside = train("property", tmp_path / "a", data=data, target="total", **TINY)
    beside = train("property", tmp_path / "b", data=data, target="y", labels=table, **TINY)
    assert beside["test"] == inside["test"]
    measured = evaluate(tmp_path / "b", data, labels=table, audit=False)
    assert measured["test"] == evaluate(tmp_path / "a", data, audit=False)["test"]
    with pytest.raises(InputError, match="has no label 'y'"):
        evaluate(tmp_path / "b", data)


def test_an_unseen_element_is_named_and_no_partial_output_is_left(tmp_path, data):
    train("property", tmp_path / "run", data=data, target="total", batch_size=1, **TINY)
    ase.io.write(tmp_path / "new.xyz", molecules(2) + molecules(1, elements=(1, 16)))
    with pytest.raises(InputError, match=r"frame 3 contains S, .*knows H, C, O"):
        predict(tmp_path / "run", tmp_path / "new.xyz", tmp_path / "out.csv")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new.xyz", "run"]


def test_three_numbers_for_three_atoms_need_a_law(tmp_path):
    rng = np.random.default_rng(0)
    data = tmp_path / "water.npz"
    np.savez(data, z=[8, 1, 1], pos=rng.normal(size=(10, 3, 3)), y=rng.normal(size=(10, 3)))
    recipe = find_recipe("property")

    def label_shape(**law):
        prepared = recipe.prepare(recipe.config_type(data=data, target="y", **law))
        return prepared.train.batch(np.arange(2))["label"].shape

    assert (label_shape(law="vector"), label_shape(law="scalar")) == ((2, 3), (6,))
    with pytest.raises(InputError, match="of the frame or of each of its 3 atoms"):
        label_shape()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "--target is required.*name, total, moment, polar.*crowding, push"),
        ({"target": "name"}, "not numeric"),
        ({"target": "total", "law": "vector"}, "needs 3 number"),
        ({"target": "total", "test_share": 0.95}, "leaves none to train on"),
    ],
)
def test_a_wrong_request_leaves_no_folder(tmp_path, data, settings, message):
    with pytest.raises(InputError, match=message):
        train("property", tmp_path / "run", data=data, **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("target", "expected"),
    [("homo", -0.25 * units.Hartree), ("U0", -0.334875 * units.Hartree), ("mu", 1.8)],
)
def test_qm9_converts_the_original_files(tmp_path, target, expected):
    for number in range(1, 9):
        (tmp_path / f"dsgdb9nsd_{number:06}.xyz").write_text(qm9_text(number))
    recipe = find_recipe("qm9")
    data = recipe.prepare(recipe.config_type(data=tmp_path, target=target))
    assert (len(data.train), len(data.validation), len(data.test)) == (6, 1, 1)
    assert data.test.batch(np.arange(1))["label"].item() == pytest.approx(expected)


def test_qm9_keeps_a_given_split_and_its_preset_is_the_papers_network(tmp_path):
    pos = np.random.default_rng(0).normal(size=(5, 2, 3))
    np.savez(tmp_path / "a.npz", z=[1, 6], pos=pos, homo=[1, 2, 30, 400, 3], split=[0, 0, 1, 2, 0])
    settings = {"data": tmp_path / "a.npz", "epochs": 1, "audit": False, "progress": False}
    metrics = train("qm9", tmp_path / "run", preset="paper", **settings)
    assert metrics["validation"]["mae"] == pytest.approx(28, abs=2)
    assert metrics["test"]["mae"] == pytest.approx(398, abs=2)
    layers = eq.load(tmp_path / "run").network.layers
    assert [(x.phi_e[0].in_features, x.gate.in_features) for x in layers] == [(257, 128)] * 7


def test_resuming_refuses_a_folder_whose_labels_changed(tmp_path):
    (folder := tmp_path / "qm9").mkdir()
    for number in range(1, 9):
        (folder / f"{number}.xyz").write_text(qm9_text(number))
    train("qm9", tmp_path / "run", data=folder, **TINY)
    for number in range(1, 9):
        (folder / f"{number}.xyz").write_text(qm9_text(number, homo="-0.3"))
    with pytest.raises(InputError, match="contents have changed"):
        train(None, tmp_path / "run", resume=True)
