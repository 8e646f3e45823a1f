"""The twelve targets of QM9, in the units of the literature."""

from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from equipact.data import Structure, read_structures
from equipact.data.elements import check_elements
from equipact.train.config import Share
from equipact.train.recipe import Data
from equipact.train.recipes.molecules import PAPER, MoleculeConfig, MoleculeRecipe
from equipact.train.splits import split_structures

HARTREE = 27.211386245988  # eV
UNITS = {"mu": "D", "alpha": "bohr^3", "r2": "bohr^2", "Cv": "cal/(mol K)"}  # The rest are in eV.
# QM9's energies of the free atoms, in hartree, by atomic number.
FREE_ATOMS = {
    "U0": {1: -0.500273, 6: -37.846772, 7: -54.583861, 8: -75.064579, 9: -99.718730},
    "U": {1: -0.498857, 6: -37.845355, 7: -54.582445, 8: -75.063163, 9: -99.717314},
    "H": {1: -0.497912, 6: -37.844411, 7: -54.581501, 8: -75.062219, 9: -99.716370},
    "G": {1: -0.510927, 6: -37.861317, 7: -54.598897, 8: -75.079532, 9: -99.733544},
}
MOLECULES, VALIDATED, TESTED = 130_831, 17_748, 13_083  # in the paper


class QM9Config(MoleculeConfig):
    data: Path
    """A folder of QM9's own files (doi:10.6084/m9.figshare.978904), or a packed npz of them."""
    target: Literal[
        "homo", "lumo", "gap", "mu", "alpha", "r2", "zpve", "U0", "U", "H", "G", "Cv"
    ] = "homo"
    """The property to learn. U0, U, H and G are taken less the energies of the free atoms."""
    validation_samples: NonNegativeInt = 2000
    """Validate on at most this many samples. With none, the last weights are kept."""
    validation_share: Share = VALIDATED / MOLECULES
    test_share: Share = TESTED / MOLECULES
    cutoff: NonNegativeFloat = 4.0
    steps: PositiveInt | None = 5000
    validations: PositiveInt | None = 10


class QM9(MoleculeRecipe[QM9Config]):
    """Learn one of the twelve properties of QM9's small organic molecules."""

    config_type = QM9Config
    presets: ClassVar = {"paper": {**PAPER, "validation_samples": VALIDATED}}

    @classmethod
    def label_of(cls, structure: Structure, target: str) -> np.ndarray:
        """Convert the original files' hartree totals. Other files are taken as converted."""
        label = structure.label(target)
        if structure.units.get(target) != "hartree":
            return label
        if target in FREE_ATOMS:
            check_elements(structure, FREE_ATOMS[target])
            label = label - sum(FREE_ATOMS[target][z] for z in structure.z.tolist())
        return np.asarray(label * HARTREE)

    @classmethod
    def prepare(cls, config: QM9Config) -> Data:
        given = list(read_structures(config.test)) if config.test else None
        train, validation, test = split_structures(
            list(read_structures(config.data)), config, given
        )
        # The files are ordered by size, so their first molecules would be no sample.
        order = np.random.default_rng(config.split_seed).permutation(len(validation))
        validation = [validation[i] for i in order[: config.validation_samples]]
        unit = UNITS.get(config.target, "eV")
        facts = {
            "target": config.target,
            "law": "scalar",
            "pool": config.pool,
            "units": {"mae": unit, "rmse": unit},
        }
        return cls.assemble(config, [train, validation, test], facts)
