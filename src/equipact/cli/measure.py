"""`equipact measure`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from equipact.cli.flags import (
    FileList,
    Files,
    LabelOptions,
    Switch,
    TextList,
    Texts,
    check_saves,
    counting_calls,
    given_options,
    read_tolerances,
    show,
)
from equipact.cli.loading import load_contract, load_model
from equipact.errors import InputError
from equipact.utils.progress import showing_progress


def measure(
    model: str,
    *,
    contract: str,
    data: FileList,
    input_key: TextList = (),
    target_key: TextList = (),
    no_labels: Switch = False,
    budget: int = 2000,
    tolerance: Texts = (),
    absolute_tolerance: Texts = (),
    classifier: bool | None = None,
    weights: Path | None = None,
    size: int | None = None,
    seed: int = 0,
    device: str | None = None,
    numpy: Switch = False,
    json: Switch = False,
    save: Files = (),
    reading: LabelOptions | None = None,
) -> int:
    """Measure a model's symmetry error over a data set, in its outputs' own units.

    Exits 0, or 1 beyond a tolerance, 2 on bad input, and 3 if the result is not established.

    Parameters
    ----------
    model
        file.py:factory or module:factory. The factory takes no arguments and returns a module,
        a function or an ASE calculator.
    contract
        A TOML file, file.py:name, or a preset such as potential or image-classifier.
    data
        Structure files, images or folders of either, or arrays with the examples on axis 0.
    input_key
        The keys of an array file for the inputs, as KEY or NAME=KEY. By default the contract's.
    target_key
        The keys of the labels, likewise. Only these are then used.
    no_labels
        Ignore the data's labels.
    budget
        The most model calls. It goes to examples first, drawn at random, then to more poses.
    tolerance
        The error to accept, as a share of an output's spread: 0.01, or forces=0.01. Repeatable.
    absolute_tolerance
        The same in the output's own units.
    classifier
        Whether scalar outputs are class scores. By default that is inferred.
    weights
        A state dict to load, as .safetensors or .npz.
    size
        Scale and crop each picture to a square of this many pixels.
    seed
        Chooses the examples and the poses.
    device
        Move a module here, such as cuda.
    numpy
        Pass numpy arrays in place of tensors.
    json
        Print the report as JSON.
    save
        Also write the report: .html (with the distribution), .json, .md or .txt. Repeatable.
    """
    check_saves(save)
    if budget < 1:
        raise InputError(f"--budget must be positive, got {budget}.")
    if no_labels and target_key:
        raise InputError("Give --target-key or --no-labels, not both.")
    from equipact import measurement
    from equipact.data.keys import FileKeys, preset_example
    from equipact.measurement.files import Reader

    tolerances = read_tolerances(tolerance, absolute_tolerance)
    keys = FileKeys(input_key, target_key, reading=given_options(reading))
    # The model's own printing must not spoil the JSON.
    with redirect_stdout(sys.stderr), counting_calls("measuring") as progress:
        stated = load_contract(contract, preset_example(contract, data[0], keys))
        built = load_model(model, weights, device)
        with showing_progress():
            examples = Reader(stated, built, keys, size, numpy, labelled=not no_labels).read(data)
        report = measurement.measure(
            built,
            stated,
            examples,
            budget=budget,
            seed=seed,
            classifier=classifier,
            tolerance=tolerances,
            progress=progress,
        )
    show(report, json, save)
    return report.status
