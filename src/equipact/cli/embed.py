"""`equipact embed`, and the flags that `evaluate` has for image encoders."""

from dataclasses import dataclass
from pathlib import Path

from cyclopts import Parameter

from equipact.cli.flags import Switch, Texts, check_suffix


@Parameter(name="*", group="Image encoders")
@dataclass(frozen=True, kw_only=True)
class EncoderOptions:
    """The flags of `evaluate` for a star run, or for any encoder that `embed` takes.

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

    transfer: Texts = ()
    few_shot: Texts = ()
    suite: Path | None = None
    detection: Path | None = None
    detection_size: int = 320
    detection_epochs: int = 4
    against: Texts = ()
    untrained: bool = True
    size: int | None = None
    weights: Path | None = None
    encoder: Texts = ()
    seed: int = 0


def embed(
    run: str,
    data: Path,
    *,
    out: Path,
    dataset: str | None = None,
    size: int | None = None,
    weights: Path | None = None,
    encoder: str | None = None,
    device: str = "cpu",
    overwrite: Switch = False,
) -> None:
    """Write an image encoder's features for a folder or a file of images.

    Parameters
    ----------
    run
        A star run, an exported .safetensors file, resnet18, resnet50, timm:NAME or file.py:factory.
    data
        A folder of images, an image, or an npz file; with --dataset, torchvision's root.
    out
        The file to write: .npz (features, names, labels, classes), .npy or .csv.
    dataset
        A torchvision data set, such as stl10.
    size
        The side that images are scaled and cropped to. By default the encoder's own, or else 224.
    weights
        A state dict for an encoder that is given by name.
    encoder
        Run this file.py:factory, for a run that was trained with it.
    device
        Where the encoder runs, such as cuda.
    overwrite
        Replace the output if it exists.
    """
    from equipact import ssl
    from equipact.cli.encoders import open_encoders
    from equipact.data import read_images
    from equipact.ssl.encoders import feature_width
    from equipact.ssl.features import write_features
    from equipact.train.storage import replacing
    from equipact.train.use import check_out

    check_suffix(out, ".npz", ".npy", ".csv")
    check_out(out, overwrite, data)
    [opened] = open_encoders([run], device, weights, [encoder] if encoder else [])
    side = opened.size if size is None else size
    images = read_images(data, size=side, channels=3, dataset=dataset)
    width = feature_width(opened.encoder, 3, side)
    features = ssl.embed(opened.encoder, images)
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as partial:
        write_features(partial, features, images)
    skipped = f"; skipped {len(images.skipped):,} unreadable" if images.skipped else ""
    print(f"Wrote {width:,} features for each of {len(images):,} image(s) to {out}{skipped}.")
