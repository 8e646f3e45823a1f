"""The forces recipe, on labels from ASE's EMT."""

import csv

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms, units

import equipact as eq
from equipact.train import evaluate, open_run, predict
from equipact.train.configs.forces import ForcesConfig
from equipact.train.recipes.forces import Forces
from tests.train.metals import OFFSETS, TINY, alloys, train_potential, written

KCAL = units.kcal / units.mol


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forces")
    test = written(folder / "test.xyz", alloys(5, seed=1))
    settings = {"steps": 80, "batch_size": 4, "lr": 0.03}
    return folder, train_potential(folder, alloys(24), test=test, **settings)


def prepared(path, **settings):
    shares = {"validation_share": 0, "test_share": 0}
    return Forces.prepare(ForcesConfig.from_layers({"data": path, **shares, **settings}))


def everything(data):
    return data.train.batch(np.arange(len(data.train)))


def relabelled(atoms, length=1.0, arrays=(), **info):
    twin = Atoms(atoms.numbers, atoms.positions / length, cell=atoms.cell / length, pbc=atoms.pbc)
    twin.info.update(info)
    twin.arrays.update(arrays)
    return twin


def test_it_learns_energies_forces_and_stress(trained):
    folder, metrics = trained
    frames = ase.io.read(folder / "test.xyz", ":")
    test = metrics["test"]
    assert test["force_mae"] < 0.2 * np.abs([frame.get_forces() for frame in frames]).mean()
    assert test["stress_mae"] < 0.5 * np.abs([frame.get_stress() for frame in frames]).mean()
    assert test["energy_mae_per_atom"] < 0.03


def test_offsets_are_fitted_and_added_in_float64(trained):
    folder, _ = trained
    offsets = open_run(folder / "run").metadata["normalisation"]["offsets"]
    np.testing.assert_allclose(offsets, [[OFFSETS["Ni"]], [OFFSETS["Cu"]]], atol=0.3, rtol=0)
    out = eq.load(folder / "run")(torch.tensor([[0, 0, 0], [0, 0, 2.4]]), torch.tensor([28, 29]))
    assert (out["energy"].dtype, out["forces"].dtype) == (torch.float64, torch.float32)


def test_metrics_are_those_of_the_written_predictions(trained, tmp_path):
    folder, metrics = trained
    assert predict(folder / "run", folder / "test.xyz", tmp_path / "out.xyz") == 5
    ours, true = (ase.io.read(path, ":") for path in (tmp_path / "out.xyz", folder / "test.xyz"))
    evaluated = evaluate(folder / "run", folder / "test.xyz", audit=False)["test"]
    for name, metric in (("energy",) * 2, ("forces", "force"), ("stress",) * 2):
        errors = [
            a.calc.results[name] - b.calc.results[name] for a, b in zip(ours, true, strict=True)
        ]
        assert metrics["test"][f"{metric}_mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-3)
    assert evaluated == metrics["test"]
    np.testing.assert_allclose(ours[0].arrays["ref_forces"], true[0].get_forces())


def test_an_unseen_element_is_named(trained, tmp_path):
    frames = alloys(2)
    frames[1].symbols[0] = "Au"
    with pytest.raises(eq.InputError, match="frame 2 contains Au"):
        predict(trained[0] / "run", written(tmp_path / "gold.xyz", frames), tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()


def in_atomic_units(atoms):
    forces = {"F": atoms.get_forces() * units.Bohr / units.Hartree}
    stress = atoms.get_stress() * units.Bohr**3 / units.Hartree
    energy = atoms.get_potential_energy() / units.Hartree
    return relabelled(atoms, units.Bohr, forces, E=energy, S=stress)


def with_a_virial(atoms):
    virial = -atoms.get_stress(voigt=False) * atoms.get_volume() / KCAL
    energy = atoms.get_potential_energy() / KCAL
    return relabelled(atoms, 1, {"force": atoms.get_forces() / KCAL}, Energy=energy, virial=virial)


def in_mixed_units(atoms):
    forces = {"REF_forces": atoms.get_forces() * units.Bohr / units.Rydberg}
    stress = atoms.get_stress(voigt=False).ravel() / units.GPa
    return relabelled(atoms, 1, forces, REF_energy=atoms.get_potential_energy(), REF_stress=stress)


@pytest.mark.parametrize(
    ("dialect", "settings"),
    [
        (
            in_atomic_units,
            {"energy_key": "E", "force_key": "F", "stress_key": "S"}
            | {"energy_unit": "Ha", "length_unit": "Bohr"},
        ),
        (with_a_virial, {"energy_unit": "KCAL/MOL", "length_unit": "Å"}),
        (in_mixed_units, {"force_unit": "Ry/bohr", "stress_unit": "gpa"}),
    ],
)
def test_other_keys_and_units_give_the_same_data(tmp_path, dialect, settings):
    frames = alloys(3)
    expected = everything(prepared(written(tmp_path / "plain.xyz", frames)))
    found = prepared(written(tmp_path / "other.xyz", list(map(dialect, frames))), **settings)
    torch.testing.assert_close(everything(found), expected, rtol=1e-6, atol=1e-5)


@pytest.mark.usefixtures("no_curve")
def test_predictions_are_in_the_units_that_training_was_given(tmp_path):
    frames = [with_a_virial(frame) for frame in alloys(6, periodic=True)]
    test, others = written(tmp_path / "test.xyz", frames), map(with_a_virial, alloys(6, seed=1))
    metrics = train_potential(tmp_path, list(others), steps=1, energy_unit="kcal/mol", test=test)
    predict(tmp_path / "run", test, tmp_path / "out.csv")
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    forces = np.array([[float(row[f"forces_{axis}"]) for axis in "xyz"] for row in rows])
    error = np.abs(forces - np.concatenate([frame.arrays["force"] for frame in frames])).mean()
    assert error * KCAL == pytest.approx(metrics["test"]["force_mae"], rel=1e-4)
    assert float(rows[0]["energy"]) == pytest.approx(frames[0].info["Energy"], rel=1e-4)


def test_md17_is_read_as_kcal_per_mole(tmp_path):
    arrays = {"z": [1, 1], "R": [[[0, 0, 0], [0, 0, 0.8]]], "E": [[-23.0]], "F": np.ones((1, 2, 3))}
    np.savez(tmp_path / "md17.npz", **arrays)
    batch = everything(prepared(tmp_path / "md17.npz"))
    assert batch["energy"].item() == pytest.approx(-23 * KCAL)
    assert batch["forces"].mean().item() == pytest.approx(KCAL)


def test_a_unit_that_the_file_states_replaces_md17s(tmp_path):
    arrays = {"z": [1, 1], "R": [[[0, 0, 0], [0, 0, 0.8]]], "E": [-23.0], "F": np.ones((1, 2, 3))}
    np.savez(tmp_path / "a.npz", **arrays, e_unit="eV")
    assert everything(prepared(tmp_path / "a.npz"))["energy"].item() == -23
    np.savez(tmp_path / "a.npz", **arrays, e_unit=b"Ha")
    assert everything(prepared(tmp_path / "a.npz"))["energy"] == pytest.approx(-23 * units.Hartree)
    np.savez(tmp_path / "a.npz", **arrays, e_unit="E_DFT")
    with pytest.raises(eq.InputError, match=r"is in 'E_DFT'.*--energy-unit"):
        prepared(tmp_path / "a.npz")
    found = everything(prepared(tmp_path / "a.npz", energy_unit="Ha"))
    assert found["energy"].item() == pytest.approx(-23 * units.Hartree)


@pytest.mark.usefixtures("no_curve")
@pytest.mark.parametrize("model", ["many_body", "tfn", "egnn", "schnet", "gnn"])
def test_every_model_trains_on_a_mix_of_cells_and_clusters(tmp_path, model):
    frames = [*alloys(4), *alloys(4, periodic=False)]
    test = written(tmp_path / "test.xyz", frames)
    others = [*alloys(4, seed=1), *alloys(4, periodic=False, seed=1)]
    metrics = train_potential(tmp_path, others, model=model, steps=2, test=test)["test"]
    cells = evaluate(tmp_path / "run", written(tmp_path / "cells.xyz", frames[:4]), audit=False)
    assert metrics["stress_mae"] == pytest.approx(cells["test"]["stress_mae"], rel=1e-4)
    assert np.isfinite(list(metrics.values())).all()


def test_the_loss_is_a_mean_over_frames(tmp_path):
    """Processes that share a batch rely on it."""
    frames = [*alloys(2), alloys(1, periodic=False)[0]]
    frames.append(relabelled(frames[2][:3], 1, {"forces": np.ones((3, 3))}, energy=-1e5))
    data = prepared(written(tmp_path / "mixed.xyz", frames))
    recipe = Forces(ForcesConfig(data=tmp_path, features=4, layers=1, cutoff=3.2), data.metadata)
    model = recipe.build_model()
    each = [recipe.loss(model, data.train.batch(np.array([i]))) for i in range(4)]
    torch.testing.assert_close(
        recipe.loss(model, everything(data)), sum(each) / 4, rtol=1e-5, atol=0
    )


def test_a_label_of_weight_zero_need_not_be_there(tmp_path):
    frames = [relabelled(frame, 1, {"forces": frame.get_forces()}) for frame in alloys(2)]
    data = prepared(written(tmp_path / "f.xyz", frames), energy_weight=0)
    recipe = Forces(ForcesConfig(data=tmp_path, energy_weight=0, **TINY), data.metadata)
    model = recipe.build_model()
    recipe.loss(model, everything(data)).backward()
    # Training in several processes needs a gradient for every weight.
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    assert recipe.measure(model, [everything(data)]).keys() == {"force_mae", "force_rmse", "error"}


def test_lone_atoms_and_suspect_units_are_reported(tmp_path, caplog):
    frames = [Atoms("Cu", info={"energy": -1.0}), *map(with_a_virial, alloys(3))]
    assert len(prepared(written(tmp_path / "f.xyz", frames)).train) == 3
    assert "No isolated Ni is given" in caplog.text
    assert "--energy-unit" in caplog.text


def test_larger_structures_get_smaller_batches_and_fewer_steps(tmp_path):
    cell = alloys(1)[0]
    small = Forces.defaults({"data": written(tmp_path / "small.xyz", Atoms(cell, pbc=False))})
    large = Forces.defaults({"data": written(tmp_path / "large.xyz", cell * 3)})
    assert small["batch_size"] > large["batch_size"] == 1
    assert small["steps"] > large["steps"]


@pytest.mark.parametrize("preset", ForcesConfig.presets)
def test_a_preset_builds_its_model(tmp_path, preset):
    config = ForcesConfig.from_layers({"data": tmp_path}, ForcesConfig.presets[preset])
    facts = {"elements": [1], "periodic": False, "neighbours": 4.0}
    normalisation = {"offsets": [[0.0]], "scale": [1.0]}
    model = Forces(config, {**facts, "normalisation": normalisation}).build_model()
    assert model(torch.eye(3), torch.ones(3).long())["forces"].sum(0).abs().max() < 1e-5


@pytest.mark.parametrize(
    ("info", "settings", "message"),
    [
        ({"E0": 1.0}, {}, "frame 1 has no label 'energy'. Labels per frame: E0.*--energy-key"),
        ({"energy": 1.0, "REF_energy": 2.0}, {}, "Say which to learn with --energy-key"),
        ({"energy": 1.0}, {"force_key": "energy"}, r"shape \(1,\), but the force needs \(4, 3\)"),
        ({"energy": 1.0}, {"stress_key": "sigma"}, "has the label 'sigma'"),
        ({"energy": np.nan}, {}, "not finite"),
        ({"energy": 1.0}, {"length_unit": "nm"}, "Check --length-unit"),
        ({"energy": 1.0}, {"energy_unit": "joule"}, "kcal/mol"),
        ({}, {"energy_weight": 0, "force_weight": 0}, "Make one positive"),
    ],
)
def test_bad_labels_are_explained(tmp_path, info, settings, message):
    frame = relabelled(alloys(1)[0], 1, {"forces": np.ones((4, 3))}, **info)
    with pytest.raises(eq.InputError, match=message):
        prepared(written(tmp_path / "f.xyz", frame), **settings)
