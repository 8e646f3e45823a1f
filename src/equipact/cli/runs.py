"""`equipact evaluate`, `predict` and `card`: the commands that use a trained run."""

import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from equipact import render
from equipact.cli.flags import Files, Switch, check_saves, show
from equipact.errors import InputError
from equipact.train.encoder_options import EncoderOptions

_ENCODER_FLAGS = Parameter(name="*", group="Image encoders", negative_iterable=())


def evaluate(
    run: Path,
    data: Path | None = None,
    *,
    labels: Path | None = None,
    split: Literal["train", "validation", "test"] | None = None,
    device: str = "cpu",
    audit: bool = True,
    save: Files = (),
    json: Switch = False,
    options: Annotated[EncoderOptions | None, _ENCODER_FLAGS] = None,
) -> None:
    """Measure a trained run's accuracy and, as a separate claim, audit its symmetry.

    Parameters
    ----------
    run
        The run folder. Or an image encoder, such as resnet50, timm:NAME or file.py:factory.
    data
        A labelled file, all of which is used. By default, a split of the run's own data.
    labels
        A CSV file with the labels of that file, for a run of the property recipe.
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
    """
    from equipact import train
    from equipact.train.card import describe_evaluation
    from equipact.train.encoders import evaluate_encoders, is_encoder

    check_saves(save)
    if labels is None and is_encoder(str(run)):
        found = evaluate_encoders(
            str(run), data, split, device, options, partial(print, file=sys.stderr)
        )
        show(found, json, save)
        return
    if options not in (None, EncoderOptions()):
        raise InputError(f"{run} is not a star run or an image encoder, which those flags are for.")
    result = train.evaluate(run, data, labels=labels, split=split, device=device, audit=audit)
    _show(describe_evaluation(run, result), result, save, json)


def predict(
    run: Path,
    data: Path,
    *,
    out: Path,
    device: str = "cpu",
    overwrite: Switch = False,
) -> None:
    """Write a trained run's predictions for a file, a batch at a time.

    Parameters
    ----------
    run
        The run folder.
    data
        The inputs. They need no labels.
    out
        The file to write: .csv, or for structures also .xyz or .extxyz.
    device
        Where the model runs, such as cuda.
    overwrite
        Replace the output if it exists.
    """
    from equipact import train

    count = train.predict(run, data, out, device=device, overwrite=overwrite)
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
    from equipact.train.card import model_card

    check_saves(save)
    _show(*model_card(run), save, json)


def _show(
    document: render.Document, data: Mapping[str, Any], paths: tuple[Path, ...], json: bool
) -> None:
    print(render.to_json(data) if json else render.to_text(document))
    for path in paths:
        render.save(document, data, path)
