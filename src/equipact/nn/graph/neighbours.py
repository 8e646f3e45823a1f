"""Neighbor lists from positions: full, within a radius, nearest neighbors, and periodic.

Every list has shape (2, E), with senders in row 0 and receivers in row 1, is sorted by receiver,
and never joins two graphs of a batch. Nodes may come in any order.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial import KDTree
from torch import Tensor

from equipact.errors import InputError, require
from equipact.nn.arguments import check_tensor
from equipact.nn.autograd import edge_search
from equipact.nn.graph.checks import check_batch, check_positions
from equipact.utils.arguments import check_counts, check_positive, whole_number

MAX_EDGES = 200_000_000
_TIE = 1e-5  # distances that differ by less than this share are the same distance
_CUBE_SIDE = 1.612  # of a cube with the volume of the unit ball

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]


@dataclass(frozen=True)
class _Cloud:
    """Positions copied to the host, once: each further read would wait for the device."""

    points: Floats
    extent: float  # the largest coordinate
    eps: float

    @staticmethod
    def of(pos: Tensor, dim: int | None = None) -> "_Cloud":
        check_positions("pos", pos, dim)
        points = pos.detach().cpu().double().numpy()
        if not np.isfinite(points).all():
            row = int(np.argmin(np.isfinite(points).all(axis=1)))
            raise InputError(f"pos[{row}] is {points[row].tolist()}. Positions must be finite.")
        eps = min(torch.finfo(pos.dtype).eps, torch.finfo(torch.float32).eps)
        return _Cloud(points, float(np.abs(points).max(initial=0)), eps)

    @property
    def diameter(self) -> float:
        """An upper bound on every distance."""
        sides = np.ptp(self.points, axis=0) if len(self.points) else 0.0
        return 1.01 * float(np.linalg.norm(sides)) + 1

    def rounding(self, length: float) -> float:
        """How far rounding can move a distance of this length between these positions."""
        return 4 * self.eps * (self.extent + length)

    def set_apart(self, batch: Tensor | None) -> Floats:
        """Put the graphs far apart along one more axis, so that one tree serves the whole batch."""
        if batch is None:
            return self.points
        graph = check_batch(batch, len(self.points)).cpu().numpy()
        return np.column_stack([self.points, graph * 4 * (self.diameter + self.rounding(0.0))])


def full_graph(batch: Tensor | int) -> Tensor:
    """Join every two distinct nodes of each graph. `batch` is (N,) graph numbers, or a node count.

    >>> full_graph(torch.tensor([0, 0, 1])).tolist()
    [[1, 0], [0, 1]]
    """
    if isinstance(batch, int | np.integer):
        batch = torch.zeros(whole_number("The node count", batch, 0), dtype=torch.long)
    batch = check_batch(batch, len(batch))
    sizes = torch.bincount(batch)
    _check_count(int(sizes.square().sum()) - len(batch), "A full graph", "Give a cutoff.")
    peers = sizes[batch]
    receiver = torch.repeat_interleave(peers)
    start = (sizes.cumsum(0) - sizes)[batch] - (peers.cumsum(0) - peers)
    by_graph = batch.argsort(stable=True)
    sender = by_graph[torch.arange(len(receiver), device=batch.device) + start[receiver]]
    return torch.stack([sender, receiver])[:, sender != receiver]


@edge_search
def radius_graph(pos: Tensor, cutoff: float, batch: Tensor | None = None) -> Tensor:
    """Join nodes with |x_i - x_j| < cutoff. `pos` is (N, dim), in any dimension.

    A pair that lies at the cutoff to within rounding is left out, however the input is rotated.

    >>> radius_graph(torch.tensor([[0.0], [1.0], [3.0]]), 1.5).tolist()
    [[1, 0], [0, 1]]
    """
    check_positive(cutoff=cutoff)
    cloud = _Cloud.of(pos)
    points = cloud.set_apart(batch)
    reach = min(cutoff - cloud.rounding(cutoff), cloud.diameter)
    tree, reach = KDTree(points), max(reach, 0.0)
    if len(points) ** 2 > MAX_EDGES:
        sample = points[:: len(points) // 100]
        degree = tree.query_ball_point(sample, reach, return_length=True).mean()
        _check_count(int(degree * len(points)), "This cutoff", "Check the units of the positions.")
    pairs = tree.query_pairs(reach, output_type="ndarray")
    first, second = pairs.T
    return _by_receiver(np.concatenate([[first, second], [second, first]], axis=1), pos)


@edge_search
def knn_graph(pos: Tensor, k: int, batch: Tensor | None = None) -> Tensor:
    """Send to each node from its k nearest, and from every node that ties with the k-th.

    Choosing among tied nodes would depend on their order or on rounding, and so break symmetry.

    >>> knn_graph(torch.tensor([[-1.0], [0.0], [1.0]]), 1).tolist()
    [[1, 0, 2, 1], [0, 1, 1, 2]]
    """
    check_counts(k=k)
    cloud = _Cloud.of(pos)
    points, nodes = cloud.set_apart(batch), len(pos)
    if nodes == 0:
        return pos.new_zeros(2, 0, dtype=torch.long)
    tree = KDTree(points)
    kth = np.minimum(tree.query(points, [min(k, nodes) + 1])[0][:, 0], cloud.diameter)
    near = tree.query_ball_point(points, kth * (1 + _TIE) + cloud.rounding(0.0))
    receiver = np.repeat(np.arange(nodes), [len(senders) for senders in near])
    sender = np.concatenate(near).astype(np.int64)
    return _by_receiver(np.stack([sender, receiver])[:, sender != receiver], pos)


@edge_search
def periodic_graph(
    pos: Tensor,
    cell: Tensor,
    *,
    cutoff: float | None = None,
    k: int | None = None,
    batch: Tensor | None = None,
    pbc: Tensor | bool | None = None,
) -> tuple[Tensor, Tensor]:
    """Join atoms to the periodic images within `cutoff`, or the `k` nearest, or the k within it.

    `cell` is (3, 3) or (G, 3, 3), with lattice vectors in rows; `pbc` is one bool, (3,) or
    (G, 3), and true by default. Returns the edges and (E, 3) integer shifts: the sender's image
    lies at `pos[sender] + shifts @ cell`. In a small cell an atom is a neighbor of its own images.

    >>> edges, shifts = periodic_graph(torch.zeros(1, 3), torch.eye(3), cutoff=1.2)
    >>> edges.shape[1]
    6
    """
    if cutoff is None and k is None:
        raise InputError(
            "A periodic system has no full graph. Give a cutoff, or a number of neighbors."
        )
    check_positive(cutoff=cutoff)
    check_counts(k=k)
    cloud = _Cloud.of(pos, dim=3)
    graph = np.zeros(len(pos), np.int64)
    if batch is not None:
        graph = check_batch(batch, len(pos)).cpu().numpy()
    count = int(graph.max(initial=0)) + 1
    spare = batch is not None  # the last graphs of a batch may have no atoms
    cells = per_graph("cell", cell, count, (3, 3), spare).detach().cpu().double().numpy()
    flags = torch.as_tensor(True if pbc is None else pbc)
    flags = flags if flags.ndim else flags.expand(3)
    periodic = per_graph("pbc", flags, count, (3,), spare).bool().cpu().numpy()
    members = np.split(np.argsort(graph, kind="stable"), np.cumsum(np.bincount(graph))[:-1])
    found = [np.zeros((0, 5), np.int64)]
    for number, atoms in enumerate(members):
        if len(atoms):
            box = _completed(cells[number], periodic[number], number)
            slack = cloud.rounding(float(np.abs(cells[number]).max()))
            rows = _images(cloud.points[atoms], box, periodic[number], cutoff, k, slack)
            rows[:, :2] = atoms[rows[:, :2]]
            found.append(rows)
    rows = np.concatenate(found)
    table = torch.from_numpy(rows[np.argsort(rows[:, 1], kind="stable")]).to(pos.device)
    return table[:, :2].T.contiguous(), table[:, 2:].contiguous()


def per_graph(
    name: str, value: Tensor, graphs: int, shape: tuple[int, ...], spare: bool = False
) -> Tensor:
    """Return `value` with one row for each graph, given either that or one row for all.

    More rows than graphs usually mean a forgotten `batch`, so they pass only with `spare`.
    """
    check_tensor(name, value)
    if value.shape in (shape, (1, *shape)):
        return value.expand(graphs, *shape)
    if value.shape[1:] == shape and (len(value) == graphs or (spare and len(value) > graphs)):
        return value
    raise InputError(
        f"{name} needs shape {shape} or {(graphs, *shape)}, got {tuple(value.shape)}. "
        "For several graphs pass batch, and give a network `graphs` if the last ones are empty."
    )


def _completed(cell: Floats, periodic: NDArray[np.bool_], number: int) -> Floats:
    """Replace the lattice vectors of open directions, which are often zero, by unit normals."""
    lattice = cell[periodic]
    box = np.eye(3)
    if len(lattice):
        if not np.isfinite(lattice).all() or np.linalg.matrix_rank(lattice, 1e-6) < len(lattice):
            raise InputError(
                f"cell of graph {number} is periodic along lattice vectors that are zero, "
                f"dependent or not finite: {cell.tolist()}. For a molecule, pass pbc=False."
            )
        box[periodic], box[~periodic] = lattice, np.linalg.svd(lattice)[2][len(lattice) :]
    return box


def _images(
    points: Floats,
    box: Floats,
    periodic: NDArray[np.bool_],
    cutoff: float | None,
    k: int | None,
    slack: float,
) -> Integers:
    """Return rows of (sender, receiver, three shifts) for one structure."""
    vesin = require("vesin", "atoms")
    atoms = len(points)
    density = atoms / abs(np.linalg.det(box))
    thickness = np.ptp(points @ box[~periodic].T, axis=0)
    wanted = k if k is None or periodic.any() else min(k, atoms - 1)
    reach = cutoff - slack if cutoff is not None else ((wanted or 1) / density) ** (1 / 3)
    while True:
        # The share of each pair's images within reach, with the ball taken as a cube of its volume.
        side = _CUBE_SIDE * reach
        share = side ** periodic.sum() * np.prod(side / np.maximum(thickness, side))
        remedy = "Check the units of the cell and the cutoff."
        _check_count(int(atoms * density * share), "This cutoff", remedy)
        search = vesin.NeighborList(cutoff=float(reach), full_list=True)
        receiver, sender, shifts, distance = search.compute(points, box, periodic.tolist(), "ijSd")
        rows = np.column_stack([sender, receiver, shifts]).astype(np.int64)
        if not wanted:
            return rows
        counts = np.bincount(rows[:, 1], minlength=atoms)
        ranked = np.append(distance[np.lexsort((distance, receiver))], np.inf)
        kth = ranked[np.where(counts >= wanted, np.cumsum(counts) - counts + wanted - 1, -1)]
        limit = kth * (1 + _TIE) + slack
        if cutoff is not None or limit.max() < reach:
            kept: Integers = rows[distance <= limit[rows[:, 1]]]
            return kept
        reach *= 1.5


def _by_receiver(edges: Integers, pos: Tensor) -> Tensor:
    order = np.argsort(edges[1] * len(pos) + edges[0])
    return torch.from_numpy(np.ascontiguousarray(edges[:, order], np.int64)).to(pos.device)


def _check_count(edges: int, subject: str, remedy: str) -> None:
    if edges > MAX_EDGES:
        raise InputError(
            f"{subject} gives about {edges:,} edges, and the limit is {MAX_EDGES:,}. {remedy}"
        )
