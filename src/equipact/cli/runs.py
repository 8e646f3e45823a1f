"""`equipact evaluate`, `predict` and `card`: the commands that use a trained run."""

import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from equipact import render
from equipact.cli.flags import Files, LabelOptions, Switch, check_saves, given_options, show
from equipact.errors import InputError
from equipact.train.encoder_options import EncoderOptions, names_encoder
from equipact.utils.progress import showing_progress

_ENCODER_FLAGS = Parameter(name="*", group="Image encoders", negative_iterable=())


def evaluate(
    run: Path,
    data: Files | None = None,
    *,
    labels: Files | None = None,
    split: Literal["train", "validation", "test"] | None = None,
    device: str = "cpu",
    audit: bool = True,
    save: Files = (),
    json: Switch = False,
    batch_size: int | None = None,
    reading: LabelOptions | None = None,
    options: Annotated[EncoderOptions | None, _ENCODER_FLAGS] = None,
) -> None:
    """Measure a trained run's accuracy and, as a separate claim, audit its symmetry.

    Parameters
    ----------
    run
        The run folder. Or an image encoder, such as resnet50, timm:NAME or file.py:factory.
    data
        Labelled files, all of which are used. By default, a split of the run's own data.
    labels
        A CSV file with their labels, for a run of the property recipe.
    split
        Which split of the run's own data. By default test.
    device
        Where the model runs, such as cuda.
    audit
        Audit the weights on the first samples.
    save
        Also write the report to this .html, .json or .md file. Can be repeated.
    json
        Print JSON instead of text.
    batch_size
        Samples at a time. By default the run's.
    """
    check_saves(save)
    from equipact.train.overrides import with_overrides
    from equipact.train.run import open_run

    settings = {**given_options(reading), "batch_size": batch_size}
    is_encoder = labels is None and names_encoder(str(run))
    if not is_encoder:
        if options not in (None, EncoderOptions()):
            raise InputError(
                f"{run} is not a star run or an image encoder, which those flags are for."
            )
        with_overrides(open_run(run), {"labels": labels, **settings}, has_data=bool(data))
    elif any(settings.values()):
        raise InputError(f"{run} is an image encoder, which takes no keys, units or --batch-size.")

    from equipact import train
    from equipact.train.card import describe_evaluation
    from equipact.train.encoders import evaluate_encoders

    if is_encoder:
        with showing_progress():
            say = partial(print, file=sys.stderr)
            found = evaluate_encoders(str(run), data, split, device, options, say)
        show(found, json, save)
        return
    result = train.evaluate(
        run, data, labels=labels, split=split, device=device, audit=audit, progress=True, **settings
    )
    _show(describe_evaluation(run, result), result, save, json)


def predict(
    run: Path,
    data: Files,
    *,
    out: Path,
    device: str = "cpu",
    overwrite: Switch = False,
    batch_size: int | None = None,
    reading: LabelOptions | None = None,
) -> None:
    """Write a trained run's predictions for files, a batch at a time.

    Parameters
    ----------
    run
        The run folder.
    data
        The inputs. They need no labels.
    out
        The file to write: .csv, or for structures also .xyz or .extxyz. For masks, a folder, or
        for one image a .png, .tif, .nii.gz or .npy file.
    device
        Where the model runs, such as cuda.
    overwrite
        Replace the output if it exists.
    batch_size
        Samples at a time. By default the run's.
    """
    from equipact.train.overrides import check_prediction, with_overrides
    from equipact.train.run import open_run

    settings, record = {**given_options(reading), "batch_size": batch_size}, open_run(run)
    check_prediction(record, data, out, overwrite)
    with_overrides(record, settings, has_data=True)

    from equipact import train

    count = train.predict(
        run, data, out, device=device, overwrite=overwrite, progress=True, **settings
    )
    print(f"Wrote {count:,} prediction{'s' * (count != 1)} to {out}.")


def card(run: Path, *, save: Files = (), json: Switch = False) -> None:
    """Describe a trained run: its data, settings, contract, and what was and was not measured.

    Parameters
    ----------
    run
        The run folder.
    save
        Also write the card to this .html, .json or .md file. Can be repeated.
    json
        Print JSON instead of text.
    """
    from equipact.train.run import open_run

    check_saves(save)
    open_run(run)

    from equipact.train.card import model_card

    _show(*model_card(run), save, json)


def _show(
    document: render.Document, data: Mapping[str, Any], paths: tuple[Path, ...], json: bool
) -> None:
    print(render.to_json(data) if json else render.to_text(document))
    for path in paths:
        render.save(document, data, path)
