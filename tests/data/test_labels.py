import numpy as np
import pytest

from equipact.data import Structure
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
    assert labelled(tmp_path, "smiles,gap\nC,1\nO,2\n", ["all.xyz"] * 2) == [1, 2]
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
