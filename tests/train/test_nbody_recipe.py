import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import equipact as eq
from equipact.dynamics import NBody
from equipact.errors import InputError
from equipact.train import evaluate, open_run, predict, train
from equipact.train.recipes import find_recipe
from tests.train.samples import write_particles

pytestmark = pytest.mark.usefixtures("no_curve")
TINY = {"features": 8, "layers": 2, "steps": 3, "validations": 1, "audit": False, "progress": False}


@pytest.mark.parametrize("model", ["egnn", "schnet", "tfn", "many_body", "radial_field", "gnn"])
def test_only_the_plain_network_breaks_the_symmetry(tmp_path, model):
    data = write_particles(tmp_path / "a.npz", y_velocity=np.ones((20, 3, 3)))
    train("nbody", tmp_path / "run", data=data, model=model, precision="64", **TINY)
    loaded = eq.load(tmp_path / "run")
    x, v = torch.randn(2, 2, 4, 3, dtype=torch.float64)
    charge = torch.tensor([[1, -1, 1, 1]] * 2)
    turn = -torch.from_numpy(Rotation.from_rotvec([1, 2, 0.5]).as_matrix())
    later_x, later_v = loaded(x, v, charge)
    moved = torch.stack(loaded(x @ turn + 1, v @ turn, charge))
    expected = torch.stack([later_x @ turn + 1, later_v @ turn])
    assert torch.allclose(moved, expected, atol=1e-10) == (model != "gnn")


def test_it_learns_in_two_dimensions_and_predicts_what_it_measures(tmp_path):
    data, run = write_particles(tmp_path / "a.npz", 60, dim=2), tmp_path / "run"
    train("nbody", run, data=data, **{**TINY, "steps": 60, "lr": 0.03, "batch_size": 16})
    assert predict(run, data, tmp_path / "out.csv") == 60
    table = np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1)
    assert table[-1, :2].tolist() == [60, 3]
    with np.load(data) as arrays:
        mse = np.square(table[:, 2:] - arrays["y"].reshape(-1, 2)).mean()
        assert mse < 0.3 * np.square(arrays["x"] + arrays["v"] - arrays["y"]).mean()
    assert evaluate(run, data, audit=False)["test"]["mse"] == pytest.approx(mse, rel=1e-4)


def test_the_preset_has_the_papers_inputs_and_gives_positions_only(tmp_path):
    data = write_particles(tmp_path / "a.npz", split=np.arange(20) % 3)
    train("nbody", tmp_path / "run", preset="paper", data=data, steps=1, audit=False)
    assert open_run(tmp_path / "run").data["sizes"] == {"train": 7, "validation": 7, "test": 6}
    model = eq.load(tmp_path / "run")
    assert model(*torch.randn(2, 1, 5, 3), torch.ones(1, 5)).shape == (1, 5, 3)
    assert [x.phi_e[0].in_features for x in model.network.network.layers] == [2 * 64 + 1 + 2] * 4


def test_a_simulator_supplies_velocities_only_for_a_file_that_it_reproduces(tmp_path):
    arrays = NBody().sample(10, warmup=0, horizon=50)
    later = arrays.pop("y_velocity")
    recipe = find_recipe("nbody")

    def prepare(**changed):
        np.savez(tmp_path / "a.npz", **{**arrays, **changed})
        shares = {"validation_share": 0, "test_share": 0}
        return recipe.prepare(recipe.config_type(data=tmp_path / "a.npz", horizon=50, **shares))

    np.testing.assert_allclose(prepare().train.batch(np.arange(10))["y_velocity"], later, 1e-5)
    assert not prepare(y=arrays["y"] + 0.01).metadata["velocities"]


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"v": np.ones((20, 3, 2))}, r"v needs numbers of shape \(20, 3, 3\)"),
        ({"charge": np.full((20, 3), np.nan)}, "charge is not finite in system 1"),
        ({"split": np.full(20, 3)}, "split must hold 0"),
        ({"split": np.ones(20)}, "training set is empty"),
        ({"x": np.ones((1, 2001, 3))}, "It needs 2 to 2,000"),
    ],
)
def test_a_faulty_file(tmp_path, changed, message):
    with pytest.raises(InputError, match=message):
        train("nbody", tmp_path / "run", data=write_particles(tmp_path / "a.npz", **changed))
