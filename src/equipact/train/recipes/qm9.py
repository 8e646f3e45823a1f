"""The twelve targets of QM9, in the units of the literature."""

import numpy as np

from equipact.data import Structure
from equipact.data.elements import check_elements
from equipact.train.configs.molecules import QM9Config
from equipact.train.recipe import Data
from equipact.train.recipes.molecules import MoleculeRecipe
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


class QM9(MoleculeRecipe[QM9Config]):
    config_type = QM9Config

    def stated_unit(self, structure: Structure) -> str:
        general = structure.units.get("energy", "") if self.unit == "eV" else ""
        return super().stated_unit(structure) or general

    def label_of(self, structure: Structure) -> np.ndarray:
        """Take the free atoms off the original files' totals. Other files are taken as they are."""
        target = self.metadata["target"]
        if "gdb_index" not in structure.info or structure.units.get(target) != "hartree":
            return super().label_of(structure)
        label = structure.label(target)
        if target in FREE_ATOMS:
            check_elements(structure, FREE_ATOMS[target])
            label = label - sum(FREE_ATOMS[target][z] for z in structure.z.tolist())
        return np.asarray(label * HARTREE)

    @classmethod
    def prepare(cls, config: QM9Config) -> Data:
        given = cls.read_own(config.test, config) if config.test else None
        train, validation, test = split_structures(cls.read_own(config.data, config), config, given)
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
