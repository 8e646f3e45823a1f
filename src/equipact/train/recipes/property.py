"""Learn a scalar, vector or tensor label of structures, or of their atoms."""

import itertools
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from equipact.data import Structure, read_structures
from equipact.data.labels import legacy_misreading, read_tables, with_labels
from equipact.data.paths import Sources
from equipact.data.units import Assumed, conversion
from equipact.data.xyz import QM9_UNITS
from equipact.errors import InputError, suggest
from equipact.train.configs.molecules import PropertyConfig
from equipact.train.recipe import Data, Dataset
from equipact.train.recipes.molecules import SHAPES, MoleculeRecipe, shape_of
from equipact.train.splits import split_structures
from equipact.utils.notices import without_repeats
from equipact.utils.progress import track

_FRAMES_JOINED = 1000


class Property(MoleculeRecipe[PropertyConfig]):
    config_type = PropertyConfig

    @classmethod
    def defaults(cls, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        """The many-body network for a vector on each atom, where it beats SchNet on validation."""
        config = PropertyConfig.from_layers(
            {k: v for k, v in settings.items() if k not in ("epochs", "steps")}
        )
        if "model" not in settings and config.target and not config.labels:
            first = next(read_structures(config.data))
            is_vectors = np.shape(first.arrays.get(config.target, ())) == (len(first.z), 3)
            if is_vectors and config.target not in first.info and config.law in (None, "vector"):
                return {"model": "many_body", **cls.model_defaults["many_body"]}
        return super().defaults(settings)

    @classmethod
    def prepare(cls, config: PropertyConfig) -> Data:
        if (target := config.target) is None:
            first = next(read_structures(config.data))
            raise InputError(f"--target is required. {first.source}: {first.describe_labels()}")
        structures = cls.read_own(config.data, config)
        count = len(structures)
        structures += cls.read_own(config.test, config) if config.test else ()
        if config.labels:
            structures = with_labels(structures, config.labels, target, legacy=config.legacy_reader)
        first = structures[0]
        label, per_atom = first.label(target), _is_per_atom(first, target, config.law)
        unit = _choose_unit(structures, target, config)
        facts = {
            "target": target,
            "law": _choose_law(config.law, label[0].size if per_atom else label.size),
            "pool": "none" if per_atom else config.pool,
            "units": {"mae": unit, "rmse": unit} if unit else {},
        }
        test = structures[count:] if config.test else None
        return cls.assemble(config, split_structures(structures[:count], config, test), facts)

    def stated_unit(self, structure: Structure) -> str:
        stated = super().stated_unit(structure)
        return "" if self.config.unit and isinstance(stated, Assumed) else stated

    def label_of(self, structure: Structure) -> np.ndarray:
        if self.config.legacy_reader and structure.units == QM9_UNITS:
            return structure.label(self.metadata["target"])  # Then --unit only named the numbers.
        return super().label_of(structure)

    def read_dataset(self, path: Sources) -> Dataset:
        structures = list(track(self.read_other(path), "Reading frames"))
        if self.config.labels:
            structures = with_labels(structures, self.config.labels, self.metadata["target"])
        return self.labelled_set(structures)

    def misreading(self) -> str | None:
        """Of a large set, the first frames show whether the table's key was followed."""
        tables = self.config.labels
        if (units := super().misreading()) or not (tables and self.own_files()):
            return units
        with without_repeats(shown=False), suppress(InputError, OSError):
            frames = list(itertools.islice(read_structures(self.own_files()), _FRAMES_JOINED))
            return legacy_misreading(frames, read_tables(tables, self.metadata["target"]))
        return None


def _choose_unit(structures: list[Structure], target: str, config: PropertyConfig) -> str:
    """Return --unit, or else the first that a file states. The others are converted to it."""
    stated = {s.unit_of(target): s for s in structures if s.unit_of(target)}
    for unit, structure in stated.items() if config.unit and not config.legacy_reader else ():
        if not isinstance(unit, Assumed) and conversion(unit, config.unit) != 1:
            raise InputError(
                f"--unit is {config.unit}, but {structure.path} gives {target} in {unit}. "
                "Leave the flag out, or correct the file."
            )
    return config.unit or str(next(iter(stated), ""))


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
