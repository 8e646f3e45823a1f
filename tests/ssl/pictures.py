"""Small image sets whose classes differ in colour and stripes."""

import numpy as np
from PIL import Image


def striped(count, classes=2, side=16, seed=0):
    """Return (count, side, side, 3) uint8 images and their labels."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % classes
    colours = np.random.default_rng(1).uniform(0.2, 0.8, (classes, 3))[labels]
    waves = np.sin(np.arange(side) * (0.5 + 0.3 * labels[:, None]) + rng.uniform(0, 6, (count, 1)))
    pixels = colours[:, None, None] + 0.15 * waves[:, :, None, None]
    pixels = pixels + rng.normal(0, 0.05, (count, side, side, 3))
    return (255 * pixels.clip(0, 1)).astype(np.uint8), labels


def save_npz(path, count, classes=2, seed=0):
    images, labels = striped(count, classes, seed=seed)
    np.savez(path, images=images, labels=labels)
    return path


def save_folder(folder, count):
    """An unlabelled folder of mixed sizes, modes and formats, with one broken file."""
    folder.mkdir(parents=True)
    kinds = [("RGB", "jpg"), ("L", "png"), ("RGBA", "PNG"), ("P", "gif"), ("CMYK", "jpeg")]
    for number, pixels in enumerate(striped(count)[0]):
        mode, suffix = kinds[number % len(kinds)]
        picture = Image.fromarray(pixels).resize((16 + number % 7, 16 + number % 5))
        picture.convert(mode).save(folder / f"photo {number}.{suffix}")
    (folder / "broken.jpg").write_text("not an image")
    return folder
