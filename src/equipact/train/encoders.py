"""Open image encoders from runs, exports or names, and choose the data to evaluate them on."""

import csv
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from torch import nn

from equipact import ssl
from equipact.data import ImageSet, read_images
from equipact.data.channel_statistics import ChannelStatistics
from equipact.data.image_set import SPLITS
from equipact.data.paths import Sources
from equipact.data.run_files import HISTORY
from equipact.errors import InputError
from equipact.ssl.evaluation import datasets
from equipact.ssl.evaluation.figures import History
from equipact.ssl.model.backbones import RESNETS, check_trusted, import_factory, load_backbone
from equipact.ssl.model.exports import read_export
from equipact.ssl.model.learner import TrainedEncoder, channels_of
from equipact.train.encoder_options import EncoderOptions, names_encoder
from equipact.train.inference import check_split, own_data
from equipact.train.run import Run, open_run, usable_device
from equipact.user_code import names_file
from equipact.utils.seeding import seeded

USUAL_SIZE = 224
ENOUGH_IMAGES = 1000


@dataclass(frozen=True)
class LoadedEncoder:
    """An encoder, the side of its images, and a way to build it with random weights."""

    encoder: nn.Module
    size: int
    untrained: Callable[[], nn.Module] | None
    run: Run | None = None

    def read(self, data: Sources, **options: Any) -> ImageSet:
        """Read images, and warn if their values are not like those that a run was trained on."""
        images = read_images(data, dim=2, **options)
        own = ChannelStatistics.from_metadata(self.run.metadata) if self.run else None
        return own.check_some(images) if own else images


def open_encoders(
    references: Sequence[str], device: str, weights: Path | None, trusted: Sequence[str]
) -> list[LoadedEncoder]:
    """Run the `trusted` factories' files, and open each reference. `weights` are the first's."""
    if trusted:
        check_trusted(trusted, [_encoder_of(reference) for reference in references])
    for factory in trusted:
        import_factory(factory)
    return [
        _open(reference, device, None if place else weights)
        for place, reference in enumerate(references)
    ]


def _encoder_of(reference: str) -> str:
    path = Path(reference).expanduser()
    if path.is_dir() or not names_encoder(reference):
        return str(open_run(path).config.model_dump().get("encoder", "none"))
    return read_export(path)[0] if path.suffix.lower() == ".safetensors" else reference


def _open(reference: str, device: str, weights: Path | None) -> LoadedEncoder:
    """Open a star run, an exported file, or a name. Torchvision's and timm's come pretrained."""
    path, name, size = Path(reference).expanduser(), reference, USUAL_SIZE
    options: dict[str, Any] = {}
    is_run = path.is_dir() or not names_encoder(reference)
    is_export = path.suffix.lower() == ".safetensors"
    if weights and (is_run or is_export):
        raise InputError(f"{reference} has its own weights. --weights is for an encoder's name.")
    if is_run:
        run = open_run(path)
        if run.recipe_name != "star":
            raise InputError(
                f"{path} is a run of {run.recipe_name}, and only star trains encoders."
            )
        model = cast(TrainedEncoder, run.load_model(device))
        return LoadedEncoder(model, model.size, lambda: _bare(run.new_model()).to(device), run)
    if is_export:
        (name, size, options), weights = read_export(path), path
    else:
        import_factory(reference)
    downloads = weights is None and name.casefold().partition(":")[0] in ("timm", *RESNETS)

    def build(pretrained: bool = False) -> ssl.Encoder:
        with seeded(0):
            encoder = ssl.build_encoder(name, pretrained=pretrained, **options)
        return encoder.to(usable_device(device))

    encoder = build(downloads)
    if not is_export and name.casefold().startswith("timm:"):
        size = cast(Any, encoder.backbone).pretrained_cfg["input_size"][-1]
    if weights:
        load_backbone(encoder.backbone, weights, name)
    # A factory may load weights of its own, so what it returns is no untrained baseline.
    has_twin = (weights or downloads) and not names_file(name)
    return LoadedEncoder(encoder, size, build if has_twin else None)


def _bare(model: nn.Module) -> nn.Module:
    return cast(TrainedEncoder, model).learner.encoder


def evaluate_encoders(
    reference: str,
    data: Sources | None = None,
    split: str | None = None,
    device: str = "cpu",
    options: EncoderOptions | None = None,
    progress: Callable[[str], object] = lambda _: None,
) -> ssl.Evaluation:
    """Evaluate as `equipact evaluate` does. Without `data`, a run's own images are probed."""
    options = options or EncoderOptions()
    check_split(split, data)
    first, *others = open_encoders(
        [reference, *options.against], device, options.weights, options.encoder
    )
    if split and first.run is None:
        raise InputError(
            f"--split chooses from a run's own data, and {reference} is no run. Use --data."
        )
    opened = dict(zip(_labels([reference, *options.against]), [first, *others], strict=True))
    encoders = {name: each.encoder for name, each in opened.items()}
    if options.untrained and first.untrained:
        encoders["untrained" + " twin" * ("untrained" in encoders)] = first.untrained()
    channels = max(map(channels_of, encoders.values()))
    images = None if data is None else first.read(data, channels=channels)
    transfer, few_shot = _named(options.transfer, channels), _named(options.few_shot, channels)
    notes: list[str] = []
    if options.suite:
        for sets, names in (
            (transfer, datasets.TRANSFER_SUITE),
            (few_shot, datasets.FEW_SHOT_SUITE),
        ):
            found, missing = datasets.read_suite(options.suite, names)
            sets.update(found)
            notes += [f"Not run: {reason}" for reason in missing]
    for note in notes:
        progress(note)
    asked = transfer or few_shot or options.detection or options.suite
    labelled = images
    if images is None and first.run is not None:
        try:
            images, labelled = _own_images(first.run, split, notes)
        except InputError as error:
            if not asked:
                raise
            notes.append(f"R, P and the experts were not measured. {error}")
    if labelled and labelled.classes and not asked:
        try:
            datasets.Splits.of("the data", labelled)
            transfer["own labels"] = labelled
        except InputError as error:
            notes.append(f"Not run: {error}")
    evaluation = ssl.evaluate(
        encoders,
        images,
        size=first.size if options.size is None else options.size,
        transfer=transfer,
        few_shot=few_shot,
        detection=options.detection,
        detection_size=options.detection_size,
        detection_epochs=options.detection_epochs,
        seed=options.seed,
        progress=progress,
    )
    for name, each in opened.items():
        if each.run is not None:
            history = _history(each.run.folder / HISTORY)
            evaluation.encoders[name] = replace(evaluation.encoders[name], history=history)
    return replace(evaluation, notes=notes)


def _labels(references: Sequence[str]) -> list[str]:
    """Name the encoders by their last path parts, unless those are alike."""
    if len(set(references)) < len(references):
        raise InputError("An encoder is given twice. Take one out of --against.")
    short = [Path(reference).resolve().name for reference in references]
    return short if len(set(short)) == len(short) else list(references)


def _named(sources: Sequence[str], channels: int) -> dict[str, ImageSet]:
    sets: dict[str, ImageSet] = {}
    for source in sources:
        name, images = datasets.read_task(source, channels)
        sets[source if name in sets else name] = images
    return sets


def _own_images(run: Run, split: str | None, notes: list[str]) -> tuple[ImageSet, ImageSet]:
    """Return the images to draw views of, and all of the run's images in a probe's splits."""
    data = own_data(run)
    parts = {name: cast(ImageSet, getattr(data, name)) for name in SPLITS}
    whole = datasets.with_splits(*parts.items())
    probed = whole if _suits_a_probe(whole) else _as_stated(parts.values())
    if split or len(data.test or ()) >= ENOUGH_IMAGES:
        return parts[split or "test"], probed
    notes.append(
        f"The run's test split has only {len(parts['test']):,} images, so R, P and the experts "
        "were measured on all its images, most of which the encoder has trained on. Give others "
        "with --data, or use that split with --split test."
    )
    return whole, probed


def _suits_a_probe(images: ImageSet) -> bool:
    """Training holds out labelled images first, which can leave a probe too few to learn from."""
    labelled = images.labelled()
    train = labelled.split("train")
    return 2 * len(train) >= len(labelled) and set(train.labels) == set(labelled.labels)


def _as_stated(parts: Iterable[ImageSet]) -> ImageSet:
    """Join a run's parts under the splits that its data states, without those that it drew."""
    return datasets.with_splits(*((name, part.split(name)) for part in parts for name in SPLITS))


def _history(path: Path) -> History:
    with suppress(OSError, ValueError, TypeError), path.open(encoding="utf-8-sig") as file:
        return [{key: float(text) for key, text in row.items()} for row in csv.DictReader(file)]
    return ()
