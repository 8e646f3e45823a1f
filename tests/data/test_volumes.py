"""Bands, volumes and masks, against the arrays that the files were written from."""

import nibabel
import numpy as np
import pytest
import tifffile
import torch
from PIL import ExifTags, Image

from equipact.data import read_images, read_volume
from equipact.data.channel_statistics import ChannelStatistics
from equipact.data.images import fit
from equipact.data.masks import label_text, read_mask, write_mask
from equipact.data.segmentation import read_cases
from equipact.errors import InputError

RNG = np.random.default_rng(0)
VOLUME = RNG.integers(-1000, 1000, (6, 7, 9)).astype(np.int16)
LABELS = RNG.integers(0, 3, (7, 9)).astype(np.uint8)
BLACK_AND_RED = np.array([[0, 0, 0, 0], [0, 0, 0, 255], [255, 0, 0, 255]], np.uint8)


def save_bands(path, values):
    tifffile.imwrite(path, values.astype(np.uint8), photometric="minisblack", planarconfig="contig")


def save_nifti(path, zyx, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(zyx.T, np.eye(4) if affine is None else affine), path)
    return path


def save_png(path, pixels=LABELS):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def labels_in(path):
    mask = read_mask(path)
    return mask.labels[mask.index]


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.npy", np.save),
        ("a.npz", np.savez),
        ("a.tif", tifffile.imwrite),
        ("a.ome.tif", lambda path, x: tifffile.imwrite(path, x, metadata={"axes": "ZYX"})),
        ("a.nii.gz", save_nifti),
    ],
)
def test_every_format_gives_the_same_volume(tmp_path, name, save):
    save(tmp_path / name, VOLUME)
    np.testing.assert_array_equal(read_volume(tmp_path / name), VOLUME[None])


@pytest.mark.parametrize("axes", ["ZCYX", "CZYX"])
def test_a_tiff_that_names_its_axes(tmp_path, axes):
    values = RNG.random((2, 5, 7, 9), dtype=np.float32)
    stored = values if axes == "CZYX" else values.swapaxes(0, 1)
    sizes = {"PhysicalSizeZ": 2.0, "PhysicalSizeY": 0.5, "PhysicalSizeX": 0.25}
    tifffile.imwrite(tmp_path / "a.ome.tif", stored, metadata={"axes": axes, **sizes})
    found = read_images(tmp_path, dim=3)
    np.testing.assert_array_equal(found.batch([0])["image"][0], values)
    assert found.spacings == ((2, 0.5, 0.25),)


def test_nifti_axes_are_brought_to_one_order_and_masks_back(tmp_path):
    # The same voxels with y first and x reversed, as another scanner might store them.
    affine = np.array([[0, -1.0, 0, 8], [2, 0, 0, 0], [0, 0, 3, 0], [0, 0, 0, 1]])
    stored = VOLUME[..., ::-1].swapaxes(1, 2)
    file = save_nifti(tmp_path / "a.nii", stored, affine)
    np.testing.assert_array_equal(read_volume(file)[0], VOLUME)
    assert read_images(file).spacings == ((3, 2, 1),)

    write_mask(tmp_path / "mask.nii", (VOLUME > 0).astype(int), [0, 7], file)
    written = nibabel.load(tmp_path / "mask.nii")
    np.testing.assert_array_equal(written.get_fdata().T, 7 * (stored > 0))
    np.testing.assert_array_equal(written.affine, affine)


@pytest.mark.parametrize("channels_last", [False, True])
def test_any_number_of_bands(tmp_path, channels_last):
    bands = RNG.normal(0, 50, (2, 13, 8, 8)).astype(np.float32)
    stored = np.moveaxis(bands, 1, -1) if channels_last else bands
    np.savez(tmp_path / "set.npz", images=stored)
    (tmp_path / "tiles").mkdir()
    for number, tile in enumerate(stored):
        layout = "contig" if channels_last else "separate"
        file = tmp_path / f"tiles/{number}.tif"
        tifffile.imwrite(file, tile, photometric="minisblack", planarconfig=layout)
    for source in ("set.npz", "tiles"):
        np.testing.assert_array_equal(read_images(tmp_path / source).batch([0, 1])["image"], bands)


def test_channel_statistics_pool_images_of_any_size():
    images = [torch.tensor(RNG.normal(5, 2, (3, side, 4))) for side in (2, 9)]
    pixels = np.concatenate([image.flatten(1) for image in images], 1)
    found = ChannelStatistics.of(images)
    np.testing.assert_allclose([found.mean, found.deviation], [pixels.mean(1), pixels.std(1)])


def test_scaling_a_volume_commutes_with_turns():
    volume, shape = torch.tensor(VOLUME[None] / 1000, dtype=torch.float32), (1, 4, 4, 4)
    turned = fit(volume.rot90(1, (1, 3)).flip(2), shape)
    torch.testing.assert_close(turned, fit(volume, shape).rot90(1, (1, 3)).flip(2))


def test_masks_keep_their_labels(tmp_path):
    palette = Image.fromarray(LABELS)
    palette.putpalette([9, 9, 9, 200, 0, 0, 0, 200, 0])
    palette.save(tmp_path / "palette.png")
    tifffile.imwrite(tmp_path / "a.tif", LABELS.astype(np.int32))
    np.save(tmp_path / "a.npy", LABELS[..., None].astype(float))
    save_png(tmp_path / "deep.png", LABELS.astype(np.uint16))
    save_png(tmp_path / "grey.png", np.dstack([LABELS] * 3))
    for file in tmp_path.iterdir():
        np.testing.assert_array_equal(labels_in(file), LABELS, file.name)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_coloured_masks_are_written_as_they_were_read(tmp_path, suffix):
    pixels = np.array([[0, 0, 0], [0, 128, 0], [255, 0, 16]], np.uint8)[LABELS]
    mask = read_mask(file := save_png(tmp_path / "a.png", pixels))
    assert [*map(label_text, mask.labels)] == ["0", "#008000", "#ff0010"]
    write_mask(out := tmp_path / f"b{suffix}", mask.index, mask.labels.tolist(), file)
    np.testing.assert_array_equal(Image.open(out), pixels)


@pytest.mark.parametrize(
    ("image", "mask", "split"),
    [
        ("images/{}.jpg", "masks/{}.png", "train"),
        ("val/Images/{}.png", "val/Labels/{}_mask.png", "validation"),
        ("images/test/{}.png", "annotations/test/{}.png", "test"),
        ("imagesTr/{}.png", "labelsTr/{}.png", "train"),
        ("{}.png", "{}_mask.png", "train"),
    ],
)
def test_images_meet_their_masks(tmp_path, image, mask, split):
    for number in (1, 2, 10):
        save_png(tmp_path / image.format(number), np.full((7, 9), number, np.uint8))
        save_png(tmp_path / mask.format(number), np.full((7, 9), number, np.uint8))
    cases = read_cases(tmp_path)
    assert sorted((c.values.max(), *c.mask.labels, c.split) for c in cases) == [
        (number, number, split) for number in (1, 2, 10)
    ]
    images = read_images(tmp_path)
    assert (len(images), images.classes) == (3, ())


@pytest.mark.parametrize(
    ("save", "words"),
    [
        (lambda path: save_png(path / "a.jpg"), "compression changes labels"),
        (lambda path: save_png(path / "a.png", LABELS.T), "is 9 x 7, but"),
        (lambda path: save_png(path / "b.png"), "no image with a mask"),
        (lambda path: np.save(path / "a", LABELS / 2), "not whole numbers"),
        (lambda path: np.save(path / "a", np.eye(3)[LABELS]), "one-hot"),
        (lambda path: save_png(path / "a.png", BLACK_AND_RED[LABELS]), "would be one class"),
        (lambda path: save_bands(path / "a.tif", np.eye(2)[LABELS % 2]), "one-hot"),
        (lambda path: save_bands(path / "a.tif", np.eye(4)[LABELS + 1]), "one-hot"),
        (lambda path: (path / "a.png").write_text("text"), "Cannot read .*a.png"),
        (lambda path: save_nifti(path / "a.nii", LABELS[None]), "Only one of"),
    ],
)
def test_bad_masks(tmp_path, save, words):
    save_png(tmp_path / "images/a.png")
    (tmp_path / "masks").mkdir()
    save(tmp_path / "masks")
    with pytest.raises(InputError, match=words):
        read_cases(tmp_path)


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
def test_a_turned_image_with_an_unturned_mask_is_named(tmp_path, caplog, suffix):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = 3  # a half turn, which keeps the size
    Image.fromarray(LABELS).save(tmp_path / f"a{suffix}", exif=tags)
    Image.fromarray(LABELS).save(tmp_path / "a_mask.png", exif=tags)
    (case,) = read_cases(tmp_path)
    np.testing.assert_array_equal(case.mask.index, np.rot90(LABELS, 2))
    assert not caplog.text
    save_png(tmp_path / "a_mask.png")
    read_cases(tmp_path)
    assert f"a{suffix}: it and its mask have different EXIF" in caplog.text


def test_misplaced_masks_are_told_where_to_go(tmp_path):
    save_png(tmp_path / "scans/a.png")
    with pytest.raises(InputError, match="Give a folder that holds the folders images and masks"):
        read_cases(tmp_path / "scans")
    save_png(tmp_path / "scans/a_mask.png")
    with pytest.raises(InputError, match=r"both taken for images.*if they are a pair"):
        read_cases(tmp_path)


def test_a_mask_that_lies_elsewhere_is_refused(tmp_path):
    save_nifti(tmp_path / "images/a.nii", VOLUME)
    save_nifti(tmp_path / "masks/a.nii", VOLUME % 2, np.diag([-1.0, 1, 1, 1]))
    with pytest.raises(InputError, match="lie in different places"):
        read_cases(tmp_path)
