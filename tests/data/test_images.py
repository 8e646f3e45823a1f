import io
import pickle
import struct
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from equipact.data import image_folder, read_image, read_images
from equipact.data.images import fit
from equipact.errors import InputError

COLOUR = np.random.default_rng(0).integers(0, 256, (10, 13, 3), dtype=np.uint8)
GREY = COLOUR[..., 0].copy()


def expected(array):
    return torch.tensor(np.atleast_3d(array) / 255, dtype=torch.float32).permute(2, 0, 1)


def save(path, array=COLOUR, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(array) if isinstance(array, np.ndarray) else array).save(path, **options)
    return path


@pytest.mark.parametrize(
    ("name", "array", "clean"),
    [
        ("a.PNG", COLOUR, COLOUR),
        ("a b é.Tiff", COLOUR, COLOUR),
        ("a.bmp", COLOUR, COLOUR),
        ("opaque.png", np.dstack([COLOUR, np.full_like(GREY, 255)]), COLOUR),
        ("grey.png", GREY, GREY),
        ("grey_alpha.png", np.dstack([GREY, np.full_like(GREY, 255)]), GREY),
        ("deep.png", GREY.astype(np.uint16) * 257, GREY),
        ("deep.tif", GREY.astype(">u2") * 257, GREY),
        ("deep.pgm", GREY.astype(np.int32) * 257, GREY),
        ("float.tif", GREY.astype(np.float32) / 255, GREY),
        ("bits.png", GREY > 127, (GREY > 127) * 255),
        ("cmyk.tif", Image.fromarray(COLOUR).convert("CMYK"), COLOUR),
        ("palette.gif", Image.fromarray(COLOUR).quantize(256), COLOUR),
    ],
)
def test_every_way_of_saving_gives_the_same_pixels(tmp_path, name, array, clean):
    torch.testing.assert_close(read_image(save(tmp_path / name, array)), expected(clean))


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jpg"])
def test_exif_orientation_is_applied(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn clockwise to view.
    path = save(tmp_path / f"a{suffix}", np.rot90(GREY).copy(), exif=exif, quality=100)
    images = read_images(path)
    assert images.shape == (1, 10, 13)
    torch.testing.assert_close(images.batch([0])["image"][0], expected(GREY), atol=0.01, rtol=0)


def test_a_camera_tag_of_the_wrong_type_does_not_matter(tmp_path):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "maker"
    # The text goes under the tag of a resolution, which should be a number.
    tags = exif.tobytes().replace(b"\x01\x0f\x00\x02", b"\x01\x1a\x00\x02")
    path = save(tmp_path / "a.png", np.rot90(GREY).copy(), exif=tags)
    torch.testing.assert_close(read_image(path), expected(GREY))


def test_a_folder_of_floats_needs_a_known_white(tmp_path):
    path = save(tmp_path / "a.tif", GREY.astype(np.float32))
    assert read_image(path).max() == GREY.max()
    with pytest.raises(InputError, match=r"a\.tif has values from .* white level"):
        read_images(tmp_path)


def test_a_black_drawing_on_a_transparent_ground_is_visible(tmp_path):
    path = save(tmp_path / "a.png", np.dstack([np.zeros_like(COLOUR), GREY]))
    torch.testing.assert_close(read_image(path, channels=1), expected(255 - GREY))


@pytest.mark.parametrize(
    ("array", "cause"),
    [(np.full((4, 4), np.nan, np.float32), "NaN"), (np.full((4, 4), -5, np.int32), "signed")],
)
def test_pixels_with_no_meaning_are_refused(tmp_path, array, cause):
    with pytest.raises(InputError, match=cause):
        read_image(save(tmp_path / "a.tif", array))


def test_fitting_commutes_with_turns_and_flips():
    pixels = expected(COLOUR)
    for move in (lambda x: x.rot90(1, (1, 2)), lambda x: x.flip(2)):
        torch.testing.assert_close(fit(move(pixels), (3, 6, 6)), move(fit(pixels, (3, 6, 6))))
    torch.testing.assert_close(fit(pixels[:, :, 1:], (3, 10, 10)), pixels[:, :, 2:-1])


def test_a_messy_folder(tmp_path, caplog):
    for name in ("cat/a.JPG", "cat/more/b.png", ".git/c.png", "__MACOSX/cat/d.png", "loose.png"):
        save(tmp_path / name)
    save(tmp_path / "train/grey.png", np.full((30, 20), 51, np.uint8))
    (tmp_path / "cat/again").symlink_to(tmp_path)
    for name in ("cat/.DS_Store", "cat/._a.JPG", "cat/Thumbs.db", "cat/empty.png"):
        (tmp_path / name).write_bytes(b"")
    whole = io.BytesIO()
    Image.fromarray(np.tile(COLOUR, (9, 9, 1))).save(whole, "JPEG")
    (tmp_path / "cat/cut.jpg").write_bytes(whole.getvalue()[:2000])

    images = read_images(tmp_path)
    assert list(images.names) == ["cat/a.JPG", "cat/more/b.png", "loose.png", "train/grey.png"]
    assert (images.classes, images.shape) == (("cat", "train"), (3, 10, 10))
    assert len(images.skipped) == 2
    assert "cut.jpg" in caplog.text and "empty.png" in caplog.text
    batch = pickle.loads(pickle.dumps(images)).batch([3, 2, 0])
    assert batch["label"].tolist() == [1, -1, 0]
    torch.testing.assert_close(batch["image"][0], torch.full((3, 10, 10), 0.2))


def test_split_folders_share_their_classes(tmp_path):
    decomposed = unicodedata.normalize("NFD", "é")
    for name in ("Train/10", "Train/2", "Train/é", "val/2", f"TEST/{decomposed}", "unlabeled/x"):
        save(tmp_path / name / "a.png")
    images = read_images(tmp_path, size=4, channels=1)
    assert images.classes == ("2", "10", "é")
    found = [images.split(name).labels.tolist() for name in ("train", "validation", "test")]
    assert found == [[1, 0, 2, -1], [0], [2]]
    assert images.split("test").with_classes(["é", "x"]).labels.tolist() == [0]
    with pytest.raises(InputError, match=r"val/2/a\.png has the class '2'"):
        images.split("validation").with_classes(["é"])
    save(tmp_path / "extra/a.png")
    with pytest.raises(InputError, match="'extra'"):
        read_images(tmp_path)


@pytest.mark.parametrize(
    ("folders", "splits", "classes"),
    [
        (["test_set/a", "training_set/b"], ["test", "train"], ("a", "b")),
        (["train station", "train_interior"], ["train"] * 2, ("train station", "train_interior")),
        (["cat/test", "dog/train"], ["train"] * 2, ("cat", "dog")),
        (["cat", "Unlabeled/a", "Unlabeled/b"], ["train"] * 3, ("cat",)),
        (["train/cat", "train/unlabelled"], ["train"] * 2, ("cat",)),
        (
            ["bus", "test tube", "train station"],
            ["train"] * 3,
            ("bus", "test tube", "train station"),
        ),
    ],
)
def test_splits_are_told_from_classes(tmp_path, folders, splits, classes):
    for folder in folders:
        save(tmp_path / folder / "a.png")
    images = read_images(tmp_path)
    assert (list(images.splits), images.classes) == (splits, classes)


@pytest.mark.parametrize(
    "splits", [("train/cat", "train/dog"), ("training_set/cat", "training_set/dog", "test_set/cat")]
)
def test_a_split_is_never_taken_for_a_class(tmp_path, splits):
    for folder in (*splits, "samples"):
        save(tmp_path / folder / "a.png")
    with pytest.raises(InputError, match=r"the split '\w+', and beside it 'samples'"):
        read_images(tmp_path)


def test_a_folder_is_streamed_within_a_memory_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(image_folder, "CACHE_BYTES", expected(COLOUR).nbytes)
    paths = [save(tmp_path / f"{n}.png") for n in range(2)]
    images = read_images(tmp_path)
    images.batch([0, 1])
    for path in paths:
        save(path, 255 - COLOUR)
    assert torch.equal(images.batch([0, 1])["image"][1], expected(255 - COLOUR))
    assert torch.equal(images.batch([0])["image"][0], expected(COLOUR))


def test_nothing_to_read(tmp_path):
    with pytest.raises(InputError, match="holds no images"):
        read_images(tmp_path)
    (tmp_path / "a.heic").write_bytes(b"ftypheic")
    with pytest.raises(InputError, match=r"a\.heic: its format is unknown"):
        read_images(tmp_path)
    with pytest.raises(InputError, match="no file or folder"):
        read_images(tmp_path / "missing")


STACK = np.stack([COLOUR, 255 - COLOUR])


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": STACK, "labels": [1, 0], "classes": ["b", "a"]},
        {"X": STACK.transpose(0, 3, 1, 2) / 255, "Y": ["a", "b"]},
        {"train_images": STACK.astype(np.uint16) * 257, "train_labels": [[b"a"], [b"b"]]},
        {"x_train": STACK[:1], "y_train": ["a"], "x_test": STACK[1:], "y_test": ["b"]},
    ],
)
def test_array_files(tmp_path, arrays):
    np.savez(tmp_path / "a.npz", **arrays)
    images = read_images(tmp_path / "a.npz")
    batch = images.batch([0, 1])
    torch.testing.assert_close(batch["image"], torch.stack([expected(x) for x in STACK]))
    assert [images.classes[label] for label in batch["label"]] == ["a", "b"]
    assert len(images.split("test")) == ("x_test" in arrays)
    assert images.resized(5, 1).batch([1])["image"].shape == (1, 1, 5, 5)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"a": STACK, "b": [0, 1]}, "has the arrays a, b"),
        ({"x": STACK.astype(float)}, "white level"),
        ({"x": STACK * np.nan}, "white level"),
        ({"x": STACK.reshape(2, -1)}, r"shape \(2, 390\)"),
        ({"x": COLOUR}, "For a single image"),
        ({"x": STACK[:, :3]}, "first or last"),
        ({"x": STACK, "y": np.eye(2)}, "one-hot"),
        ({"x": STACK, "y": [0.5, 1]}, "whole numbers"),
        ({"x": STACK, "y": [1, 2], "classes": ["a", "b"]}, "the label 2"),
        ({"x": STACK, "y": [1, 2], "classes": ["1", "2"]}, "the label 2"),
        ({"x": STACK, "y": ["a", "c"], "classes": ["a", "b"]}, "the label c"),
        ({"x_train": STACK, "x_test": STACK[:, 1:]}, "x_test differs"),
    ],
)
def test_ambiguous_arrays_are_refused(tmp_path, arrays, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=cause):
        read_images(tmp_path / "a.npz")


def test_a_torchvision_set(tmp_path, monkeypatch):
    def offline(*_, **__):
        raise RuntimeError("no network")

    monkeypatch.setattr("torchvision.datasets.mnist.download_and_extract_archive", offline)
    with pytest.raises(InputError, match=r"(?s)could not find or download MNIST.*no network"):
        read_images(tmp_path, dataset="MNIST")
    for part, count in (("train", 10), ("t10k", 3)):
        pixels = struct.pack(">4i", 0x803, count, 10, 13) + GREY.tobytes() * count
        (tmp_path / f"MNIST/raw/{part}-images-idx3-ubyte").write_bytes(pixels)
        labels = struct.pack(">2i", 0x801, count) + bytes(range(count))
        (tmp_path / f"MNIST/raw/{part}-labels-idx1-ubyte").write_bytes(labels)
    batch = (test := read_images(tmp_path, dataset="mnist").split("test")).batch([2])
    assert (len(test), test.classes[batch["label"]]) == (3, "2 - two")
    torch.testing.assert_close(batch["image"][0], expected(GREY))
    with pytest.raises(InputError, match="Did you mean 'cifar10'"):
        read_images(tmp_path, dataset="cifar-10")


def test_numbers_index_the_classes_even_when_those_are_numerals(tmp_path):
    classes = sorted(map(str, range(12)))  # As torchvision's ImageFolder orders them.
    names = [classes[2], classes[11]]
    for labels in ([2, 11], names):
        np.savez(tmp_path / "a.npz", images=STACK, labels=labels, classes=classes)
        images = read_images(tmp_path / "a.npz")
        assert [images.classes[label] for label in images.labels] == names == ["10", "9"]
