"""`equipact embed`."""

from pathlib import Path

from equipact.cli.flags import Files, Switch
from equipact.data.run_files import check_out
from equipact.errors import check_suffix
from equipact.utils.progress import showing_progress


def embed(
    run: str,
    data: Files,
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
        Folders of images, images or npz files; with --dataset, torchvision's root.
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
    check_suffix(out, ".npz", ".npy", ".csv")
    check_out(out, overwrite, data)

    from equipact import ssl
    from equipact.ssl.evaluation.features import write_features
    from equipact.ssl.model.encoders import feature_width
    from equipact.ssl.model.learner import channels_of
    from equipact.train.encoders import open_encoders
    from equipact.train.storage import replacing

    [opened] = open_encoders([run], device, weights, [encoder] if encoder else [])
    side, channels = opened.size if size is None else size, channels_of(opened.encoder)
    with showing_progress():
        images = opened.read(data, size=side, channels=channels, dataset=dataset)
        width = feature_width(opened.encoder, channels, side)
        features = ssl.embed(opened.encoder, images)
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as partial:
        write_features(partial, features, images)
    skipped = f"; skipped {len(images.skipped):,} unreadable" if images.skipped else ""
    print(f"Wrote {width:,} features for each of {len(images):,} image(s) to {out}{skipped}.")
