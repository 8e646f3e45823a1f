"""`equipact check-data`."""

import sys
from contextlib import redirect_stdout
from typing import Any

from equipact.cli.flags import (
    Files,
    LabelOptions,
    Switch,
    TextList,
    check_saves,
    given_options,
    show,
)
from equipact.cli.loading import load_contract, load_model
from equipact.user_code import load_object

_MAX_IMAGES = 10_000
_A_STRUCTURE = {"pos": [[0.0, 0.0, 0.0]], "z": [1]}  # The layout that a preset is given for one.


def check_data(
    data: Files,
    *,
    contract: str,
    input_key: TextList = (),
    target_key: TextList = (),
    group_key: str | None = None,
    relabel: str | None = None,
    level: float = 0.05,
    tolerance: float = 1e-4,
    max_samples: int | None = None,
    cost: Switch = False,
    model: str | None = None,
    steps: int = 400,
    seed: int = 0,
    json: Switch = False,
    save: Files = (),
    reading: LabelOptions | None = None,
) -> int:
    """Ask whether data have a symmetry. Exits 0 if consistent, 1 if violated, 3 if undetermined.

    Parameters
    ----------
    data
        Structure files, .npz or .safetensors files with samples on axis 0, or folders of images.
    contract
        For one sample: a TOML file, file.py:name, or a preset such as potential.
    input_key
        The file's keys for the inputs, as KEY or NAME=KEY. By default the contract's own names.
    target_key
        The file's keys for the labels, likewise. Only these are checked.
    group_key
        The key that names each sample's trajectory or molecule, if samples share those.
    relabel
        file.py:factory that returns an ASE calculator, or a function from a batch of inputs to
        targets. The law is then tested directly.
    level
        How often the statistical test may call a true law violated.
    tolerance
        With --relabel, changes below this share of the labels' spread are ignored.
    max_samples
        Draw at most this many: by default 10,000, or with --relabel 20 to 2,000.
    cost
        Also train a model free, augmented, symmetrised and relaxed, and recommend one.
    model
        file.py:factory that builds the model for --cost, which it implies. By default a small one.
    steps
        Training steps of each model for --cost.
    seed
        Seeds every draw.
    json
        Print JSON in place of the tables.
    save
        Also write the report here: .html, .json or .md. May be repeated.
    """
    check_saves(save)
    from rich.console import Console

    from equipact import datacheck
    from equipact.data.keys import FileKeys, preset_example
    from equipact.datacheck.samples.files import read_data

    names = FileKeys(input_key, target_key, group_key, given_options(reading))
    with redirect_stdout(sys.stderr), Console(stderr=True).status("Reading") as status:
        example = preset_example(contract, data[0], names)
        stated = load_contract(contract, example or _A_STRUCTURE)
        labeller = None if relabel is None else load_model(relabel)
        factory = None if model is None else load_object(model)
        file = read_data(
            data,
            stated,
            names,
            as_atoms=relabel is not None,
            most_images=max(max_samples or 0, _MAX_IMAGES),
            seed=seed,
        )
        status.update("Checking")
        given = (stated, file.inputs, file.targets)
        options: dict[str, Any] = {"groups": file.groups, "seed": seed}
        check = datacheck.check_data(
            *given, labeller, level=level, tolerance=tolerance, max_samples=max_samples, **options
        )
        check = file.renumbered(check)
        report: Any = check
        if cost or factory:
            report = datacheck.symmetry_cost(
                *given,
                factory,
                check=check,
                steps=steps,
                progress=lambda name: status.update(f"Training the {name} model"),
                **options,
            )
    show(report, json, save)
    return check.status
