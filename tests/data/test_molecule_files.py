"""PDB, GRO, SDF and XYZ files as other programs write them."""

import ase.build
import ase.db
import ase.io
import numpy as np
import pytest
from ase import units
from ase.constraints import FixAtoms, FixBondLengths, FixCartesian

from equipact.data import read_structures
from equipact.data.predictions import write_predictions
from equipact.data.units import size_of, unit_name
from equipact.errors import InputError
from tests.data.test_structures import read, read_npz

CRYST1 = "CRYST1   20.000   20.000   20.000  90.00  90.00  90.00 P 1           1\n"


def atom(name, residue="ALA", number=1, x=1.5, location=" ", occupancy=1.0, element=""):
    return (
        f"ATOM      1 {name:<4}{location}{residue:<4}A{number:>4}    {x:8.3f}   0.000   0.000"
        f"{occupancy:6.2f}  0.00          {element:>2}\n"
    )


def symbols(frame):
    return " ".join(frame.to_atoms().symbols)


MODEL = atom(" N", element="N") + atom(" CA", element="C")


@pytest.mark.parametrize(
    ("text", "frames"),
    [
        (f"MODEL        1\n{MODEL}TER\nENDMDL\nEND\n", 1),
        (f"MODEL        1\n{MODEL}ENDMDL\nMODEL        2\n{MODEL}ENDMDL\nMASTER 0\nEND\n\n", 2),
        (f"{MODEL}END\n{MODEL}END\n", 2),
        (f"REMARK Müller\nORIGX1      2.000000  0.000000  0.000000        0.00000\n{MODEL}", 1),
    ],
)
def test_models_and_end_records(tmp_path, text, frames):
    found = read(tmp_path, (CRYST1 + text).replace("\n", "\r\n").encode("latin-1"), "a.pdb")
    assert [(symbols(s), s.pos[0, 0], s.pbc.all()) for s in found] == [("N C", 1.5, True)] * frames


RESIDUES = [
    ("ARG", "N CA CD NE NH1 HG2 1HB HE", "N C C N N H H H"),
    ("CYS", "SG HG OXT", "S H O"),
    ("MSE", "CA SE CE", "C Se C"),
    ("GLY", "CA", "C"),
    ("CA", "CA", "Ca"),
    ("NA", "NA", "Na"),
    ("CL-", "CL", "Cl"),
    ("SOD", "SOD", "Na"),
    ("CLA", "CLA", "Cl"),
    ("ZN", "ZN", "Zn"),
    ("HG", "HG", "Hg"),
    ("SOL", "OW HW1 HW2 MW", "O H H"),
    ("HEM", "FE NA NB CHA C1A", "Fe N N C C"),
    ("DA", "P OP1 O5' C5' H5'' HO3'", "P O O C H H"),
    ("LIG", "C1 CL1 BR2 Si3 F4 HO", "C Cl Br Si F H"),
    ("SLAB", "CU CU NI", "Cu Cu Ni"),
]


@pytest.mark.parametrize("layout", ["aligned", "left", "gro"])
def test_elements_follow_from_names_and_residues(tmp_path, layout, caplog):
    atoms = [
        (name, residue, number)
        for number, (residue, names, _) in enumerate(RESIDUES, start=1)
        for name in names.split()
    ]
    if layout == "gro":
        rows = [f"{n:5}{r:<5}{name:>5}    1   0.150   0.000   0.000\n" for name, r, n in atoms]
        [frame] = read(tmp_path, f"title\n{len(rows)}\n{''.join(rows)} 2 2 2\n", "a.gro")
    else:
        pad = " " * (layout == "aligned")
        text = "".join(atom(pad * (len(name) < 4) + name, *rest) for name, *rest in atoms)
        [frame] = read(tmp_path, text, "a.pdb")
    assert symbols(frame) == " ".join(expected for _, _, expected in RESIDUES)
    assert caplog.text.count("taken from the atoms' names") == 1
    assert "virtual sites, such as MW" in caplog.text


def test_a_name_that_fits_two_elements_is_refused_unless_the_column_says(tmp_path):
    with pytest.raises(InputError, match="CO of B12 could be C or Co"):
        read(tmp_path, atom("CO", "B12") + atom("C1", "B12"), "a.pdb")
    text = atom("CO", "B12", element="CO") + atom(" C1", "B12") + atom(" D1", "B12", element="D")
    assert symbols(read(tmp_path, text, "a.pdb")[0]) == "Co C H"


def test_one_alternate_location_is_kept_for_each_residue(tmp_path, caplog):
    text = atom(" N", x=0) + atom(" CA", x=1, location="A", occupancy=0.3)
    text += atom(" CA", x=2, location="B", occupancy=0.7)
    text += atom(" CA", "SER", 2, 3, "A", 0.5) + atom(" OG", "SER", 2, 4, "A", 0.5)
    text += atom(" CA", "PRO", 2, 5, "B", 0.5) + atom(" O", "HOH", 3, 6, "B", 0.5)
    assert read(tmp_path, text, "a.pdb")[0].pos[:, 0].tolist() == [0, 2, 3, 4, 6]
    assert caplog.text.count("alternate locations") == 1


@pytest.mark.parametrize("digits", [3, 5])
def test_every_frame_of_a_gro_file_at_any_precision(tmp_path, digits):
    row = "    1SOL     OW    1" + "".join(f"{x:{digits + 5}.{digits}f}" for x in (0.125, 1, -2))
    frames = read(tmp_path, f"t= 0\n1\n{row}\n 3 3 3\nt= 1\n1\n{row}\n 0 0 0\n\n", "a.gro")
    assert [(s.pos.tolist(), s.cell[0, 0], s.pbc.any()) for s in frames] == [
        ([[1.25, 10, -20]], 30, True),
        ([[1.25, 10, -20]], 0, False),
    ]


def test_v3000_titles_and_fields_of_several_lines(tmp_path):
    text = (
        "carbon monoxide\n  RDKit          3D\n\n  0  0  0  0  0  0  0  0  0  0999 V3000\n"
        "M  V30 BEGIN CTAB\nM  V30 COUNTS 2 0 0 0 0\nM  V30 BEGIN ATOM\nM  V30 1 C 0 0 0 0 CHG=-1\n"
        "M  V30 2 O 1.2 0 -\nM  V30 0.5 0\nM  V30 END ATOM\nM  V30 END CTAB\nM  END\n"
        ">  <dipole>  (1) \n0.1\n0.2\n0.3\n\n>  <empty>\n\n>  <n>\n7\n\n$$$$\n"
    )
    [frame] = read(tmp_path, text, "a.sdf")
    assert (symbols(frame), frame.pos[1].tolist()) == ("C O", [1.2, 0, 0.5])
    assert frame.info.pop("dipole").tolist() == [0.1, 0.2, 0.3]
    assert frame.info == {"title": "carbon monoxide", "empty": "", "n": 7}


@pytest.mark.parametrize(
    ("entry", "name"),
    [
        ("name=5'-AMP", "5'-AMP"),
        ("name=2',3'-cAMP", "2',3'-cAMP"),
        ('name=H5"', 'H5"'),
        ("name=[Na+].[Cl-]", "[Na+].[Cl-]"),
        ("name=[NH4+]", "[NH4+]"),
        (r"name=C/C=C\[C@H]", r"C/C=C\[C@H]"),
        ('name="it\'s \\"ok\\""', 'it\'s "ok"'),
        ("name='two words'", "two words"),
        ("name={open", "{open"),
        ('name=""', None),
        ("name=", None),
    ],
)
def test_no_value_hides_the_keys_after_it(tmp_path, entry, name):
    comment = f'Lattice=[[4,0,0],[1,4,0],[0,0,4]] {entry} pbc="F F F" energy=-1'
    [frame] = read(tmp_path, f"1\n{comment}\nH 0 0 0\n")
    assert (frame.info.get("name"), frame.label("energy"), frame.pbc.any()) == (name, -1, False)
    assert frame.cell[1].tolist() == [1, 4, 0]


@pytest.mark.parametrize("title", ["water", "5'-AMP", "962", "CC(=O)O", "stress test, Lattice 2"])
def test_a_plain_comment_is_the_title(tmp_path, title):
    assert read(tmp_path, f"1\n{title}\nH 0 0 0\n")[0].info["title"] == title


@pytest.mark.parametrize(
    ("comment", "length", "side"),
    [
        ('Lattice="4 0 0 0 4 0 0 0 4" length-unit=Bohr', units.Bohr, 4 * units.Bohr),
        ('cell="4 4 4" Units="Ha, nm"', 10, 40),
        ('box="4 0 0 0 4 0 0 0 4" units=atomic', units.Bohr, 4 * units.Bohr),
        ('Lattice="4 0 0 0 4 0 0 0 4" repeat_unit=CH2 n_units=3', 1, 4),
        (
            "# CELL(abcABC): 4 4 4 90 90 90 Step: 0 positions{angstrom} cell{atomic_unit}",
            1,
            4 * units.Bohr,
        ),
    ],
)
def test_lengths_and_cells_that_a_comment_states(tmp_path, comment, length, side):
    [frame] = read(tmp_path, f"1\n{comment}\nH 1 0 0\n")
    assert frame.pbc.all()
    assert (frame.pos[0, 0], frame.cell[2, 2]) == pytest.approx((length, side))


def test_an_unknown_length_is_refused(tmp_path):
    with pytest.raises(InputError, match="lengths in 'alat'"):
        read(tmp_path, "1\npos_units=alat\nH 1 0 0\n")


def test_cells_of_npz_files(tmp_path):
    cell, pos = np.array([[3.0, 0, 0], [1, 3, 0], [0, 0, 3]]), np.ones((2, 1, 3))
    for arrays in (
        {"R": pos, "lattice": cell.T},  # sGDML keeps the vectors as columns.
        {"pos": pos, "Lattice": cell},
        {"pos": pos, "cells": np.tile(cell.ravel(), (2, 1))},
        {"pos": pos / 10, "box": cell / 10, "length_unit": "nm"},
    ):
        _, frame = read_npz(tmp_path, z=[1], **arrays)
        assert frame.pbc.all()
        np.testing.assert_allclose([*frame.cell, *frame.pos], [*cell, *pos[0]])


def test_the_units_of_a_schnetpack_database(tmp_path):
    database = ase.db.connect(tmp_path / "a.db")
    database.metadata = {"_distance_unit": "Bohr", "_property_unit_dict": {"gap": "Ha"}}
    database.write(ase.Atoms("H", [(1, 0, 0)]), data={"gap": 0.5})
    [frame] = read_structures(tmp_path / "a.db")
    assert (frame.pos[0, 0], frame.units["gap"]) == (pytest.approx(units.Bohr), "Ha")


@pytest.mark.parametrize(
    ("text", "quantity", "size"),
    [
        ("Hartree", "energy", units.Hartree),
        ("kJ mol⁻¹", "energy", units.kJ / units.mol),
        ("kcal_per_mole", "energy", units.kcal / units.mol),
        ("Ang", "length", 1),
        ("Ångström", "length", 1),
        ("kcal/(mol*Ang)", "forces", units.kcal / units.mol),
        ("kJ/mol/nm", "forces", units.kJ / units.mol / 10),
        ("a.u.", "forces", units.Hartree / units.Bohr),
        ("Ry/Bohr**3", "stress", units.Rydberg / units.Bohr**3),
        ("eV Å^-3", "stress", 1),
        ("kBar", "stress", units.GPa / 10),
    ],
)
def test_units_agree_with_ase(text, quantity, size):
    assert size_of(unit_name(text, quantity)) == pytest.approx(size, rel=1e-6)


@pytest.mark.parametrize("suffix", [".xyz", ".traj"])
@pytest.mark.parametrize("constraint", [FixAtoms([0, 2]), FixCartesian(1, (True, False, True))])
def test_predictions_keep_fixed_atoms(tmp_path, suffix, constraint):
    water = ase.build.molecule("H2O")
    water.set_constraint(constraint)
    options = {"columns": ["symbols", "positions", "move_mask"]} if suffix == ".xyz" else {}
    ase.io.write(tmp_path / f"a{suffix}", water, **options)
    [frame] = read_structures(tmp_path / f"a{suffix}")
    write_predictions(tmp_path / "b.xyz", [(frame, {}, {"forces": np.ones((3, 3))})])
    found, expected = ase.io.read(tmp_path / "b.xyz"), np.ones((3, 3))
    constraint.adjust_forces(water, expected)
    assert found.get_forces().tolist() == expected.tolist()
    assert found.get_forces(apply_constraint=False).all()


def test_what_ase_guesses_or_a_file_cannot_keep_is_said(tmp_path, caplog):
    water = ase.build.molecule("H2O", vacuum=3)
    ase.io.write(tmp_path / "a.data", water, "lammps-data")
    water.set_constraint(FixBondLengths([(0, 1)]))
    ase.io.write(tmp_path / "b.traj", [water, water])
    assert len(list(read_structures(tmp_path))) == 3
    assert caplog.text.count("FixBondLengths is dropped") == caplog.text.count("atom types") == 1


@pytest.mark.parametrize("flags", ['"t t f"', "TTF", '"yes, yes, no"', "[True,True,False]"])
def test_periodic_directions_in_any_spelling(tmp_path, flags):
    path = tmp_path / "a.xyz"
    path.write_text(f'1\nLattice="4 0 0 0 4 0 0 0 4" pbc={flags}\nH 0 0 0\n')
    assert next(read_structures(path)).pbc.tolist() == [True, True, False]
    path.write_text(path.read_text().replace(flags, "off"))
    with pytest.raises(InputError, match="has pbc=off"):
        next(read_structures(path))


def test_other_names_of_a_cell_and_the_units_of_a_json_database(tmp_path):
    arrays = {"z": [1], "pos": np.zeros((1, 1, 3)), "PBC": [True, False, True]}
    np.savez(tmp_path / "a.npz", lattice_vectors=4 * np.eye(3), **arrays)
    frame = next(read_structures(tmp_path / "a.npz"))
    assert (frame.cell[0, 0], frame.pbc.tolist()) == (4, [True, False, True])
    database = ase.db.connect(tmp_path / "a.json")
    database.write(frame.to_atoms())
    database.metadata = {"units": {"length": "nm"}}
    assert next(read_structures(tmp_path / "a.json")).cell[0, 0] == 40
