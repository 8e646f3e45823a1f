"""Structures in npz files: MD17, revised MD17, and molecules of mixed size laid end to end."""

from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from equipact.data.arrays import read_arrays
from equipact.data.structure import CELL_KEYS, LAST_ELEMENT, Structure
from equipact.data.units import Assumed, is_unit_key, stated_units
from equipact.errors import InputError
from equipact.utils.notices import Notices

_MD17_LAYOUTS = (
    {"z": "z", "R": "pos", "E": "energy", "F": "forces"},
    {"nuclear_charges": "z", "coords": "pos", "energies": "energy"},
)


def md17_layout(keys: Collection[str]) -> dict[str, str]:
    """Return our names for the arrays of MD17, sGDML or revised MD17, if these keys are such."""
    return next((names for names in _MD17_LAYOUTS if set(list(names)[:2]) <= set(keys)), {})


def read_packed(path: Path, notices: Notices) -> Iterator[Structure]:
    """Yield the frames of an npz file. An array is a label if it has a row per frame or atom."""
    arrays = read_arrays(path)
    texts = [key for key, value in arrays.items() if value.size == 1 and value.dtype.kind in "SU"]
    header = {key: arrays.pop(key).item() for key in texts if is_unit_key(key)}
    if (listed := arrays.get("units", np.empty(0))).dtype.kind in "SU":
        words = listed.astype(str).ravel().tolist()
        # Units of several quantities, as ["Ha", "bohr"], and not one for each frame.
        if len(stated_units("units", " ".join(words), ())) == len(words):
            header["units"], _ = " ".join(words), arrays.pop("units")
    units: dict[str, str] = {}
    if {"z", "R", "lattice"} <= arrays.keys() and arrays["lattice"].shape == (3, 3):
        arrays["lattice"] = arrays["lattice"].T
        if (arrays["lattice"] != arrays["lattice"].T).any():
            notices.add(path, "the lattice vectors are the columns of `lattice`, as in sGDML.")
    if layout := md17_layout(arrays):
        arrays = {layout.get(key, key): value for key, value in arrays.items()}
        stated = {k: u for item in header.items() for k, u in stated_units(*item, ()).items()}
        energy = stated.get("energy", "kcal/mol")
        # A stated energy unit replaces the first of these, when the header is read.
        units = {
            "energy": Assumed(energy),
            "forces": Assumed(f"{energy}/{stated.get('length', 'Å')}"),
        }
    for key in list(arrays):
        if CELL_KEYS.fullmatch(key) or key.casefold() == "pbc":
            name = "pbc" if key.casefold() == "pbc" else "cell"
            if name not in arrays:
                arrays[name] = arrays.pop(key)
    if not {"z", "pos"} <= arrays.keys():
        raise InputError(
            f"{path} needs the arrays z and pos, or MD17's z and R, or revised MD17's "
            f"nuclear_charges and coords. It has: {', '.join(arrays) or '(none)'}."
        )
    for key in arrays.keys() & {"z", "pos", "n_atoms", "cell", "pbc"}:
        if arrays[key].dtype.kind not in "biuf":
            raise InputError(f"{path}: {key} must hold numbers, not {arrays[key].dtype}.")
    either: dict[str, np.ndarray] = {}
    if "n_atoms" not in arrays:
        either = _per_frame_or_per_atom(arrays)
        arrays = _lay_end_to_end(arrays, path)
    sizes = arrays.pop("n_atoms").astype(np.int64)
    z, pos = arrays.pop("z"), arrays.pop("pos")
    if sizes.ndim != 1 or z.shape != (sizes.sum(),) or pos.shape != (len(z), 3):
        raise InputError(
            f"{path}: n_atoms sums to {sizes.sum()}, so z needs that length and pos that many rows "
            f"of 3. Their shapes are {z.shape} and {pos.shape}."
        )
    if (sizes < 1).any():
        raise InputError(f"{path}: n_atoms must be 1 or more, and is {sizes.min()} for a frame.")
    if not np.isin(z, np.arange(1, LAST_ELEMENT + 1)).all():
        raise InputError(f"{path}: z must hold atomic numbers from 1 to {LAST_ELEMENT}.")
    z, pos = z.astype(np.int64), pos.astype(np.float64)
    cells, pbcs = _cells(arrays, len(sizes), path)
    per_frame = {key: value for key, value in arrays.items() if value.shape[:1] == sizes.shape}
    per_atom = {k: v for k, v in arrays.items() if v.shape[:1] == z.shape and k not in per_frame}
    per_frame |= either
    ends = sizes.cumsum().tolist()
    for frame, atoms in enumerate(map(slice, [0, *ends], ends)):
        yield Structure(
            z[atoms],
            pos[atoms],
            cells[frame],
            pbcs[frame],
            header | {key: value[frame] for key, value in per_frame.items()},
            {key: value[atoms] for key, value in per_atom.items()},
            units,
            f"{path}, frame {frame + 1}",
        )


def _per_frame_or_per_atom(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the arrays whose shape leaves that open: for water, a dipole or three charges."""
    frames_and_atoms = arrays["pos"].shape[:2]
    return {
        key: value
        for key, value in arrays.items()
        if value.shape[:2] == frames_and_atoms
        and value.shape[1:] in ((3,), (6,), (9,), (3, 3))
        and key not in ("z", "pos", "cell", "pbc", "forces", "stress")
    }


def _lay_end_to_end(arrays: dict[str, np.ndarray], path: Path) -> dict[str, np.ndarray]:
    """Turn frames of one size, (frames, atoms, ...), into the layout for mixed sizes."""
    z, pos = arrays["z"], arrays["pos"]
    if pos.ndim != 3 or z.shape not in (pos.shape[:2], pos.shape[1:2]):
        raise InputError(
            f"{path}: without n_atoms, positions need shape (frames, atoms, 3) and atomic numbers "
            f"(atoms,) or (frames, atoms). They have {pos.shape} and {z.shape}."
        )
    frames, atoms = pos.shape[:2]
    packed = {"n_atoms": np.full(frames, atoms)}
    for key, value in {**arrays, "z": np.broadcast_to(z, (frames, atoms))}.items():
        if value.shape == (frames, 1) and key != "z":
            value = value[:, 0]
        elif value.shape[:2] == (frames, atoms) and key not in ("cell", "pbc", "stress"):
            value = value.reshape(frames * atoms, *value.shape[2:])
        packed[key] = value
    return packed


def _cells(arrays: dict[str, np.ndarray], frames: int, path: Path) -> tuple[np.ndarray, np.ndarray]:
    cell = arrays.pop("cell", np.zeros((3, 3))).astype(np.float64)
    pbc = arrays.pop("pbc", np.array(cell.any())).astype(bool)
    if cell.shape in ((9,), (1, 3, 3), (frames, 9)):
        cell = cell.reshape(-1, 3, 3) if cell.size > 9 else cell.reshape(3, 3)
    elif cell.shape == (3,) or (cell.shape == (frames, 3) and frames != 3):  # Sides of a box.
        cell = cell[..., None] * np.eye(3)
    if cell.shape not in ((3, 3), (frames, 3, 3)) or pbc.shape not in ((), (3,), (frames, 3)):
        raise InputError(
            f"{path}: cell needs shape (3, 3) or ({frames}, 3, 3), and pbc (3,) or ({frames}, 3). "
            f"They have {cell.shape} and {pbc.shape}."
        )
    return np.broadcast_to(cell, (frames, 3, 3)).copy(), np.broadcast_to(pbc, (frames, 3)).copy()
