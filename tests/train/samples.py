"""Small synthetic data files, whose labels follow from formulas."""

import ase
import ase.io
import numpy as np


def molecules(count, seed=0, elements=(1, 6, 8)):
    """Random clusters of 3 to 5 atoms, with one label for each law."""
    rng = np.random.default_rng(seed)
    frames = []
    for number in range(count):
        z = np.resize(rng.permutation(elements), rng.integers(3, 6))
        pos = rng.normal(size=(len(z), 3)).round(6)
        r = pos[:, None] - pos
        bond = np.exp(-np.square(r).sum(-1) / 2) * (1 - np.eye(len(z)))
        atoms = ase.Atoms(z, pos)
        atoms.info = {
            "name": f"m{number}",
            "total": -1e4 * z.sum() + bond.sum(),
            "moment": np.einsum("ij,i,ijk->k", bond, z, r),
            "polar": (np.einsum("ij,ijk,ijl->kl", bond, r, r) + len(z) * np.eye(3)).ravel(),
        }
        atoms.arrays.update(crowding=bond.sum(1), push=np.einsum("ij,ijk->ik", bond, r))
        frames.append(atoms)
    return frames


def write_molecules(path, count=12, **options):
    ase.io.write(path, molecules(count, **options), format="extxyz")
    return path


def write_particles(path, count=20, particles=3, dim=3, seed=0, **extra):
    """Systems in which each particle coasts, and is pulled towards the centre."""
    rng = np.random.default_rng(seed)
    x, v = rng.normal(size=(2, count, particles, dim))
    y = x + v - 0.3 * (x - x.mean(1, keepdims=True))
    charge = rng.choice([-1.0, 1.0], (count, particles))
    np.savez(path, **{"x": x, "v": v, "charge": charge, "y": y, **extra})
    return path


def qm9_text(number=1, homo="-0.25"):
    """A made-up water molecule in QM9's dialect."""
    values = f"800. 440. 280. 1.8 6.3 {homo} 0.07 0.32 19. 0.021 -76.4 -76.39 -76.38 -76.42 6.0"
    return (
        f"3\ngdb {number}\t" + "\t".join(values.split()) + "\t\n"
        "O\t-0.03\t 0.97\t 7.5*^-6\t-0.6\n"
        "H\t 0.06\t 0.02\t 0.\t 0.3\n"
        f"H\t 0.87\t 1.3\t {number / 100}\t 0.3\n"
        "1600.1\t3800.2\t3900.3\nO\tO\t\nInChI=1S/H2O/h1H2\tInChI=1S/H2O/h1H2\n"
    )
