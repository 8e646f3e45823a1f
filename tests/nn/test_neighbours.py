"""Neighbor lists against brute force and ASE."""

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk
from ase.neighborlist import neighbor_list
from scipy.spatial.transform import Rotation
from torch.utils._python_dispatch import TorchDispatchMode

from equipact import InputError, nn

BATCH = torch.tensor([2, 0, 0, 2, 3, 0, 2, 2, 0, 0])  # unsorted, with an empty and a lone graph
PEERS = (BATCH[:, None] == BATCH) & ~torch.eye(10, dtype=torch.bool)


def rows(edges, shifts=None):
    table = edges.T if shifts is None else torch.cat([edges.T, shifts], dim=1)
    return sorted(table.tolist())


def distances(pos):
    return (pos[:, None] - pos).norm(dim=2).masked_fill(~PEERS, torch.inf)


def turned(seed, *arrays):
    matrix = Rotation.random(random_state=seed).as_matrix()
    return [torch.tensor(array @ matrix.T).float() for array in arrays]


@pytest.mark.parametrize("dim", [1, 3, 6])
def test_full_radius_and_nearest_graphs_match_brute_force(dim):
    pos = torch.randn(10, dim)
    d = distances(pos)
    assert rows(nn.full_graph(BATCH)) == PEERS.nonzero().tolist()
    assert rows(nn.radius_graph(pos, dim**0.5, BATCH)) == (d < dim**0.5).nonzero().tolist()
    assert rows(nn.radius_graph(pos, 1e9, BATCH)) == PEERS.nonzero().tolist()
    for k in (2, 4, 50):
        nearest = PEERS & (d.argsort(0).argsort(0) < k)
        assert rows(nn.knn_graph(pos, k, BATCH)) == nearest.nonzero().tolist()


def test_ties_give_the_same_graph_however_a_lattice_is_turned():
    grid = np.array(list(np.ndindex(3, 3, 3))) + 20.0
    touching = np.argwhere(np.abs(grid[:, None] - grid).sum(2) == 1).tolist()
    for seed in range(5):
        (pos,) = turned(seed, grid)
        assert rows(nn.knn_graph(pos, 2)) == touching
        assert rows(nn.radius_graph(pos, 2**0.5)) == touching


def test_ties_in_a_crystal_keep_the_whole_shell():
    copper = bulk("Cu", a=3.6)
    for seed in range(3):
        pos, cell = turned(seed, copper.positions, copper.cell.array)
        assert nn.periodic_graph(pos, cell, k=5)[0].shape[1] == 12
        assert nn.periodic_graph(pos, cell, k=13)[0].shape[1] == 18
        assert nn.periodic_graph(pos, cell, cutoff=3.6)[0].shape[1] == 12


@pytest.mark.parametrize("pbc", [(1, 1, 1), (1, 1, 0), (0, 1, 0), (0, 0, 0)])
def test_periodic_graphs_match_ase_in_a_small_skewed_cell(pbc):
    cell = np.array([[2.0, 0, 0], [3.1, 1.5, 0], [-1, 0.7, 1.8]]) * np.array(pbc)[:, None]
    atoms = Atoms("H4", np.random.default_rng(0).normal(0, 2, (4, 3)), cell=cell, pbc=pbc)
    i, j, shifts = neighbor_list("ijS", atoms, 3.3)
    found = nn.periodic_graph(
        torch.tensor(atoms.positions), torch.tensor(cell), cutoff=3.3, pbc=torch.tensor(pbc)
    )
    assert rows(*found) == sorted(np.column_stack([j, i, shifts]).tolist())


@pytest.mark.parametrize("pbc", [True, False, (1, 0, 1), (0, 0, 1)])
def test_periodic_graphs_match_ase_in_a_turned_left_handed_cell_with_atoms_outside(pbc):
    cell = np.diag([9.0, 4.0, -7.0]) @ Rotation.random(random_state=0).as_matrix()
    pos = np.random.default_rng(0).uniform(-1, 2, (30, 3)) @ cell + 50
    pos[1] = pos[0]
    i, j, shifts = neighbor_list("ijS", Atoms("H30", pos, cell=cell, pbc=pbc), 4.5)
    found = nn.periodic_graph(torch.tensor(pos), torch.tensor(cell), cutoff=4.5, pbc=pbc)
    assert rows(*found) == sorted(np.column_stack([j, i, shifts]).tolist())


def test_a_batch_may_mix_cells_and_molecules():
    pos, batch = torch.tensor([[0.0, 0, 0], [0, 0, 0], [0, 0, 1]]), torch.tensor([1, 0, 1])
    cell = torch.stack([torch.eye(3), torch.zeros(3, 3)])
    pbc = torch.tensor([[True, False, False], [False] * 3])
    found = nn.periodic_graph(pos, cell, cutoff=1.5, batch=batch, pbc=pbc)
    assert rows(*found) == [[0, 2, 0, 0, 0], [1, 1, -1, 0, 0], [1, 1, 1, 0, 0], [2, 0, 0, 0, 0]]


def test_reads_from_the_device_do_not_grow_with_the_batch():
    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += func is torch.ops.aten._local_scalar_dense.default
            return func(*args, **kwargs or {})

    def reads(graphs):
        batch = torch.arange(2 * graphs) // 2
        with Reads() as mode:
            nn.periodic_graph(torch.rand(len(batch), 3), torch.eye(3), cutoff=1.0, batch=batch)
        return mode.count

    assert reads(2) == reads(20)


def test_no_nodes_give_no_edges():
    none = torch.zeros(0, 3)
    graphs = nn.full_graph(0), nn.radius_graph(none, 1.0), nn.knn_graph(none, 3)
    assert [edges.shape for edges in graphs] == [(2, 0)] * 3


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.radius_graph(torch.tensor([[0.0], [torch.nan]]), 1.0), r"pos\[1\] is \[nan\]"),
        (lambda: nn.radius_graph(torch.zeros(2, 3), -1.0), "cutoff must be positive"),
        (lambda: nn.knn_graph(torch.zeros(2, 3), 1, torch.tensor([0])), "each of 2 nodes"),
        (lambda: nn.full_graph(20_000), "Give a cutoff"),
        (lambda: nn.radius_graph(torch.rand(20_000, 3), 5.0), "units"),
        (lambda: nn.periodic_graph(torch.zeros(1, 3), torch.eye(3)), "no full graph"),
        (lambda: nn.periodic_graph(torch.zeros(1, 3), torch.zeros(3, 3), k=2), "pbc=False"),
        (lambda: nn.periodic_graph(torch.zeros(1, 3), 1e-3 * torch.eye(3), cutoff=5), "units"),
        (
            lambda: nn.periodic_graph(torch.eye(3), 1e-4 * torch.eye(3), cutoff=5, pbc=(1, 1, 0)),
            "units",
        ),
        (
            lambda: nn.periodic_graph(torch.eye(3), torch.eye(3).repeat(3, 1, 1), cutoff=1),
            "pass batch",
        ),
    ],
)
def test_bad_input_is_refused(build, message):
    with pytest.raises(InputError, match=message):
        build()
