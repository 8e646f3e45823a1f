"""Object-detection data in the layout of Pascal VOC."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from equipact.data.image_set import SPLIT_NAMES
from equipact.data.images import IMAGE_SUFFIXES, decode
from equipact.errors import InputError

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Box:
    """`corners` are (left, top, right, bottom) on the edges of pixels, counted from 0."""

    name: str
    corners: tuple[float, float, float, float]
    difficult: bool


@dataclass(frozen=True)
class Scene:
    image: Path
    boxes: list[Box]


@dataclass(frozen=True)
class Scenes:
    """A detection data set. `classes` are those of the training scenes."""

    train: list[Scene]
    test: list[Scene]
    classes: list[str]


def read_voc(folder: Path) -> Scenes:
    """Read `Annotations`, `JPEGImages` and `ImageSets/Main`, here or up to two folders down.

    It tests on the list test, or else val, and trains on the rest of trainval or train. A side with
    no list takes the unlisted images; failing those, a fifth is drawn for the test. An unreadable
    image and a box with no area are logged and skipped.
    """
    root = _find_root(folder)
    notes = {p.stem: p for p in sorted(root.glob("Annotations/*")) if p.suffix.lower() == ".xml"}
    notes = {name: path for name, path in notes.items() if not name.startswith(".")}
    images = {p.stem: p for p in root.glob("JPEGImages/*") if p.suffix.lower() in IMAGE_SUFFIXES}
    parts: list[list[Scene]] = []
    for names in _split_names(root, list(notes)):
        for kind, files in (("Annotations", notes), ("JPEGImages", images)):
            if absent := [name for name in names if name not in files]:
                raise InputError(
                    f"{root / kind} has no file for {absent[0]!r} ({len(absent)} missing in all). "
                    "Add it, or take it out of the data set."
                )
        parts.append([scene for name in names if (scene := _scene(notes[name], images[name]))])
    train, test = parts
    if not all(any(not box.difficult for s in part for box in s.boxes) for part in parts):
        raise InputError(f"{root} needs boxes in both its training and its test images.")
    classes = sorted({box.name for scene in train for box in scene.boxes})
    for scene in test:
        if unknown := [box.name for box in scene.boxes if box.name not in classes]:
            raise InputError(
                f"{notes[scene.image.stem]} has a {unknown[0]!r}, and no training image does. "
                f"The training classes are: {', '.join(classes)}."
            )
    return Scenes(train, test, classes)


def _find_root(folder: Path) -> Path:
    for pattern in ("Annotations", "*/Annotations", "*/*/Annotations"):
        roots = sorted(path.parent for path in folder.expanduser().glob(pattern))
        if len(roots) > 1:
            raise InputError(f"{folder} holds several data sets. Give one, such as {roots[0]}.")
        if roots:
            return roots[0]
    raise InputError(f"{folder} is not in Pascal VOC's layout: it has no Annotations folder.")


def _split_names(root: Path, names: list[str]) -> tuple[list[str], list[str]]:
    files: dict[str, Path] = {}
    for path in (*root.glob("ImageSets/*.txt"), *root.glob("ImageSets/Main/*.txt")):
        word = path.stem.casefold()
        if word in SPLIT_NAMES and not word.startswith("unlabel"):
            files[word if word == "trainval" else SPLIT_NAMES[word]] = path
    held = next((key for key in ("test", "validation") if key in files), None)
    choices = ("trainval", "train") if held == "test" else ("train", "trainval")
    fitted = next((key for key in choices if key in files), None)
    train = _lines(files[fitted]) if fitted else names
    if held is None:
        if unlisted := sorted(set(names) - set(train)):
            return train, unlisted
        order = [train[row] for row in np.random.default_rng(0).permutation(len(train))]
        return order[len(order) // 5 :], order[: len(order) // 5]
    test = _lines(files[held])
    shared = set(train) & set(test)
    if shared and fitted and (fitted, held) != ("trainval", "validation"):
        raise InputError(
            f"{min(shared)!r} is in both {files[fitted]} and {files[held].name}. "
            "Take it out of one."
        )
    return [name for name in train if name not in shared], test


def _lines(path: Path) -> list[str]:
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    return list(dict.fromkeys(line.strip() for line in lines if line.strip()))


def _scene(note: Path, image: Path) -> Scene | None:
    try:
        _, height, width = decode(image, 1).shape
    except InputError as error:
        _log.warning("Skipped: %s", error)
        return None
    try:
        tree = ElementTree.parse(note)
        stated = [float(tree.findtext(f"size/{side}") or 0) for side in ("width", "height")]
        boxes = [_box(element, width, height) for element in tree.findall("object")]
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(f"Cannot read the annotation {note}: {error}.") from None
    if all(stated) and stated != [width, height]:
        raise InputError(
            f"{note} describes a {stated[0]:g} x {stated[1]:g} image, but {image.name} is "
            f"{width} x {height}. If it was resized or turned, do the same to its boxes."
        )
    if None in boxes:
        _log.warning("Skipped: a box with no area in %s.", note)
    return Scene(image, [box for box in boxes if box])


def _box(element: ElementTree.Element, width: int, height: int) -> Box | None:
    texts = {key: (element.findtext(f"bndbox/{key}") or "").strip() for key in _CORNERS}
    name = (element.findtext("name") or "").strip()
    if absent := [key for key, text in {"name": name, **texts}.items() if not text]:
        raise ValueError(f"an object has no {absent[0]}")
    left, top, right, bottom = numbers = [float(text) for text in texts.values()]
    if not all(map(math.isfinite, numbers)):
        raise ValueError(f"a {name} has the corners {numbers}")
    right, bottom = min(right, width), min(bottom, height)
    if right <= max(left, 0) or bottom <= max(top, 0):
        return None
    # VOC counts pixels from 1, and a box includes its last pixel.
    corners = (max(left - 1, 0), max(top - 1, 0), right, bottom)
    difficult = (element.findtext("difficult") or "").strip().casefold() in ("1", "true")
    return Box(name, corners, difficult)
