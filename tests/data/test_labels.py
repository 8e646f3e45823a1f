import numpy as np
import pytest

from equipact.data import Structure, read_structures
from equipact.data.labels import with_labels
from equipact.errors import InputError

CLEAN = "file,note,gap\nb.xyz,x,-2.5\na,y,1e-3\n"


def labelled(tmp_path, text, sources=("a.xyz", "b.xyz"), target="gap"):
    frames = [
        Structure(
            np.array([1]),
            np.zeros((1, 3)),
            info={"id": 7 + i, "title": f"m{i}"},
            source=f"{name}, frame 1",
        )
        for i, name in enumerate(sources)
    ]
    (tmp_path / "labels.csv").write_bytes(text.encode())
    return [s.label(target).tolist() for s in with_labels(frames, tmp_path / "labels.csv", target)]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n") + "\r\n,,\r\n",
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",,\n"),
        "Results of March\n\n" + CLEAN.replace("gap", "Gap"),
        '"file","note","gap"\n"b.xyz","one, and\ntwo","-2.5"\n"a","","1e-3"\n',
        ",file,gap\n0,b,-2.5\n1,a,0.001\n2,unused,5\n",
        "ID,gap\n8,-2.5\n7,0.001\n",
        "frame,gap\n2,-2.5\n1,0.001\n",
        "gap,file\n-2.5,b\n0.001,a\n",
        "note,id,gap\nx,8,-2.5\ny,7,0.001\n",
    ],
    ids=range(13),
)
def test_rows_find_their_structures_however_the_table_was_saved(tmp_path, text):
    assert labelled(tmp_path, text) == [0.001, -2.5]


def test_the_frames_of_one_file_take_rows_in_order(tmp_path):
    assert labelled(tmp_path, "method,gap\nPBE,1\nPBE,2\n", ["all.xyz"] * 2) == [1, 2]
    assert labelled(tmp_path, "gap\n1\n2\n", ["all.xyz"] * 2) == [1, 2]
    with pytest.raises(InputError, match="1 rows for 2 frames"):
        labelled(tmp_path, "gap\n1\n", ["all.xyz"] * 2)


def test_a_column_of_names_is_followed_under_any_heading(tmp_path):
    assert labelled(tmp_path, "molecule,gap\nm1,2\nm0,1\n", ["all.xyz"] * 2) == [1, 2]


def test_numbers_that_could_be_read_two_ways(tmp_path):
    numbered = ("1.xyz", "2.xyz")
    assert labelled(tmp_path, "frame,file,gap\n1,2.xyz,2\n2,1.xyz,1\n", numbered) == [1, 2]
    with pytest.raises(InputError, match="both 'rank' and 'file' could name"):
        labelled(tmp_path, "rank,file,gap\n1,2,2\n2,1,1\n", numbered)
    with pytest.raises(InputError, match="Count the frames from 1"):
        labelled(tmp_path, "frame,gap\n0,1\n1,2\n2,3\n", ["all.xyz"] * 2)


def test_components_are_taken_by_name(tmp_path):
    assert labelled(tmp_path, "d_z,d_x,d_y\n3,1,2\n", ["a.xyz"], "d") == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("gap", "homo"), "no column 'gap'.*file,note,homo"),
        (CLEAN.replace("note", "GAP"), "two columns"),
        (CLEAN.replace("-2.5", "-2,5"), "line 2 has 4 cells.*decimal point"),
        (CLEAN.replace(",", ";").replace("-2.5", "-2,5"), "line 2: '-2,5' is not a finite number"),
        (CLEAN.replace("1e-3", ""), "line 3: '' is not"),
        (CLEAN + "a,z,3\n", "lines 3 and 4 both name 'a'"),
        (CLEAN.replace("a,y", "c,y"), "no row for a.xyz"),
        ("gap\n1\n2\n", "needs a column that names"),
        ("file,gap\n", "no rows"),
    ],
    ids=range(9),
)
def test_a_faulty_table_names_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        labelled(tmp_path, text)


def joined(tmp_path, comments, table, name="a.xyz"):
    if name.endswith(".sdf"):
        atoms = "  1  0  0  0  0  0  0  0  0  0999 V2000\n    0.0000    0.0000    0.0000 C   0  0\n"
        parts = (comment.partition("|") for comment in comments)
        text = "".join(f"{title}\n\n\n{atoms}M  END\n{rest}\n\n$$$$\n" for title, _, rest in parts)
    else:
        text = "".join(f"1\n{comment}\nH 0 0 0\n" for comment in comments)
    (tmp_path / name).write_text(text)
    (tmp_path / "a.csv").write_text(table)
    return with_labels(list(read_structures(tmp_path / name)), tmp_path / "a.csv", "gap")


NAMES, BY_NAME = ["water", "ammonia", "methane"], "name,gap\nammonia,2\nmethane,3\nwater,1\n"


@pytest.mark.parametrize(
    ("comments", "table", "name"),
    [
        (NAMES, BY_NAME, "a.xyz"),
        (NAMES, BY_NAME, "a.sdf"),
        ([f"name={n}" for n in NAMES], BY_NAME.title().replace("Name", "Molecule"), "a.xyz"),
        ([f"{n}, B3LYP/6-31G*" for n in NAMES], BY_NAME, "a.xyz"),
        ([f'{n}=T pbc="F F F"' for n in NAMES], BY_NAME, "a.xyz"),
        ([f"|> <CID>\n{n}" for n in (962, 222, 297)], "cid,gap\n222,2\n297,3\n962,1\n", "a.sdf"),
        (["id=7", "id=3", "id=5"], "mol_id,gap\n3.0,2\n5.0,3\n7.0,1\n", "a.xyz"),
        (["id=1", "id=2", "id=3"], "Compound ID,gap\n002,2\n003,3\n001,1\n", "a.xyz"),
        (["zinc=70", "zinc=30", "zinc=50"], "entry,gap\n30,2\n50,3\n70,1\n9,9\n", "a.xyz"),
        (["962", "222", "297"], "pubchem,gap\n222,2\n297,3\n962,1\n", "a.sdf"),
        (["Co", "CO", "C=O"], "smiles,gap\nCO,2\nC=O,3\nCo,1\n", "a.xyz"),
        (["n=3", "n=1", "n=2"], ",rank,gap\n0,1,1\n1,2,2\n2,3,3\n", "a.xyz"),
        (["index=2", "index=0", "index=1"], "idx,gap\n0,2\n1,3\n2,1\n", "a.xyz"),
        (["id=1", "id=2", "id=3"], "Number,gap\n2,2\n3,3\n1,1\n", "a.xyz"),
        (["t=0.5", "t=1.0", "t=1.5"], "t,gap\n1,2\n1.50,3\n.5,1\n", "a.xyz"),
    ],
    ids=range(15),
)
def test_rows_join_on_titles_comments_and_ids(tmp_path, comments, table, name):
    assert [s.label("gap") for s in joined(tmp_path, comments, table, name)] == [1, 2, 3]


def test_conformers_share_a_row(tmp_path):
    frames = joined(tmp_path, ["water", "ammonia", "water"], BY_NAME)
    assert [frame.label("gap") for frame in frames] == [1, 2, 1]


@pytest.mark.parametrize(
    ("comments", "table", "message"),
    [
        (["", "", ""], BY_NAME, "'name' looks like a key.*'ammonia'"),
        (NAMES, "x,gap\nNH3,2\nCH4,3\nH2O,1\n", "'x' looks like a key.*title 'water'"),
        (NAMES, "cid,gap\n222,2\n297,3\n962,1\n", "'cid' looks like a key"),
        (["", "", ""], ",gap\n1,2\n2,3\n0,1\n", "'column 1' looks like a key"),
        (NAMES, BY_NAME.replace("water", "H2O"), "no row for .*frame 1.*lacks 'water'"),
        (["id=7", "id=3", "id=5"], "mol_id,gap\n3,2\n5,3\n8,1\n", "lacks '7'"),
        (["id=7", "id=3", "id=5"], "x,gap\n3,2\n5,3\n8,1\n", "lacks '7'"),
        (["id=3", "id=1", "id=2"], "index,gap\n1,2\n2,3\n3,1\n", "'index' looks like a key"),
        (NAMES, "SampleID,gap\n222,2\n297,3\n962,1\n", "'sampleid' looks like a key"),
        ([""] * 20, "x,gap\n" + "".join(f"{90 - n},1\n" for n in range(20)), "'x' looks like"),
    ],
    ids=range(10),
)
def test_a_key_that_cannot_be_matched_is_refused(tmp_path, comments, table, message):
    with pytest.raises(InputError, match=message):
        joined(tmp_path, comments, table)


def test_going_by_order_is_said_and_a_heading_may_state_the_unit(tmp_path, caplog):
    frames = joined(tmp_path, NAMES, "Gap (Ha),charge\n1,0\n2,1\n3,-1\n")
    assert [(s.label("gap"), s.units["gap"]) for s in frames] == [(1, "Ha"), (2, "Ha"), (3, "Ha")]
    assert "no key column, so its rows are taken in order" in caplog.text
