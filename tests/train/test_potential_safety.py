"""A potential away from its data: isolated atoms, pressed pairs, other elements, other programs."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.calculators.emt import EMT
from ase.calculators.fd import calculate_numerical_forces
from ase.calculators.singlepoint import SinglePointCalculator

import equipact as eq
from equipact.cli import run as command
from equipact.interop import EquipactCalculator
from equipact.render import to_text
from equipact.train import open_run, train
from equipact.train.card import model_card
from equipact.train.configs.forces import ForcesConfig
from equipact.train.datasets import GraphSet
from equipact.train.recipes.forces import Forces
from equipact.train.recipes.forces_priors import Extremes
from tests.train.metals import OFFSETS, TINY, alloys, train_potential, written
from tests.train.store_runs import STORED

pytestmark = pytest.mark.usefixtures("no_curve")
ISOLATED = {symbol: EMT().get_potential_energy(Atoms(symbol)) + e for symbol, e in OFFSETS.items()}
EXAMPLE = Path(__file__).parents[2] / "examples/exported_potential.py"
WITHOUT_EQUIPACT = """
import runpy, sys
import ase.io

sys.modules["equipact"] = None
example = runpy.run_path(sys.argv[1])
frames, calculator = ase.io.read("in.traj", ":"), example["ExportedPotential"]("potential.pt2")
with ase.io.Trajectory("out.traj", "w") as out:
    for atoms in frames:
        atoms.calc = calculator
        atoms.get_forces()
        out.write(atoms)
example["main"]("potential.pt2", "in.traj", 10)
frames[0].symbols[0] = "Au"
try:
    frames[0].get_forces()
except RuntimeError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("safety")
    lone = [Atoms(symbol, info={"energy": energy}) for symbol, energy in ISOLATED.items()]
    settings = {"steps": 60, "batch_size": 4, "lr": 0.03, "cutoff": 4.0, "audit": True}
    train_potential(folder, [*alloys(24), *lone], **settings)
    return folder / "run"


def pair(symbols, distance):
    return Atoms(symbols, [[0, 0, 0], [distance, 0, 0]])


@pytest.mark.parametrize("symbol", ISOLATED)
def test_an_isolated_atom_has_the_files_energy(run, symbol):
    calculator = EquipactCalculator(run)
    assert calculator.get_potential_energy(Atoms(symbol)) == ISOLATED[symbol]
    leaving = calculator.get_potential_energy(pair(f"{symbol}2", 3.999))
    assert leaving == pytest.approx(2 * ISOLATED[symbol], abs=1e-6, rel=0)


@pytest.mark.parametrize("text", ["Cu=-43997, ni=-40997.5", "{29: -43997, 28: −40997.5}"])
def test_references_by_flag_hold_for_any_network(tmp_path, text):
    config = ForcesConfig(
        data=written(tmp_path / "a.xyz", alloys(4)), model="tfn", reference_energies=text, **TINY
    )
    model = Forces(config, Forces.prepare(config).metadata).build_model()
    found = model(9 * torch.eye(3)[:2], torch.tensor([28, 29]), energies=True)["energies"]
    assert found.tolist() == [-40997.5, -43997]


@pytest.mark.parametrize("text", ["Cu", "Cu=-1,5", "Xx=1", "Cu=1,29=2", "Cu=nan", "Cu=one", "0=1"])
def test_unreadable_references_are_refused(text):
    with pytest.raises(eq.InputError, match="reference_energies"):
        ForcesConfig.from_layers({"data": "a.xyz", "reference_energies": text})


def test_references_in_another_unit_are_noticed(tmp_path, caplog):
    data = written(tmp_path / "a.xyz", alloys(4))
    Forces.prepare(ForcesConfig(data=data, reference_energies="Cu=-1617,Ni=-1507"))
    assert "Check that they are in eV" in caplog.text


def test_a_pressed_pair_follows_zbl(run):
    calculator = EquipactCalculator(run, dtype=torch.float64)
    distances = np.linspace(1.8, 0.2, 17)
    energies = [calculator.get_potential_energy(pair("CuNi", d)) for d in distances]
    assert (np.diff(energies) > 0).all()
    # The universal screening function as it is usually printed, to four digits.
    x = 0.2 / (0.8854 * 0.529177 / (29**0.23 + 28**0.23))
    screening = np.dot(
        [0.1818, 0.5099, 0.2802, 0.02817], np.exp(-x * np.array([3.2, 0.9423, 0.4029, 0.2016]))
    )
    above = energies[-1] - sum(ISOLATED.values())
    assert above == pytest.approx(14.3996 * 29 * 28 / 0.2 * screening, rel=2e-3)


def test_forces_stay_exact_in_the_core_and_on_an_atom_that_leaves(run):
    atoms = Atoms("Cu2NiCu", [[0, 0, 0], [1.7, 0.2, 0], [0, 2.3, 0.3], [0.3, -3.3, 0.2]])
    atoms.calc = EquipactCalculator(run, dtype=torch.float64)
    np.testing.assert_allclose(
        atoms.get_forces(), calculate_numerical_forces(atoms, 1e-4), atol=1e-4
    )


def test_the_priors_leave_the_training_frames_alone(run):
    model, batch = eq.load(run), Forces.prepare(open_run(run).config).train.batch(np.arange(20))
    inputs = {key: batch[key] for key in ("pos", "z", "batch", "cell", "pbc")}
    expected = model(**inputs)
    model.core = model.bonding = None
    stored = {key: batch[key] for key in ("edge_index", "shifts")}
    torch.testing.assert_close(model(**inputs, **stored), expected)


def test_one_close_pair_among_thousands_of_frames_is_seen():
    graph = {"z": torch.tensor([29, 29]), "edge_index": torch.tensor([[0, 1], [1, 0]])}
    usual, close = (graph | {"pos": torch.tensor(pair("Cu2", d).positions)} for d in (2.5, 1.5))
    extremes = Extremes.of(GraphSet([usual, close, *[usual] * 5000]), [29], cutoff=4.0)
    assert extremes.closest.item() == 1.5


def test_the_card_states_each_claim(run):
    card = to_text(model_card(run)[0])
    audit = json.loads((run / "metrics.json").read_text())["potential_md"]
    assert audit["verdict"] == "holds"
    assert {claim["claim"] for claim in audit["claims"]} >= {"stress", "smooth", "repulsive"}
    assert "potential-md" in card
    assert "close pairs repel" in card


def test_atomic_numbers_from_ase_are_refused_by_name(run):
    with pytest.raises(eq.InputError, match=r"^z .*tensor"):
        eq.load(run)(torch.eye(3), Atoms("Cu3").numbers)


def test_a_run_of_the_first_release_gains_no_core():
    model = eq.load(STORED / "forces")
    assert (open_run(STORED / "forces").config.repulsion, model.core) == (False, None)
    assert model.bonding is None


def with_gold(count, seed):
    """Labelled by another method, as far as the energy's zero goes."""
    frames = alloys(count, seed=seed)
    for atoms in frames:
        atoms.symbols[atoms.symbols == "Ni"] = "Cu"
        atoms.symbols[0] = "Au"
        atoms.set_cell(1.03 * atoms.cell, scale_atoms=True)
        atoms.calc = EMT()
        results = {"energy": atoms.get_potential_energy() - 700, "forces": atoms.get_forces()}
        atoms.calc = SinglePointCalculator(atoms, **results)
    return frames


def test_finetuning_on_a_new_element_beats_training_from_nothing(run, tmp_path):
    files = {name: tmp_path / f"{name}.xyz" for name in ("data", "test")}
    for seed, path in enumerate(files.values()):
        written(path, with_gold(6, seed + 5))
    parent = shutil.copytree(run, tmp_path / "parent")
    short = {**files, "steps": 15, "validations": 1, "audit": False, "progress": False}
    tuned = train("forces", tmp_path / "tuned", finetune=parent, **short)["test"]
    fresh = train("forces", tmp_path / "fresh", **TINY | short | {"cutoff": 4.0})["test"]
    assert tuned["force_mae"] < 0.8 * fresh["force_mae"]
    assert tuned["energy_mae_per_atom"] < 0.2
    shutil.rmtree(parent)
    assert eq.load(tmp_path / "tuned").elements == [28, 29, 79]
    assert open_run(tmp_path / "tuned").metadata["isolated"]["known"] == []


def test_finetuning_starts_from_the_parents_predictions(run, tmp_path):
    frames = alloys(6, seed=3)
    settings = {"steps": 1, "lr": 1e-12, "validations": 1, "audit": False, "progress": False}
    train("forces", tmp_path, data=written(tmp_path / "a.xyz", frames), finetune=run, **settings)
    ours, parents = (EquipactCalculator(folder) for folder in (tmp_path, run))
    np.testing.assert_allclose(ours.get_forces(frames[0]), parents.get_forces(frames[0]), atol=1e-5)
    assert ours.get_potential_energy(Atoms("Cu")) == ISOLATED["Cu"]


def of_one_composition(path, zeros):
    """Frames of Cu₃Ni from a method whose isolated atoms lie `zeros` above EMT's."""
    frames = alloys(4, seed=7)
    for atoms in frames:
        atoms.symbols, atoms.calc = "NiCu3", EMT()
        energy = atoms.get_potential_energy() + sum(zeros[symbol] for symbol in atoms.symbols)
        atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=atoms.get_forces())
    return written(path, frames), frames[0]


@pytest.mark.parametrize("given", [["Cu", "Ni"], ["Ni"]])
@pytest.mark.parametrize("parent_has_references", [True, False])
def test_finetuned_atoms_are_bound_below_new_references(
    run, tmp_path, parent_has_references, given
):
    zeros, short = {"Cu": -5000.0, "Ni": -900.0}, {"steps": 1, "lr": 1e-12, "progress": False}
    data, atoms = of_one_composition(tmp_path / "a.xyz", zeros)
    if not parent_has_references:
        run = tmp_path / "parent"
        train("forces", run, data=data, **TINY | short)
    lone = {s: EMT().get_potential_energy(Atoms(s)) + zero for s, zero in zeros.items()}
    short |= {"reference_energies": ",".join(f"{s}={lone[s]}" for s in given), "audit": False}
    train("forces", tmp_path / "tuned", data=data, finetune=run, **short)
    found = EquipactCalculator(tmp_path / "tuned").get_property("energies", atoms)
    assert found.sum() == pytest.approx(atoms.get_potential_energy(), abs=2)
    # EMT binds these atoms by 3.5 to 4.5 eV, and one reference alone says nothing of the share.
    binding = [lone[symbol] for symbol in atoms.symbols] - found
    np.testing.assert_allclose(binding, 4, atol=2 if len(given) == 2 else 6)


def test_finetuning_with_the_same_references_keeps_the_offsets(run, tmp_path):
    data, _ = of_one_composition(tmp_path / "a.xyz", OFFSETS)
    settings = Forces.defaults({"data": data, "finetune": run}) | {"data": data, "finetune": run}
    inherited, repeated = (
        Forces.prepare(ForcesConfig(**settings, reference_energies=text)).metadata["normalisation"]
        for text in ("", ",".join(f"{symbol}={energy}" for symbol, energy in ISOLATED.items()))
    )
    np.testing.assert_allclose(repeated["offsets"], inherited["offsets"], rtol=0, atol=1e-6)


def test_a_parent_that_is_far_off_sets_no_offsets(run, tmp_path, caplog):
    frames = alloys(6, seed=3)
    for atoms in frames:  # labels that the parent overshoots a hundredfold
        atoms.calc.results["forces"] /= 100
        atoms.calc.results["energy"] = -3.0 * len(atoms)
    settings = {"steps": 1, "validations": 1, "audit": False, "progress": False}
    train("forces", tmp_path, data=written(tmp_path / "a.xyz", frames), finetune=run, **settings)
    assert "without --finetune" in caplog.text
    offsets = open_run(tmp_path).metadata["normalisation"]["offsets"]
    np.testing.assert_allclose(offsets, -3.0, atol=1e-6)


def test_finetuning_mistakes_are_explained(run, tmp_path):
    data = written(tmp_path / "a.xyz", alloys(4))
    for out, settings, message in [
        (tmp_path / "new", {"finetune": run, "features": 5}, "features is 8. Leave out --features"),
        (tmp_path / "new", {"finetune": STORED / "nbody"}, "Give a run of forces"),
        (run, {"finetune": run, "overwrite": True}, "would replace the run of --finetune"),
    ]:
        with pytest.raises(eq.InputError, match=message):
            train("forces", out, data=data, **settings)


def test_the_exported_file_needs_no_equipact(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    crystal, far = alloys(1, seed=4)[0], alloys(1, periodic=False)[0]
    frames = [crystal, crystal * (2, 2, 1), far, pair("CuNi", 1.9), pair("Cu2", 9), Atoms("Ni")]
    ase.io.write("in.traj", frames)
    assert command(["export", str(run), "--out", "potential.pt2"]) == 0
    script = [sys.executable, "-c", WITHOUT_EQUIPACT, EXAMPLE]
    printed = subprocess.run(script, check=True, stdout=subprocess.PIPE, text=True).stdout
    calculator = EquipactCalculator(run, dtype=torch.float64)
    for atoms in ase.io.read("out.traj", ":"):
        for name in ("energy", "energies", "forces", *["stress"] * bool(atoms.pbc.any())):
            expected = calculator.get_property(name, atoms)
            np.testing.assert_allclose(atoms.calc.results[name], expected, atol=2e-5, rtol=0)
    exchanged, drift = (abs(float(line.split()[-2])) for line in printed.splitlines()[:2])
    assert drift < 0.02 * exchanged
    assert "not trained on" in printed
    assert str(Path(eq.__file__).parent).encode() not in Path("potential.pt2").read_bytes()
