"""Reading the files of `--input` as examples in the shape that a contract asks for."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from equipact.contracts.containers import is_from
from equipact.data.arrays import ARRAY_SUFFIXES, read_arrays
from equipact.data.images import IMAGE_SUFFIXES, read_image
from equipact.data.keys import (
    by_name,
    holds_structures,
    same_keys,
    structure_keys,
    structure_value,
    takes_atoms,
)
from equipact.data.nifti import NIFTI_SUFFIXES
from equipact.data.rasters import read_volume, suffix_of
from equipact.data.structure import Structure
from equipact.data.structures import read_structures
from equipact.errors import InputError, suggest
from equipact.laws import Law


class _Unordered(dict[str, Any]):
    """The arrays of a .safetensors file, which does not keep the order they were saved in."""


def read_files(
    paths: Sequence[Path], frames: int, size: int | None, laws: Any = ()
) -> Iterator[Any]:
    """An array file as a dict, an image as (1, channels, height, width), a frame as Atoms."""
    for path in paths:
        if not path.exists():
            raise InputError(f"There is no file {path}. Check the path.")
        if path.suffix.lower() == ".safetensors":
            yield _Unordered(read_arrays(path))
        elif path.suffix.lower() in ARRAY_SUFFIXES and not _wants_frames(
            laws, arrays := read_arrays(path)
        ):
            yield arrays
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            yield _square(read_image(path)[None], size)
        elif suffix_of(path) in NIFTI_SUFFIXES:
            yield read_volume(path)[None]
        else:
            yield from (s.to_atoms() for s in itertools.islice(read_structures(path), frames))


def _wants_frames(laws: Any, arrays: dict[str, Any]) -> bool:
    """Whether a file has a layout of molecules, and no array with the name of the positions."""
    names = [name for name, key in structure_keys(laws, has_cell=False).items() if key == "pos"]
    is_named = isinstance(laws, dict) and bool(names)
    return is_named and holds_structures(arrays, laws) and not same_keys(names, arrays)


def arrange(content: Any, laws: Any, model: Any, numpy: bool) -> Any:
    """Arrays go by name, or in order where the laws are positional. They take the model's dtype."""
    usual = None
    if is_from(content, "ase", "Atoms"):
        if takes_atoms(laws) or is_from(model, "ase", "BaseCalculator"):
            return content
        # A structure file has no dtype, so a function gets torch's usual one.
        content, usual = _arrays_of(content, laws), torch.zeros(())
    arrays = content if isinstance(content, dict) else {"image": _in_channels(content, model)}
    convert = np.asarray if numpy else _converter(model, usual)
    if isinstance(laws, dict):
        if len(arrays) == 1 == len(laws):
            arrays = dict(zip(laws, arrays.values(), strict=True))
        names = {key: name for name, key in same_keys(laws, arrays).items()}
        named = {names.get(key, key): array for key, array in arrays.items()}
        if not named.keys() & laws.keys():
            first = next(iter(laws))
            raise InputError(f"--input has no array {first!r}. {suggest(first, arrays)}")
        # While an input is missing, a spare array may be that input under another name.
        if not any(_takes(model, name) for name in laws.keys() - named.keys()):
            named = {name: a for name, a in named.items() if name in laws or _takes(model, name)}
        return {name: convert(array) for name, array in named.items()}
    count = len(laws) if isinstance(laws, tuple) else 1
    if len(arrays) != count:
        raise InputError(
            f"--input holds {len(arrays)} arrays ({', '.join(arrays)}), and the contract has "
            f"{count} unnamed input(s). Give the contract's inputs the arrays' names."
        )
    if count > 1 and isinstance(arrays, _Unordered):
        raise InputError(
            "A .safetensors file does not keep its arrays' order, and the contract's inputs have "
            f"no names. Give them the arrays' names ({', '.join(arrays)}), or use an .npz file."
        )
    return tuple(map(convert, arrays.values()))


def _takes(model: Any, name: str) -> bool:
    try:
        inspect.signature(getattr(model, "forward", model)).bind_partial(**{name: None})
    except TypeError:
        return False
    except ValueError:  # compiled code has no signature
        pass
    return True


def _square(image: torch.Tensor, size: int | None) -> torch.Tensor:
    if size is None:
        return image
    side = min(image.shape[-2:])
    top, left = ((length - side) // 2 for length in image.shape[-2:])
    centre = image[..., top : top + side, left : left + side]
    return torch.nn.functional.interpolate(centre, size, mode="bilinear", antialias=True)


def _in_channels(image: torch.Tensor, model: Any) -> torch.Tensor:
    """A grey file suits a network that takes colour, as it would after `convert("RGB")`."""
    layers = model.modules() if isinstance(model, torch.nn.Module) else ()
    wanted = next((layer.in_channels for layer in layers if hasattr(layer, "in_channels")), None)
    return image.repeat(1, 3, 1, 1) if wanted == 3 and image.shape[1] == 1 else image


def _arrays_of(atoms: Any, laws: Any) -> dict[str, Any]:
    """A structure's parts, each under the name of the input that it fits."""
    structure, found = Structure.from_atoms(atoms), {}
    for name, key in structure_keys(laws, has_cell=bool(atoms.cell.rank)).items():
        array, law = structure_value(structure, key), by_name(laws)[name]
        found[str(name)] = array[None] if isinstance(law, Law) and law.axes[:1] == ("_",) else array
    return found


def _converter(model: Any, usual: torch.Tensor | None) -> Any:
    weights = model.parameters() if isinstance(model, torch.nn.Module) else ()
    weight = next((tensor for tensor in weights if tensor.is_floating_point()), usual)

    def convert(array: Any) -> torch.Tensor:
        if isinstance(array, np.ndarray) and array.dtype.kind not in "biufc":
            raise InputError(f"--input holds an array of {array.dtype}. Save numbers only.")
        tensor = torch.as_tensor(array)
        if weight is None:
            return tensor
        return tensor.to(weight) if tensor.is_floating_point() else tensor.to(weight.device)

    return convert
