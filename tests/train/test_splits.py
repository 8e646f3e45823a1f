"""The settings that choose samples mean the same in every recipe."""

import shutil

import ase.io
import numpy as np
import pytest
from PIL import Image

from equipact.data.graphs import erdos_renyi
from equipact.errors import InputError
from equipact.ssl.evaluation.datasets import read_task
from equipact.train.recipes import find_recipe
from tests.train.metals import alloys, written
from tests.train.samples import molecules, qm9_text, write_molecules, write_particles


def write_graphs(path, count):
    graphs = erdos_renyi(count, np.random.default_rng(count))
    np.savez(path, adjacency=graphs.adjacency, n_nodes=graphs.mask.sum(1))


def write_images(path, count):
    pixels = np.random.default_rng(count).random((count, 8, 8))
    np.savez(path, images=pixels, labels=np.arange(count) % 2)


def write_qm9(path, count):
    path.write_text("".join(map(qm9_text, range(10 * count, 11 * count))))


# recipe: suffix, a writer of so many samples, and what else the recipe needs
WRITERS = {
    "nbody": (".npz", lambda path, count: write_particles(path, count, seed=count), {}),
    "autoencoder": (".npz", write_graphs, {}),
    "classify": (".npz", write_images, {}),
    "qm9": (".xyz", write_qm9, {}),
    "property": (
        ".xyz",
        lambda path, count: write_molecules(path, count, seed=count),
        {"target": "total"},
    ),
    "forces": (
        ".xyz",
        lambda path, count: written(path, alloys(count, seed=count)),
        {"cutoff": 3.0},
    ),
}


def prepared(name, **settings):
    recipe = find_recipe(name)
    return recipe.prepare(recipe.config_type(**settings))


def sizes(data):
    return [len(part or ()) for part in (data.train, data.validation, data.test)]


@pytest.mark.parametrize("name", WRITERS)
def test_shares_a_test_file_and_a_cap(tmp_path, name):
    suffix, write, settings = WRITERS[name]
    write(data := tmp_path / f"data{suffix}", 20)
    write(test := tmp_path / f"test{suffix}", 3)
    settings = {**settings, "data": data, "validation_share": 0.2, "test_share": 0.3}
    whole, capped = prepared(name, **settings), prepared(name, samples=5, **settings)
    assert (sizes(whole), sizes(capped)) == ([10, 4, 6], [5, 4, 6])
    np.testing.assert_equal(
        *({k: v.numpy() for k, v in d.test.batch(np.arange(6)).items()} for d in (whole, capped))
    )
    assert sizes(prepared(name, test=test, **settings)) == [16, 4, 3]
    assert sizes(prepared(name, **settings | {"validation_share": 0})) == [14, 0, 6]


def test_a_split_that_the_frames_state_is_kept(tmp_path):
    frames = molecules(12)
    for number, frame in enumerate(frames):
        frame.info.update(split="Test" if number < 2 else "train", number=number)
    data = prepared("property", data=written(tmp_path / "a.xyz", frames), target="number")
    assert sizes(data) == [9, 1, 2]
    assert data.test.batch(np.arange(2))["label"].tolist() == [0, 1]
    del frames[4].info["split"]
    with pytest.raises(InputError, match=r"frame 5: split must be.*missing"):
        prepared("property", data=written(tmp_path / "a.xyz", frames), target="number")


@pytest.mark.parametrize("seed", range(4))
def test_the_only_frame_with_an_element_is_trained_on(tmp_path, seed):
    ase.io.write(tmp_path / "a.xyz", molecules(9) + molecules(1, elements=(1, 35)))
    shares = {"validation_share": 0.4, "test_share": 0.4, "split_seed": seed}
    data = prepared("property", data=tmp_path / "a.xyz", target="total", **shares)
    assert 35 in data.metadata["elements"]
    assert sum(sizes(data)) == 10


@pytest.mark.parametrize("words", [(0, 1, 2), ("train", "Val", "test")])
@pytest.mark.parametrize("name", ["classify", "star", "autoencoder"])
def test_a_split_array_is_kept(tmp_path, name, words):
    (write_graphs if name == "autoencoder" else write_images)(file := tmp_path / "a.npz", 20)
    with np.load(file) as stored:
        arrays = dict(stored)
    np.savez(file, **arrays, split=np.repeat(words, [9, 4, 7]))
    data = prepared(name, data=file)
    assert sizes(data) == [9, 4, 7]
    assert sorted(data.test.indices if name == "autoencoder" else data.test.rows) == [
        *range(13, 20)
    ]
    np.savez(file, **arrays, split=np.arange(20))
    with pytest.raises(InputError, match="split must be train, validation or test"):
        prepared(name, data=file)


@pytest.mark.parametrize("words", [("0", "1", "2"), ("train", "validation", "test")])
def test_a_split_column_of_the_labels_is_kept(tmp_path, words):
    rows = [f"{n + 1},{n},{word}\n" for n, word in enumerate(np.repeat(words, [5, 3, 4]))]
    (table := tmp_path / "a.csv").write_text("frame,gap,Split\n" + "".join(reversed(rows)))
    data = prepared(
        "property", data=write_molecules(tmp_path / "a.xyz"), labels=table, target="gap"
    )
    assert sizes(data) == [5, 3, 4]
    assert data.test.batch(np.arange(4))["label"].tolist() == [8, 9, 10, 11]


@pytest.mark.parametrize("name", WRITERS)
def test_the_training_data_is_no_test(tmp_path, name):
    suffix, write, settings = WRITERS[name]
    write(data := tmp_path / f"data{suffix}", 20)
    (link := tmp_path / f"link{suffix}").symlink_to(data)
    (tmp_path / "elsewhere").mkdir()
    copy = shutil.copy(data, tmp_path / "elsewhere")
    pairs = [
        (data, link),
        (data, copy),
        *([(tmp_path, data), (data, tmp_path)] if suffix == ".xyz" else []),
    ]
    for given, test in pairs:
        with pytest.raises(InputError, match="both --data and --test"):
            prepared(name, data=given, test=test, **settings)


def test_a_folder_inside_the_data_is_a_test_only_if_it_is_not_learnt(tmp_path):
    for split, count in {"train": 3, "val": 2, "test": 1}.items():
        for label, number in np.ndindex(2, count):
            (folder := tmp_path / split / str(label)).mkdir(parents=True, exist_ok=True)
            Image.new("L", (8, 8), 60 * count + 10 * label + number).save(folder / f"{number}.png")
    assert sizes(prepared("classify", data=tmp_path, test=tmp_path / "test")) == [6, 4, 2]
    for split in ("train", "val"):
        with pytest.raises(InputError, match=rf"{split}.0.0\.png is part of both"):
            prepared("classify", data=tmp_path, test=tmp_path / split)
    with pytest.raises(InputError, match="part of both sides"):
        read_task(f"{tmp_path},{tmp_path / 'test'}")
    write_molecules(tmp_path / "a.xyz", 10)
    write_molecules(tmp_path / "test/a.xyz", 3, seed=1)
    data = prepared("property", data=tmp_path, test=tmp_path / "test", target="total")
    assert sizes(data) == [9, 1, 3]
