"""The options of an encoder's evaluation. They are also flags, so this imports no torch."""

import re
from dataclasses import dataclass
from pathlib import Path

from equipact.data.run_files import RECORD
from equipact.user_code import names_file


@dataclass(frozen=True, kw_only=True)
class EncoderOptions:
    """What to evaluate an image encoder on, and what to compare it with.

    Parameters
    ----------
    transfer
        Labelled images for a linear probe: a folder, an npz file, or TRAIN,TEST. Can be repeated.
    few_shot
        Labelled images for few-shot episodes. Can be repeated.
    suite
        A folder for the STAR paper's 11 transfer and 3 few-shot sets. Torchvision downloads nine.
    detection
        A folder in Pascal VOC's layout, on which to train and score Faster R-CNN.
    detection_size
        The shorter side of its images.
    detection_epochs
        Passes over its training images.
    against
        Another run or encoder for the same report. Can be repeated.
    untrained
        Also measure the first encoder with random weights.
    size
        The side of the images. By default the first encoder's own, or else 224.
    weights
        A state dict for an encoder that is given by name.
    encoder
        Run this file.py:factory, for a run that was trained with it. Can be repeated.
    seed
        Decides the views, the episodes and the detector's training.
    """

    transfer: tuple[str, ...] = ()
    few_shot: tuple[str, ...] = ()
    suite: Path | None = None
    detection: Path | None = None
    detection_size: int = 320
    detection_epochs: int = 4
    against: tuple[str, ...] = ()
    untrained: bool = True
    size: int | None = None
    weights: Path | None = None
    encoder: tuple[str, ...] = ()
    seed: int = 0


def names_encoder(reference: str) -> bool:
    from equipact.train.run import open_run

    path = Path(reference).expanduser()
    if path.is_dir():
        return (path / RECORD).is_file() and open_run(path).recipe_name == "star"
    is_file = path.suffix.lower() == ".safetensors"
    kind = re.sub(r"\d+$", "", reference.casefold().partition(":")[0])
    return is_file or names_file(reference) or kind in ("small", "group", "timm", "resnet")
