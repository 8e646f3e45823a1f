"""`equipact evaluate`, `predict` and `card`: the commands that use a trained run."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from equipact.errors import InputError
from equipact.render import report_format, save, to_text


def evaluate(
    run: Path,
    data: Path | None = None,
    *,
    split: Literal["train", "validation", "test"] = "test",
    out: Path | None = None,
    device: str = "cpu",
    audit: bool = True,
) -> None:
    """Measure a trained run's accuracy and, as a separate claim, audit its symmetry.

    Parameters
    ----------
    run
        The run folder.
    data
        A labelled file, all of which is used. By default, a split of the run's own data.
    split
        Which split of the run's own data.
    out
        Also write the report here: .json, .html, .md or .txt.
    device
        Where the model runs, such as cuda.
    audit
        Audit the weights on the first samples.
    """
    from equipact import train
    from equipact.train.card import describe_evaluation

    _check_report_path(out, run)
    result = train.evaluate(run, data, split=split, device=device, audit=audit)
    document = describe_evaluation(run, result)
    print(to_text(document))
    if out is not None:
        save(document, result, out)


def predict(
    run: Path,
    data: Path,
    *,
    out: Path,
    device: str = "cpu",
    overwrite: Annotated[bool, Parameter(negative=())] = False,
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


def card(run: Path, *, out: Path | None = None) -> None:
    """Describe a trained run: its data, settings, contract, and what was and was not measured.

    Parameters
    ----------
    run
        The run folder.
    out
        Also write the card here: .md, .html, .json or .txt.
    """
    from equipact.train.card import model_card

    _check_report_path(out, run)
    document, facts = model_card(run)
    print(to_text(document))
    if out is not None:
        save(document, facts, out)


def _check_report_path(out: Path | None, run: Path) -> None:
    from equipact.train.run import FILES

    if out is None:
        return
    report_format(out)
    if out.resolve() in [(run / name).resolve() for name in FILES]:
        raise InputError(f"{out} is one of the run's own files. Give another --out.")
