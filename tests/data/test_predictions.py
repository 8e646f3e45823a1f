import csv

import ase.io
import numpy as np
import pytest

from equipact.data import Structure, read_structures
from equipact.data.predictions import write_predictions, write_table


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "text", ["=1+1", " @SUM(A1)", "-2+3", "a;=1+1;", 'a;"=1"', "a\t+1", "a\r=1", "a,=1"]
)
def test_no_cell_is_a_formula_whatever_separates_them(tmp_path, text, delimiter):
    write_table(tmp_path / "a.csv", [[{"n": 1, text: text}]])
    with (tmp_path / "a.csv").open(newline="") as file:
        cells = [cell for row in csv.reader(file, delimiter=delimiter) for cell in row]
    assert not [cell for cell in cells if cell.strip(' "').startswith(tuple("=+-@"))]


def test_numbers_stay_numbers_and_other_text_is_unchanged(tmp_path):
    record = {"class": "007", "name": "a-b é\r", "y": np.float32(-0.5)}
    write_table(tmp_path / "a.csv", [[record]])
    with (tmp_path / "a.csv").open(newline="", encoding="utf-8") as file:
        assert list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC)) == [record]


def test_unsigned_columns_are_kept_in_xyz(tmp_path):
    frame = Structure(np.array([1, 1]), np.eye(2, 3), arrays={"kind": np.array([3, 4], np.uint8)})
    write_predictions(tmp_path / "a.xyz", [(frame, {}, {})])
    assert ase.io.read(tmp_path / "a.xyz").arrays["kind"].tolist() == [3, 4]


@pytest.mark.parametrize(("given", "kept"), [("", "ref_"), ("REF_", "REF_")])
def test_predicting_twice_keeps_the_true_labels(tmp_path, given, kept):
    labels = {"info": {f"{given}gap": 1.0}, "arrays": {f"{given}q": np.ones(2)}}
    frame = Structure(np.array([1, 1]), np.eye(2, 3), **labels)
    for value in (2.0, 3.0):
        row = frame, {"gap": np.array(value)}, {"q": np.full(2, value)}
        write_predictions(tmp_path / "a.xyz", [row])
        [frame] = read_structures(tmp_path / "a.xyz")
    atoms = ase.io.read(tmp_path / "a.xyz")
    assert atoms.info == {f"{kept}gap": 1, "gap": 3}
    assert (atoms.arrays[f"{kept}q"].tolist(), atoms.arrays["q"].tolist()) == ([1, 1], [3, 3])
