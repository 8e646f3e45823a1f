"""TIFF files as ImageJ, GDAL, scanners and tifffile write them, and what other formats lose."""

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from equipact.data import read_image, read_images
from equipact.errors import InputError

RNG = np.random.default_rng(0)
BANDS = RNG.integers(0, 256, (5, 6, 7), dtype=np.uint8)
DEEP = RNG.integers(0, 65_536, (4, 6, 7), dtype=np.uint16)


def last(bands):
    return np.moveaxis(bands, 0, -1)


def saved(path, array, **options):
    path.parent.mkdir(exist_ok=True)
    tifffile.imwrite(path, array, **options)
    return path


def assert_pixels(path, expected, **options):
    np.testing.assert_allclose(read_image(path, **options), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("array", "options", "expected"),
    [
        (last(BANDS[:4]), {"photometric": "rgb", "extrasamples": [0]}, BANDS[:4] / 255),
        (last(DEEP[:3]), {"photometric": "rgb", "byteorder": ">"}, DEEP[:3] / 65_535),
        (DEEP, {"photometric": "minisblack", "planarconfig": "separate"}, DEEP / 65_535),
        (
            last(DEEP),
            {"photometric": "minisblack", "planarconfig": "contig", "compression": "lzw"}
            | {"predictor": True, "tile": (16, 16), "bigtiff": True},
            DEEP / 65_535,
        ),
        (BANDS, {"photometric": "minisblack"}, BANDS / 255),
        (DEEP.reshape(2, 2, 6, 7), {"imagej": True}, DEEP / 65_535),
        (DEEP, {"ome": True, "photometric": "minisblack"}, DEEP / 65_535),
        (DEEP[0], {"photometric": "miniswhite"}, 1 - DEEP[:1] / 65_535),
        (BANDS[0] > 99, {"photometric": "miniswhite"}, BANDS[:1] <= 99),
        (DEEP[0] >> 4, {"bitspersample": 12}, (DEEP[:1] >> 4) / 4095),
        (BANDS[0] / 255, {}, BANDS[:1] / 255),
    ],
    ids=range(11),
)
def test_every_band_page_and_bit_is_read(tmp_path, array, options, expected):
    path = saved(tmp_path / "a.tif", array, **options)
    assert_pixels(path, expected)
    np.testing.assert_allclose(read_images(tmp_path).batch([0])["image"][0], expected, atol=1e-6)


def test_pages_that_were_appended_count_and_overviews_do_not(tmp_path, caplog):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(BANDS[0])
        file.write(BANDS[0, ::2, ::2], subfiletype=1)
        file.write(BANDS[1])
    assert_pixels(tmp_path / "a.tif", BANDS[:2] / 255)
    assert "dropped" not in caplog.text
    tifffile.imwrite(tmp_path / "a.tif", BANDS[2, :5], append=True)
    assert_pixels(tmp_path / "a.tif", BANDS[:2] / 255)
    assert "pages of another size than the first were dropped" in caplog.text


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_turned_upright_as_a_png_is(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(last(BANDS[:3])).save(tmp_path / "a.png", exif=exif)
    tag = (0x0112, "H", 1, orientation, True)
    path = saved(tmp_path / "a.tif", last(BANDS[:3]), extratags=[tag])
    assert_pixels(path, read_image(tmp_path / "a.png"))


@pytest.mark.parametrize(
    ("mode", "options"),
    [("P", {}), ("RGBA", {}), ("LA", {}), ("YCbCr", {}), ("RGB", {"compression": "jpeg"})],
)
def test_colour_modes_agree_with_pillow(tmp_path, mode, options):
    picture = Image.fromarray(last(BANDS[:4]))
    (picture if "A" in mode else picture.convert("RGB")).convert(mode).save(
        tmp_path / "a.tif", **options
    )
    with Image.open(tmp_path / "a.tif") as file:
        file.convert("RGB" if mode == "YCbCr" else mode).save(tmp_path / "a.png")
    expected = read_image(tmp_path / "a.png")
    torch.testing.assert_close(read_image(tmp_path / "a.tif"), expected, atol=0.01, rtol=0)


def test_bands_are_dropped_only_on_request_and_that_is_said_once(tmp_path, caplog):
    for name in "abc":
        saved(tmp_path / f"{name}.tif", last(BANDS[:4]), photometric="rgb", extrasamples=[0])
    assert read_images(tmp_path).shape == (4, 6, 7)
    assert not caplog.text
    batch = read_images(tmp_path, channels=3).batch([2])["image"]
    np.testing.assert_allclose(batch[0], BANDS[:3] / 255, atol=1e-6)
    assert caplog.messages == [
        f"{tmp_path / 'a.tif'} and 2 more: only the first 3 of 4 bands or pages are used."
    ]
    saved(tmp_path / "d.tif", last(BANDS[:3]))
    with pytest.raises(InputError, match=r"d\.tif has 3 band.*4 are needed"):
        read_images(tmp_path)


def test_what_other_formats_lose_is_said_once(tmp_path, caplog):
    frames = [Image.fromarray(band) for band in BANDS]
    for number in range(2):
        frames[0].save(tmp_path / f"{number}.gif", save_all=True, append_images=frames[1:])
        Image.fromarray(last(BANDS[:4])).save(tmp_path / f"clear{number}.png")
        Image.fromarray(last(BANDS[:3])).convert("CMYK").save(tmp_path / f"{number}.jpg")
    (tmp_path / "deep.png").write_bytes(imagecodecs.png_encode(last(DEEP[:3]).copy()))
    (tmp_path / "deep.ppm").write_bytes(b"P6 7 6 65535 " + last(DEEP[:3]).astype(">u2").tobytes())
    Image.fromarray(last(BANDS[:3])).convert("RGBA").save(tmp_path / "opaque.png")
    read_images(tmp_path, size=4, channels=1)
    for words in ("first frame", "blended onto white", "CMYK", "reduced to 8 bits"):
        [message] = [message for message in caplog.messages if words in message]
        assert "and 1 more" in message
    assert caplog.text.count("to grey") == caplog.text.count("cropped") == 1


def test_several_sources_make_one_set(tmp_path):
    np.savez(tmp_path / "a.npz", images=BANDS[:2], labels=["cat", "dog"])
    np.savez(tmp_path / "b.npz", images=BANDS[2:], labels=["dog", "eel", "dog"])
    images = read_images([tmp_path / "a.npz", tmp_path / "b.npz"])
    batch = images.batch(range(5))
    np.testing.assert_allclose(batch["image"][:, 0], BANDS / 255, atol=1e-6)
    assert [images.classes[n] for n in batch["label"]] == ["cat", "dog", "dog", "eel", "dog"]
    assert len(set(images.names)) == len(set(images.fingerprints())) == 5
