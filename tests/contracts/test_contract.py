import numpy as np
import pytest
import torch

import equipact as eq

FILE = """group = "E(3) * S(atom)"
outputs = ["scalar", "vector[atom]"]
[inputs]
pos = "point[atom]"
"""
CONTRACT = eq.Contract("E(3) * S(atom)", {"pos": "point[atom]"}, ("scalar", "vector[atom]"))
HALF_TURN = eq.Element(np.diag([-1.0, -1, 1]), permutations={"atom": [2, 0, 1]})


@pytest.mark.parametrize(
    "text",
    [
        FILE,
        "\ufeff" + FILE,
        FILE.replace("\n", "\r\n"),
        FILE + "\n\n",
        FILE.replace("group", "Group"),
    ],
    ids=["clean", "byte-order mark", "Windows", "blank lines", "capital"],
)
def test_a_file_as_people_save_it(tmp_path, text):
    (path := tmp_path / "mon contrat é.toml").write_bytes(text.encode())
    assert eq.Contract.load(path) == CONTRACT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FILE.replace("outputs", "ouputs").encode(), "Did you mean 'outputs'"),
        (FILE.replace("point", "piont").encode(), r'inputs\["pos"\].*Did you mean .point.'),
        (FILE.replace('"', "”").encode(), "straight quotes"),
        (FILE.encode("utf-16"), "UTF-8"),
        (b"format = 2\n" + FILE.encode(), "Upgrade"),
        (b'Group = "T(3)"\n' + FILE.encode(), "given twice"),
        (b"distinguishes = [{shift = 3}]\n" + FILE.encode(), "Cannot read an element"),
        (b'group = "C(4, axis=z) * Shift(1)"\ninputs = "image"\noutputs = "image"', "dim=3"),
        (b'group = "S(n)"\ninputs = "scalar[n]"\noutputs = "ignore[n]"', "takes no axes"),
        (b"#" * 1_000_001, "limited to 1,000,000 bytes"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_the_cause(tmp_path, content, message):
    (path := tmp_path / "c.toml").write_bytes(content)
    with pytest.raises(eq.ContractError, match=message):
        eq.Contract.load(path)


@pytest.mark.parametrize(
    "contract",
    [
        eq.presets.potential(distinguishes="mirror"),
        eq.presets.graph(),
        eq.Contract("C(4)", eq.restricted(eq.regular, "D(4)"), "scalar"),
        eq.presets.image_classifier(flip=[1, 0]),
        eq.Contract(eq.generated([[0, -1], [1, 0]]), ("vector",), "scalar", preprocessing="in Å"),
    ],
)
def test_a_saved_contract_reads_back(tmp_path, contract):
    contract.save(tmp_path / "c.toml")
    assert eq.Contract.load(tmp_path / "c.toml") == contract


def test_the_component_axis_in_capitals():
    assert eq.vector["XYZ", "atom"] == eq.vector["xyz", "atom"]


def test_a_custom_law_cannot_be_stored():
    with pytest.raises(eq.ContractError, match="custom law is code"):
        eq.Contract("O(3)", eq.custom(lambda g, x: x), "scalar").to_toml()


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ({"pos": torch.ones(3, 12)}, r'inputs\["pos"\].*last axis of 3, got shape \(3, 12\)'),
        ({"pos": torch.ones(4, 3), "more": {"v": np.ones(3)}}, r'inputs\["more"\]\["v"\] holds'),
        ({"poss": torch.ones(4, 3)}, "Did you mean 'poss'"),
    ],
)
def test_an_example_that_does_not_fit_names_the_place(example, message):
    with pytest.raises(eq.ContractError, match=message):
        CONTRACT.leaves("inputs", example)


def test_atoms_move_as_ase_moves_them():
    from ase import Atoms

    atoms = Atoms("HCO", np.arange(9.0).reshape(3, 3), cell=[3, 4, 5], pbc=True)
    expected = atoms[[2, 0, 1]]
    expected.rotate(180, "z", rotate_cell=True)
    moved = eq.presets.potential().act_on_inputs(HALF_TURN, atoms)
    assert str(moved.symbols) == "OHC"
    np.testing.assert_allclose(moved.positions, expected.positions, atol=1e-12)
    np.testing.assert_allclose(moved.cell, expected.cell, atol=1e-12)
    assert str(atoms.symbols) == "HCO"


def test_a_pyg_graph_keeps_its_edges_without_a_law_for_them():
    from torch_geometric.data import Data

    data = Data(pos=torch.randn(3, 3), edge_index=torch.tensor([[0, 1], [1, 2]]))
    moved = CONTRACT.act_on_inputs(HALF_TURN, data)
    turned = data.pos[data.edge_index] * torch.tensor([-1, -1, 1])
    torch.testing.assert_close(moved.pos[moved.edge_index], turned)


def test_a_heterogeneous_graph_moves_one_kind_of_node():
    from torch_geometric.data import HeteroData

    data = HeteroData(label=torch.tensor([7]))
    data["atom"].x, data["bond"].x = torch.randn(3, 2), torch.randn(3, 2)
    laws = {"atom": {"x": "scalar[atom]"}, "bond": {"x": "scalar[bond]"}}
    moved = eq.Contract("S(atom)", laws, "scalar").act_on_inputs(HALF_TURN, data)
    assert torch.equal(moved["atom"].x, data["atom"].x[[2, 0, 1]])
    assert torch.equal(moved["bond"].x, data["bond"].x)
