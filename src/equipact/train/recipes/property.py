"""Learn a scalar, vector or tensor label of structures, or of their atoms."""

import math
from pathlib import Path
from typing import ClassVar

from pydantic import PositiveInt

from equipact.data import Structure, read_structures
from equipact.data.labels import with_labels
from equipact.errors import InputError, suggest
from equipact.train.recipe import Data, Dataset
from equipact.train.recipes.molecules import PAPER, SHAPES, MoleculeConfig, MoleculeRecipe, shape_of
from equipact.train.splits import split_structures


class PropertyConfig(MoleculeConfig):
    data: Path
    """A file or folder of labelled structures."""
    target: str | None = None
    """The label's key, per frame or per atom. Leave it out to see the keys."""
    labels: Path | None = None
    """A CSV file with the target, if the structures lack it. One column may name them."""
    law: str | None = None
    """scalar, vector, voigt, tensor(2), pseudoscalar, pseudovector or N*scalar. Else by shape."""
    unit: str = ""
    """The label's unit, for reports. Nothing is converted."""
    steps: PositiveInt | None = 2000
    batch_size: PositiveInt = 16
    validations: PositiveInt | None = 20


class Property(MoleculeRecipe[PropertyConfig]):
    """Learn a scalar, vector or tensor label from your own structures."""

    config_type = PropertyConfig
    presets: ClassVar = {"paper": PAPER}

    @classmethod
    def prepare(cls, config: PropertyConfig) -> Data:
        if (target := config.target) is None:
            first = next(read_structures(config.data))
            raise InputError(f"--target is required. {first.source}: {first.describe_labels()}")
        structures = list(read_structures(config.data))
        count = len(structures)
        structures += read_structures(config.test) if config.test else ()
        if config.labels:
            structures = with_labels(structures, config.labels, target)
        first = structures[0]
        label, per_atom = first.label(target), _is_per_atom(first, target, config.law)
        unit = config.unit or first.units.get(target, "")
        facts = {
            "target": target,
            "law": _choose_law(config.law, label[0].size if per_atom else label.size),
            "pool": "none" if per_atom else config.pool,
            "units": {"mae": unit, "rmse": unit} if unit else {},
        }
        test = structures[count:] if config.test else None
        return cls.assemble(config, split_structures(structures[:count], config, test), facts)

    def read_dataset(self, path: Path) -> Dataset:
        structures = list(read_structures(path))
        if self.config.labels:
            structures = with_labels(structures, self.config.labels, self.metadata["target"])
        return self.labelled_set(structures)


def _is_per_atom(structure: Structure, target: str, law: str | None) -> bool:
    if target not in structure.info or target not in structure.arrays:
        return target in structure.arrays
    if law is None:
        raise InputError(
            f"{structure.source}: {target!r} could be a label of the frame or of each of its "
            f"{len(structure.z)} atoms. Say which with --law, such as vector or scalar."
        )
    size = structure.label(target).size
    return math.prod(shape_of(_choose_law(law, size))) != size


def _choose_law(given: str | None, size: int) -> str:
    if given is None:
        by_size = {1: "scalar", 3: "vector", 6: "voigt", 9: "tensor(2)"}
        return by_size.get(size, f"{size}*scalar")
    law = given.replace(" ", "").lower()
    law = {"tensor": "tensor(2)", "1*scalar": "scalar"}.get(law, law)
    known = [*SHAPES, f"{size}*scalar"]
    if law not in known:
        raise InputError(f"--law cannot be {given!r} for {size} number(s). {suggest(law, known)}")
    return law
