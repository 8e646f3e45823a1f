import gzip
import zipfile

import ase.build
import ase.db
import ase.io
import numpy as np
import pytest

from equipact.data import read_structures
from equipact.errors import InputError
from tests.train.samples import qm9_text

FRAME = """2
Lattice="4 0 0 1 4 0 0 0 5" Properties=species:S:1:pos:R:3:forces:R:3 energy=-4209.123456789 \
stress="1 6 5 6 2 4 5 4 3" pbc="T T F"
Si 0 0 0 0.5 0 0
Cl 1 1 1.5 -0.5 0 0
"""
TWO = FRAME * 2


def read(tmp_path, content, name="frames.xyz"):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_structures(path))


def read_npz(tmp_path, **arrays):
    np.savez(tmp_path / "frames.npz", **arrays)
    return list(read_structures(tmp_path / "frames.npz"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.xyz", TWO),
        ("données à 300 K@2.XYZ", TWO),
        ("windows.extxyz", "\ufeff" + TWO.replace("\n", "\r\n")),
        ("blank lines.xyz", f"\n{FRAME}\n \n{FRAME}\n\n"),
        ("no last newline.xyz", TWO.rstrip()),
        (
            "lower.xyz",
            TWO.replace("Lattice", "lattice").replace("Prop", "prop").replace("Si", "si"),
        ),
        ("upper.xyz", TWO.replace("Lattice", "LATTICE").replace("pbc", "PBC").replace("Cl", "CL")),
        ("tabs.xyz", TWO.replace("Si 0 0", "Si\t0\t0")),
        ("columns.xyz", TWO.replace("species", "Species").replace("pos", "POS")),
        ("PACKED.XYZ.GZ", gzip.compress(TWO.encode(), mtime=0)),
        ("packed.xyz.gz", gzip.compress(TWO.encode(), mtime=0)),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_extended_xyz_as_people_save_it(tmp_path, name, content):
    _, frame = read(tmp_path, content, name)
    assert frame.z.tolist() == [14, 17]
    assert frame.pos[1].tolist() == [1, 1, 1.5]
    assert frame.cell[1].tolist() == [1, 4, 0]
    assert frame.pbc.tolist() == [True, True, False]
    assert frame.label("energy") == -4209.123456789
    assert frame.label("forces")[:, 0].tolist() == [0.5, -0.5]
    assert frame.label("stress").tolist() == [1, 2, 3, 4, 5, 6]
    assert frame.file == name


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TWO[:-20], "frame 2 is truncated: it declares 2 atoms, but only 1"),
        (TWO[:-5], "frame 2 is truncated or malformed"),
        ("3" + TWO[1:], "frame 1 is truncated"),
        ("1" + TWO[1:], "frame 2 should start with its number of atoms.*frame before"),
        (FRAME + FRAME.replace("1.5", "1,5"), "frame 2 .*1,5"),
        (FRAME.replace("1.5", "nan"), "position of atom 2 is not finite"),
        (FRAME.replace("1 4 0", "4 0 0"), "cell is missing or flat"),
        ("99999999\n\n", "limit is 1,000,000"),
        ("1" * 1_000_001, "line of over 1,000,000 characters"),
        (TWO.encode("utf-16"), "Save it as UTF-8"),
        ("\n", "holds no structures"),
        (
            FRAME.replace("pos", "coords"),
            "columns species, coords, forces, and needs one named pos",
        ),
        (FRAME.replace("species", "element"), "needs one named species"),
        (FRAME.replace("Si", "Si1"), "'Si1' is not the symbol of an element"),
        ("1\n\n200 0 0 0", "atomic number beyond 118"),
    ],
    ids=range(15),
)
def test_a_faulty_xyz_file_names_the_place(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_a_missing_label_lists_those_that_are_there(tmp_path):
    with pytest.raises(InputError, match=r"frame 1 .*energy, stress.*forces.*mean 'energy'"):
        read(tmp_path, FRAME)[0].label("Energy")


def test_atomic_numbers_in_place_of_symbols(tmp_path):
    (frame,) = read(tmp_path, "2\nby hand\n8 0 0 0\n1 0 0 1\n")
    assert (frame.z.tolist(), frame.pos[1, 2]) == ([8, 1], 1)


def test_a_bare_word_in_the_comment_is_no_label(tmp_path):
    with pytest.raises(InputError, match="'energy' is a word or a flag with no number"):
        read(tmp_path, "1\nstep 1 energy -76.4\nO 0 0 0\n")[0].label("energy")


def test_a_column_with_the_name_of_a_frames_label_stays_per_atom(tmp_path):
    (frame,) = read(tmp_path, FRAME.replace("forces", "dipole"))
    assert frame.arrays["dipole"].shape == (2, 3)


def test_frames_stream_before_a_later_fault(tmp_path):
    (tmp_path / "a.xyz").write_text(FRAME + "broken")
    assert next(read_structures(tmp_path / "a.xyz")).z.tolist() == [14, 17]


def test_the_dialect_of_qm9(tmp_path):
    first, second = read(tmp_path, qm9_text(1) + qm9_text(2, homo="-2.5*^-2"))
    assert first.pos[0].tolist() == [-0.03, 0.97, 7.5e-6]
    assert first.label("mulliken").tolist() == [-0.6, 0.3, 0.3]
    assert (first.label("homo"), second.label("homo"), second.label("Cv")) == (-0.25, -0.025, 6)
    assert first.units["U0"] == "hartree"


def test_a_folder_is_read_in_order_without_its_stray_files(tmp_path):
    for name in (".DS_Store", "._a.xyz", "Thumbs.db", "a.xyz~", "README.md", "labels.CSV"):
        (tmp_path / name).write_bytes(b"\xff\x00")
    ase.io.write(tmp_path / "b.traj", ase.build.molecule("CH4"))
    for name in ("a2.xyz", "a10.xyz"):
        (tmp_path / name).write_text(FRAME)
    found = [(s.file, len(s.z)) for s in read_structures(tmp_path)]
    assert found == [("a2.xyz", 2), ("a10.xyz", 2), ("b.traj", 5)]


@pytest.mark.parametrize(
    ("name", "ase_format"),
    [
        *(("a.CIF", "cif"), ("a.data", "lammps-data"), ("POSCAR", "vasp")),
        *(("a.pdb", "proteindatabank"), ("a.json", "json")),
    ],
)
@pytest.mark.parametrize("windows", [False, True])
def test_crystals_in_other_formats(tmp_path, name, ase_format, windows):
    crystal = ase.build.bulk("NaCl", "rocksalt", a=5.6, cubic=True)
    options = {"masses": True} if ase_format == "lammps-data" else {}
    ase.io.write(tmp_path / name, crystal, ase_format, **options)
    text = (tmp_path / name).read_text()
    (frame,) = read(tmp_path, "\ufeff" + text.replace("\n", "\r\n") if windows else text, name)
    assert frame.z.tolist() == crystal.numbers.tolist()
    assert frame.pbc.all()
    np.testing.assert_allclose(frame.pos, crystal.positions, atol=1e-6)


@pytest.mark.parametrize("name", ["a.json", "a.db"])
def test_an_ase_database_keeps_its_keys_and_data(tmp_path, name):
    with ase.db.connect(tmp_path / name) as database:
        for gap in (1.5, 2.5):
            database.write(ase.build.molecule("H2O"), gap=gap, data={"moment": [0, 0, gap]})
    _, frame = read_structures(tmp_path / name)
    assert (frame.label("gap"), frame.label("moment").tolist()) == (2.5, [0, 0, 2.5])


def test_json_of_another_kind_is_refused_as_such(tmp_path):
    with pytest.raises(InputError, match=r"format is unknown.*extended XYZ"):
        read(tmp_path, '{"sites": []}', "a.json")


def test_an_npz_file_that_an_archiver_added_to(tmp_path):
    np.savez(tmp_path / "a.npz", z=[1], pos=np.ones((2, 1, 3)))
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.writestr("__MACOSX/._z.npy", b"attributes")
    assert len(list(read_structures(tmp_path / "a.npz"))) == 2


def test_an_asymmetric_unit_is_not_periodic(tmp_path):
    ase.io.write(tmp_path / "a.pdb", ase.build.bulk("Cu", cubic=True))
    text = (tmp_path / "a.pdb").read_text().replace("P 1", "P 32 2 1")
    assert not read(tmp_path, text, "a.pdb")[0].pbc.any()


def test_every_record_of_an_sdf_file_with_its_fields(tmp_path):
    record = (
        "\n  made up\n\n  1  0  0  0  0  0  0  0  0  0999 V2000\n"
        "    0.5000    0.0000    0.0000 N   0  0\nM  END\n> <logP>\n{}\n\n$$$$\n"
    )
    frames = read(tmp_path, record.format(1.5) + record.format(-2), "two.sdf")
    assert [(s.z[0], s.pos[0, 0], s.label("logP")) for s in frames] == [(7, 0.5, 1.5), (7, 0.5, -2)]


@pytest.mark.parametrize(
    "names", [("z", "R", "E", "F"), ("nuclear_charges", "coords", "energies", "forces")]
)
def test_the_layouts_of_md17(tmp_path, names):
    pos = np.arange(27.0).reshape(3, 3, 3)
    values = (np.array([8, 1, 1], np.uint8), pos, np.array([[1.0], [2], [3]]), -pos)
    frame = read_npz(tmp_path, **dict(zip(names, values, strict=True)), theory="DFT")[2]
    assert (frame.label("energy"), frame.units["energy"]) == (3, "kcal/mol")
    assert frame.pos.tolist() == pos[2].tolist()
    assert frame.arrays["forces"].tolist() == (-pos[2]).tolist()


def test_packed_molecules_whose_sizes_overflow_their_type(tmp_path):
    sizes = np.array([200, 100, 2], np.uint8)
    pos = np.arange(906.0).reshape(302, 3)
    frames = read_npz(tmp_path, n_atoms=sizes, z=np.ones(302), pos=pos, y=[1, 2, 3], q=pos[:, 0])
    assert (frames[2].label("y"), frames[2].label("q").tolist()) == (3, [900, 903])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"xyz": [1]}, "needs the arrays z and pos.*It has: xyz"),
        ({"z": ["H"], "pos": np.ones((1, 1, 3))}, "z must hold numbers"),
        ({"z": [0], "pos": np.ones((1, 1, 3))}, "atomic numbers from 1 to 118"),
        ({"z": [1], "pos": np.ones((1, 3)), "n_atoms": [2]}, "n_atoms sums to 2"),
        ({"z": [1, 1], "pos": np.ones((2, 3)), "n_atoms": [-1, 3]}, "n_atoms must be 1 or more"),
        ({"z": np.array([None]), "pos": [1]}, "Python objects"),
    ],
)
def test_a_faulty_npz_file(tmp_path, arrays, message):
    with pytest.raises(InputError, match=message):
        read_npz(tmp_path, **arrays)
