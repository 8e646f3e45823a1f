"""`equipact audit` and `equipact discover`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from equipact.cli.flags import (
    FileList,
    Files,
    Switch,
    Texts,
    check_saves,
    counting_calls,
    read_tolerances,
    show,
)
from equipact.cli.loading import load_contract, load_model
from equipact.errors import ContractError, InputError


def audit(
    model: str,
    *,
    contract: str,
    input: FileList,
    weights: Path | None = None,
    tolerance: Texts = (),
    absolute_tolerance: Texts = (),
    seed: int = 0,
    trials: int = 8,
    samples: int | None = None,
    frames: int = 3,
    size: int | None = None,
    device: str | None = None,
    numpy: Switch = False,
    training: Switch = False,
    no_explain: Switch = False,
    json: Switch = False,
    save: Files = (),
) -> int:
    """Test a model against a symmetry contract, and find the line that breaks it.

    Exits 0 if it holds, 1 if it is broken, 2 on bad input, and 3 if that is not established.

    Parameters
    ----------
    model
        file.py:factory or module:factory. The factory takes no arguments and returns a module,
        a function or an ASE calculator.
    contract
        A TOML file, file.py:name, or a preset: potential, potential-md, point-cloud, graph,
        image-classifier, dense-image.
    input
        Examples: .npz, .npy, .safetensors, images, or structure files that ASE reads.
    weights
        A state dict to load, as .safetensors or .npz.
    tolerance
        A relative defect to accept: 1e-3, or forces=1e-3 for one output. Repeatable.
    absolute_tolerance
        The same for the largest error, in the output's own units.
    seed
        Chooses the random elements.
    trials
        The number of random elements of a continuous group.
    samples
        Judge a random model in distribution, from this many samples for each element. Try 200.
    frames
        How many frames of each structure file to use.
    size
        Crop each image to its central square, and resize it to this many pixels.
    device
        Move a module here, such as cuda.
    numpy
        Pass numpy arrays in place of tensors.
    training
        Run a module in training mode.
    no_explain
        Give the verdict without the search for its cause and line.
    json
        Print the report as JSON.
    save
        Also write the report: .html, .json, .md (the contract card), .txt, or .xyz (the
        structures on which a potential's claims fail). Repeatable.
    """
    check_saves(save, ".xyz", ".extxyz")
    from equipact import auditor
    from equipact.data.examples import arrange, read_files

    tolerances = read_tolerances(tolerance, absolute_tolerance)
    first = next(read_files(input, _positive(frames, "--frames"), _positive(size, "--size")))
    # The model's own printing must not spoil the JSON.
    with redirect_stdout(sys.stderr), counting_calls("auditing") as progress:
        stated = load_contract(contract, _named_arrays(first))
        contents = list(read_files(input, frames, size, stated.inputs))
        built = load_model(model, weights, device)
        examples = [arrange(content, stated.inputs, built, numpy) for content in contents]
        report = auditor.audit(
            built,
            stated,
            examples,
            tolerance=tolerances,
            seed=seed,
            trials=trials,
            samples=samples,
            training=training,
            explain=not no_explain,
            progress=progress,
        )
    show(report, json, save)
    return report.status


def discover(
    model: str,
    *,
    input: FileList,
    law: Texts = (),
    contract: str | None = None,
    group: str | None = None,
    weights: Path | None = None,
    seed: int = 0,
    size: int | None = None,
    device: str | None = None,
    numpy: Switch = False,
    json: Switch = False,
    save: Files = (),
) -> None:
    """Find which symmetries a model has and how its outputs transform, and print the contract.

    Parameters
    ----------
    model
        file.py:factory or module:factory.
    input
        Examples: .npz, .npy, .safetensors, images, or structure files that ASE reads.
    law
        An input's law, as "pos=point[atom]", or "image" for an unnamed input. Repeatable.
    contract
        Take the inputs' laws from this preset or TOML file, which needs only its inputs.
    group
        The group to search within. By default, the largest that the laws allow.
    weights
        A state dict to load, as .safetensors or .npz.
    seed
        Chooses the random elements.
    size
        Crop each image to its central square, and resize it to this many pixels.
    device
        Move a module here, such as cuda.
    numpy
        Pass numpy arrays in place of tensors.
    json
        Print the result as JSON.
    save
        Also write the contract (.toml) or the result (.json, .html, .md, .txt). Repeatable.
    """
    check_saves(save, ".toml")
    from equipact import auditor
    from equipact.contracts.leaves import read_laws
    from equipact.data.examples import arrange, read_files

    first = next(read_files(input, 1, _positive(size, "--size")))
    laws = read_laws(_input_laws(law, contract, first), "inputs")
    contents = list(read_files(input, 1, size, laws))
    with redirect_stdout(sys.stderr):
        built = load_model(model, weights, device)
        examples = [arrange(content, laws, built, numpy) for content in contents]
        found = auditor.discover(built, laws, examples, group=group, seed=seed)
    show(found, json, save)
    if found.contract is not None and not json:
        print(f"\nAs a contract file:\n\n{found.contract.to_toml()}", end="")


def _input_laws(texts: Sequence[str], contract: str | None, content: Any) -> Any:
    if bool(texts) == bool(contract):
        raise InputError(
            'Give the laws once: --law "pos=point[atom]" for each input, or --contract.'
        )
    if contract and Path(contract).is_file():
        from equipact.contracts.contract import read_toml

        fields = {key.casefold(): value for key, value in read_toml(Path(contract)).items()}
        if "inputs" not in fields:
            raise ContractError(f"{contract} has no [inputs].")
        return fields["inputs"]
    if contract:
        return load_contract(contract, _named_arrays(content)).inputs
    parts = [text.partition("=") for text in texts]
    named = {name.strip(): law for name, sign, law in parts if sign and name.strip().isidentifier()}
    if named and len(named) != len(texts):
        raise InputError("Give every --law its own name, or none of them a name.")
    return named or (texts[0] if len(texts) == 1 else tuple(texts))


def _named_arrays(content: Any) -> Any:
    if hasattr(content, "positions"):
        return {"pos": content.positions}
    return content


def _positive(value: Any, flag: str) -> Any:
    if value is not None and not 0 < value <= 100_000:
        raise InputError(f"{flag} must be from 1 to 100,000, got {value}.")
    return value
