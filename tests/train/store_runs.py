"""Write the runs of tests/train/stored that are missing: python -m tests.train.store_runs

A stored run is a promise to users. Never write one again to make a test pass.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

import equipact as eq
from equipact.train import open_run, train
from tests.train.metals import alloys, written
from tests.train.samples import qm9_text, write_molecules, write_particles

STORED = Path(__file__).parent / "stored"
GRAPH = {"features": 4, "layers": 2, "lr": 0.05, "optimizer": "adam"}
BANDS = {"width": 2, "method": "equimod-published", "batch_size": 8}
UNET = {"width": 2, "depth": 1}
# folder: recipe, data file, settings. Between them they cover every graph network.
RUNS = {
    "nbody": ("nbody", "particles.npz", GRAPH),
    "nbody-radial-field": ("nbody", "particles.npz", {**GRAPH, "model": "radial_field"}),
    "nbody-gnn": ("nbody", "particles.npz", {**GRAPH, "model": "gnn"}),
    "qm9": ("qm9", "qm9.xyz", {**GRAPH, "radial": 4}),
    "property": ("property", "molecules.xyz", {**GRAPH, "radial": 4, "target": "polar"}),
    "property-two-files": (
        "property",
        ["molecules.xyz", "more.xyz"],
        {**GRAPH, "radial": 4, "target": "total"},
    ),
    "autoencoder": ("autoencoder", None, {**GRAPH, "radial": 4, "samples": 20}),
    "forces": ("forces", "alloys.xyz", {**GRAPH, "radial": 4, "cutoff": 3.0, "model": "tfn"}),
    "forces-many-body": (
        "forces",
        "alloys.xyz",
        {
            **GRAPH,
            "radial": 4,
            "cutoff": 4.0,
            "max_order": 2,
            "reference_energies": "Ni=-40996,Cu=-43996.7",
        },
    ),
    "rotated-digits": ("rotated-digits", "images.npz", {"width": 2, "model": "steerable"}),
    "rotated-digits-strided": ("rotated-digits", "images.npz", {"width": 2}),
    "classify": ("classify", "images.npz", {"width": 2, "size": 12}),
    "star": ("star", "images.npz", {"width": 2, "method": "simclr", "size": 12, "batch_size": 8}),
    "star-bands": ("star", "bands.npz", {**BANDS, "turn": 1, "vertical_flip": 0.5}),
    "classify-volumes": ("classify", "volumes.npz", {"width": 2, "dim": 3, "spacing": (2, 1, 1)}),
    "segment": ("segment", "masks.npz", UNET),
    "segment-volumes": ("segment", "voxel-masks.npz", UNET),
}


def outputs_of(model, inputs):
    """Call a model on named inputs, or on the one named "image", and name its outputs."""
    with torch.no_grad():
        result = model(inputs["image"]) if "image" in inputs else model(**inputs)
    result = (result,) if isinstance(result, torch.Tensor) else result
    return result if isinstance(result, dict) else {str(n): v for n, v in enumerate(result)}


def write_data(folder):
    write_particles(folder / "particles.npz", y_velocity=np.ones((20, 3, 3)))
    write_molecules(folder / "molecules.xyz")
    write_molecules(folder / "more.xyz", seed=1)
    (folder / "qm9.xyz").write_text("".join(qm9_text(9 * n, -0.2 - n**2 / 1e3) for n in range(9)))
    written(folder / "alloys.xyz", alloys(8))
    pixels = np.random.default_rng(0).integers(0, 256, (40, 28, 28), dtype=np.uint8)
    labels = np.arange(40) % 10
    splits = {"x_train": pixels[8:], "y_train": labels[8:], "x_test": pixels[:8]}
    np.savez(folder / "images.npz", **splits, y_test=labels[:8])
    values = np.random.default_rng(1).normal(300, 100, (20, 5, 8, 8)).astype(np.float32)
    np.savez(folder / "bands.npz", images=values)
    np.savez(folder / "volumes.npz", images=values, labels=labels[:20] % 2)
    np.savez(folder / "masks.npz", images=values, masks=values[:, 0] > 300)
    np.savez(folder / "voxel-masks.npz", images=values, masks=values > 300)


def store(name, scratch):
    recipe, file, settings = RUNS[name]
    files = [scratch / each for each in ([file] if isinstance(file, str) else file or [])]
    out, data = scratch / name, {"data": files} if files else {}
    quick = {"steps": 8, "validations": 1, "precision": "32", "audit": False, "progress": False}
    train(recipe, out, **data, **settings, **quick)
    run = open_run(out)
    batch = run.recipe.prepare(run.config).train.batch(np.arange(2))
    inputs = {"image": batch["image"][:1]} if "image" in batch else run.recipe.audit_example(batch)
    sides = {"inputs": inputs, "outputs": outputs_of(eq.load(out), inputs)}
    record = json.loads((out / "run.json").read_text())
    record["config"]["data"] = file

    (folder := STORED / name).mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps(record, indent=2) + "\n")
    shutil.copy(out / "weights.safetensors", folder)
    example = {f"{s}/{k}": v.contiguous() for s, side in sides.items() for k, v in side.items()}
    save_file(example, folder / "example.safetensors")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_data(Path(scratch))
        for name in RUNS:
            if not (STORED / name).exists():
                store(name, Path(scratch))
