"""A small ASE calculator in numpy, in either precision, into which one fault can be planted.

Numpy keeps the auditor from widening it to float64, as it does with torch code.
"""

import numpy as np
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.calculator import Calculator, all_changes
from ase.stress import full_3x3_to_voigt_6_stress
from vesin import ase_neighbor_list

CUTOFF = 4.3


def slope(function, r):
    """The derivative by a complex step, which is exact to rounding."""
    return function(r + 1e-12j).imag / 1e-12


class Toy(Calculator):
    implemented_properties = ("energy", "energies", "forces", "stress")

    def __init__(self, fault=None, form="morse", dtype=np.float64, skin=0.0, offset=0.0):
        super().__init__()
        self.fault, self.form, self.dtype, self.skin, self.offset = fault, form, dtype, skin, offset
        self.built = self.previous = self.list = None
        self.memo = {}

    def envelope(self, r):
        if self.fault == "hard_cutoff":
            return 1 + 0 * r
        power = 1 if self.fault == "force_jumps_at_cutoff" else 3
        smooth = (1 - (r / CUTOFF) ** 2) ** power
        if self.form == "cosine":
            smooth = (np.cos(np.pi * r / CUTOFF) + 1) / 2
        return smooth + (1e-3 if self.fault == "tiny_jump_at_cutoff" else 0)

    def pair(self, r, bond, unlike):
        if self.fault == "flat_core":
            r = np.where(r.real < 0.6, 0.6, r)
        if self.fault == "staircase":
            r = r + (r.real.round(2) - r.real)
        decay = np.exp(-1.4 * (r - bond))
        energy = (
            (bond / r) ** 12 - 2 * (bond / r) ** 6 if self.form == "lj" else decay * (decay - 2)
        )
        energy = energy * self.envelope(r)
        if self.fault in ("hole", "hole_for_unlike_pairs"):
            energy = energy - 2e3 * np.exp(-((r / 0.5) ** 2)) * (unlike | (self.fault == "hole"))
        if self.fault == "dip_in_the_wall":
            energy = energy - 40 * np.exp(-(((r - 1.0) / 0.12) ** 2))
        if self.fault == "step_within_cutoff":
            energy = energy + 0.004 * (r.real < 3.17) * unlike
        return energy

    def density(self, r):
        if self.fault == "three_body_cutoff":
            return np.exp(-r / 2) * (r.real < 3.4)
        return 4 * np.exp(-r / 2) * self.envelope(r)

    def neighbours(self, atoms, changes):
        if self.fault == "open_side_is_periodic" and atoms.cell.rank == 3:
            atoms = Atoms(atoms, pbc=True)
        if self.fault == "list_kept_by_size":
            stale = self.built is None or len(self.built) != len(atoms)
        else:
            ignored = {"positions", "cell"} if self.fault == "list_ignores_cell" else {"positions"}
            stale = self.built is None or bool(set(changes) - ignored)
        if not stale and self.fault != "list_kept_by_size":
            since = self.previous if self.fault == "skin_since_last_call" else self.built
            moves = atoms.positions - since.positions
            if self.fault == "list_ignores_cell" and atoms.pbc.all():
                moves = (
                    atoms.get_scaled_positions(False) - since.get_scaled_positions(False)
                ) @ atoms.cell
            limit = self.skin if self.fault == "whole_skin" else self.skin / 2
            stale = np.linalg.norm(moves, axis=1).max() >= limit
        if stale:
            self.list, self.built = (
                ase_neighbor_list("ijS", atoms, CUTOFF + self.skin),
                atoms.copy(),
            )
        self.previous = atoms.copy()
        i, j, shifts = (part.astype(int) for part in self.list)
        if self.fault == "two_images":
            near = (
                np.abs(
                    shifts - (wraps := np.floor(atoms.get_scaled_positions(False)))[i] + wraps[j]
                ).max(1)
                <= 2
            )
            i, j, shifts = i[near], j[near], shifts[near]
        positions, cell = atoms.positions.astype(self.dtype), atoms.cell.array.astype(self.dtype)
        vectors = positions[j] - positions[i] + shifts.astype(self.dtype) @ cell
        r = np.linalg.norm(vectors, axis=1)
        kept = r < CUTOFF
        if self.fault == "nearest_ten":
            order = np.lexsort([r, i])
            kept[order[np.arange(len(i)) - np.searchsorted(i[order], i[order]) >= 10]] = False
        return i[kept], j[kept], vectors[kept], r[kept]

    def calculate(self, atoms=None, properties=("energy",), changes=all_changes):
        super().calculate(atoms)
        if self.fault == "keeps_the_atoms":
            self.atoms = atoms
        key = (
            atoms.positions.round(2).tobytes(),
            atoms.cell.array.tobytes(),
            atoms.numbers.tobytes(),
        )
        if self.fault != "rounded_cache" or key not in self.memo:
            self.memo[key] = self.compute(atoms, changes)
        self.results = dict(self.memo[key] if self.fault == "rounded_cache" else self.memo.pop(key))

    def compute(self, atoms, changes):
        i, j, vectors, r = self.neighbours(atoms, changes)
        if self.fault != "species_kept" or "cell" in changes:
            self.numbers = atoms.numbers.copy()
        radii = np.where(self.numbers < 10, 0.42 + 0.04 * self.numbers, 1.1 + 0.004 * self.numbers)
        bond, unlike = (radii[i] + radii[j]).astype(self.dtype), radii[i] != radii[j]

        def summed(values):
            total = np.zeros((len(atoms), *values.shape[1:]), self.dtype)
            np.add.at(total, i, values)
            return total

        each = summed(self.pair(r, bond, unlike) / 2)
        pulls = slope(lambda r: self.pair(r, bond, unlike) / 2, r)
        embedding = 0 * pulls
        if self.form in ("eam", "cosine"):
            root = np.sqrt(summed(self.density(r)) + 0.05)
            each, embedding = each - root, -slope(self.density, r) / (2 * root[i])
        if self.fault == "three_body_cutoff":
            own = self.density(r)
            each = each + 0.1 * (summed(own) ** 2 - summed(own**2))
            embedding = 0.2 * (summed(own)[i] - own) * slope(self.density, r)
        gain = 1 + 0.01 * np.log(len(atoms)) if self.fault == "depends_on_size" else 1
        each, pulls = gain * each + self.dtype(self.offset), gain * (pulls + embedding)
        gradients = (pulls / r)[:, None] * vectors
        forces = summed(gradients)
        np.add.at(forces, j, -gradients)
        energy = each.sum() + (0.05 if self.fault == "offset_per_structure" else 0)
        each = 2 * each if self.fault == "energies_doubled" else each
        forces = 1.02 * forces if self.fault == "forces_scaled" else forces
        results = {
            "energy": float(energy),
            "energies": each.astype(float),
            "forces": forces.astype(float),
        }
        if atoms.cell.rank == 3:
            if self.fault == "stress_without_embedding":
                gradients = gradients - (embedding / r)[:, None] * vectors
            virial = full_3x3_to_voigt_6_stress(gradients.T @ vectors)
            factor = {"stress_sign": -1, "stress_in_gpa": 160.2177, "stress_scaled": 1.03}.get(
                self.fault, 1
            )
            if self.fault == "signed_volume":
                factor = np.sign(np.linalg.det(atoms.cell))
            volume = atoms.get_volume()
            if self.fault == "slab_stress_by_area" and not atoms.pbc.all():
                volume = 10 * np.linalg.norm(np.cross(*atoms.cell[:2]))
            results["stress"] = (factor * virial / volume).astype(self.dtype).astype(float)
        return results


def rattled(atoms):
    atoms.rattle(0.06, seed=3)
    return atoms


def crystal(repeat=1):
    return rattled(bulk("Cu", cubic=True) * repeat)


def alloy(repeat=1, symbols=("Cu", "Au", "Cu", "Ni")):
    atoms = bulk("Cu", a=3.7, cubic=True) * repeat
    atoms.symbols = np.resize(symbols, len(atoms))
    return rattled(atoms)


def slab():
    atoms = crystal((1, 1, 2))
    atoms.pbc = (True, True, False)
    atoms.center(vacuum=6, axis=2)
    return atoms


def cluster():
    return Atoms(alloy().symbols, alloy().positions)


def boxed_molecule():
    return molecule("CH3CH2OH", vacuum=5)
