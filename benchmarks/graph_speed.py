"""Time and memory of the graph layers against the formula as written, egnn-pytorch and PyG.

    python benchmarks/graph_speed.py {molecules,atoms,scaling,forces,schnet}... [--qm9 PATH]

PATH is QM9 in any form that Equipact reads. Without it, random molecules of QM9's sizes are used.
"""

import argparse
import itertools
from functools import partial
from pathlib import Path

import graph_formulas
import torch
from timing import interleaved, keep_freed_memory, peak_bytes, print_table

from equipact.models import SchNet
from equipact.nn import EGNNLayer, full_graph, radius_graph

WIDTH, DEPTH, MOLECULES = 128, 7, 96


def molecules(path):
    """Atomic numbers, positions and graph numbers of 96 molecules."""
    if path is None:
        sizes = torch.normal(18.0, 3.0, (MOLECULES,)).round().long()
        z, pos = torch.randint(1, 10, (int(sizes.sum()),)), 1.7 * torch.randn(int(sizes.sum()), 3)
    else:
        from equipact.data.structures import read_structures

        # QM9 is ordered by size, so a fair sample strides through all of it.
        chosen = list(itertools.islice(read_structures(path), 700, None, 1360))[:MOLECULES]
        sizes = torch.tensor([len(molecule.z) for molecule in chosen])
        z = torch.cat([torch.tensor(molecule.z) for molecule in chosen])
        pos = torch.cat([torch.tensor(molecule.pos) for molecule in chosen]).float()
    return z, pos, torch.repeat_interleave(sizes)


def liquid(atoms):
    """Random points at the density of water, joined within 5 Å."""
    pos = torch.rand(atoms, 3) * (atoms / 0.1) ** (1 / 3)
    return pos, radius_graph(pos, 5.0)


def stack(layers, call, h, edge_index):
    def run(x):
        out = h
        for layer in layers:
            out = call(layer, out, x, edge_index)[0]
        return out

    return run


def egnn_sides(pos, edge_index, peer=False, depth=DEPTH):
    layers = [EGNNLayer(WIDTH, gate=True, update_coordinates=False) for _ in range(depth)]
    h = torch.randn(len(pos), WIDTH, requires_grad=True)
    sides = {
        "Equipact": stack(layers, EGNNLayer.__call__, h, edge_index),
        "formula": stack(layers, graph_formulas.egnn, h, edge_index),
    }
    if peer:
        from egnn_pytorch import EGNN_Sparse

        options = {"m_dim": WIDTH, "soft_edge": 1, "update_coors": False}
        theirs = [EGNN_Sparse(WIDTH, **options) for _ in range(DEPTH)]
        sides["egnn-pytorch"] = partial(sparse_peer, theirs, h, edge_index)
    return sides


def sparse_peer(layers, h, edge_index, x):
    packed = torch.cat([x, h], dim=1)
    for layer in layers:
        packed = layer(packed, edge_index)
    return packed[:, 3:]


def infer(side, pos):
    with torch.no_grad():
        side(pos)


def train(side, pos):
    side(pos).square().mean().backward()


def train_forces(side, pos):
    pos = pos.clone().requires_grad_()
    energy = side(pos).mean(-1).sum()
    (slope,) = torch.autograd.grad(energy, pos, create_graph=True)
    (energy + slope.square().mean()).backward()


def floor(rows, passes):
    """The unavoidable products: `rows` rows times a 128 x 128 matrix, in cache, `passes` times."""
    x, weight, out = torch.randn(4096, WIDTH), torch.randn(WIDTH, WIDTH), torch.empty(4096, WIDTH)
    whole, rest = divmod(round(rows * passes), 4096)

    def run():
        for _ in range(whole):
            torch.mm(x, weight, out=out)
        torch.mm(x[:rest], weight, out=out[:rest])

    return run


def egnn_rows(pos, edge_index):
    """One product on each edge, and five on each node: two to project, three to update."""
    return DEPTH * (edge_index.shape[1] + 5 * len(pos))


def compare(title, sides, pos, steps, rows, rounds):
    print(f"{title}\n")
    table = []
    for step in steps:
        passes = {infer: 1, train: 3, train_forces: 6}[step]
        runs = {name: partial(step, side, pos) for name, side in sides.items()}
        seconds = interleaved(runs | {"floor": floor(rows, passes)}, rounds)
        memory = {name: peak_bytes(run) for name, run in runs.items()}
        for name in sides:
            table.append(
                [
                    step.__name__,
                    name,
                    f"{1e3 * seconds[name]:.0f}",
                    f"{seconds[name] / seconds['Equipact']:.2f}",
                    f"{seconds['floor'] / seconds[name]:.0%}",
                    f"{memory[name] / 1e6:.0f}",
                    f"{memory['Equipact'] / memory[name]:.0%}",
                ]
            )
    print_table(["step", "side", "ms", "our speed-up", "of floor", "MB", "our memory"], table)


def scaling(rounds):
    print("EGNN, one layer\n")
    graphs = {atoms: liquid(atoms) for atoms in (3_000, 30_000)}
    sides = {atoms: egnn_sides(*graph, depth=1)["Equipact"] for atoms, graph in graphs.items()}
    table = []
    for step in (infer, train):
        runs = {atoms: partial(step, sides[atoms], pos) for atoms, (pos, _) in graphs.items()}
        for atoms, seconds in interleaved(runs, rounds).items():
            edges = graphs[atoms][1].shape[1]
            table.append([step.__name__, atoms, edges, f"{1e6 * seconds / edges:.2f}"])
    print_table(["step", "atoms", "edges", "µs for each edge"], table)


def schnet(z, pos, batch, rounds):
    from torch_geometric.nn.models import SchNet as Peer

    edge_index = radius_graph(pos, 10.0, batch)
    ours = SchNet(features=WIDTH, layers=6, radial=50, cutoff=10.0)
    theirs = Peer(
        interaction_graph=lambda x, _: (
            edge_index,
            (x[edge_index[0]] - x[edge_index[1]]).norm(dim=1),
        )
    )
    sides = {
        "Equipact": lambda x: ours(x, z=z, batch=batch, edge_index=edge_index)["y"][:, None],
        "PyG": lambda x: theirs(z, x, batch),
    }
    sizes = [sum(p.numel() for p in model.parameters()) for model in (ours, theirs)]
    rows = 6 * (edge_index.shape[1] / 2 * (1 + 50 / WIDTH) + 3 * len(pos))
    title = f"SchNet, {sizes[0]:,} weights against {sizes[1]:,}; {edge_index.shape[1]:,} edges"
    compare(title, sides, pos, [infer, train, train_forces], rows, rounds)


def main():
    keep_freed_memory()
    parser = argparse.ArgumentParser(description=__doc__)
    cases = ["molecules", "atoms", "scaling", "forces", "schnet"]
    parser.add_argument("cases", nargs="+", choices=cases)
    parser.add_argument("--qm9", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # Subnormal numbers would slow the peers, and flatter us.
    z, small, batch = molecules(arguments.qm9)
    for case in arguments.cases:
        if case == "scaling":
            scaling(arguments.rounds)
        elif case == "schnet":
            schnet(z, small, batch, arguments.rounds)
        else:
            pos, edge_index = liquid(3_000) if case == "atoms" else (small, full_graph(batch))
            title = f"EGNN, {case}: {len(pos):,} atoms, {edge_index.shape[1]:,} edges"
            sides = egnn_sides(pos, edge_index, peer=case == "molecules")
            steps = [train_forces] if case == "forces" else [infer, train]
            compare(title, sides, pos, steps, egnn_rows(pos, edge_index), arguments.rounds)


if __name__ == "__main__":
    main()
