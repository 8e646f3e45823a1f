"""The compiled kernels against e3nn, on 216 silicon atoms; their threads, scaling and cold start.

    python benchmarks/kernel_speed.py {convolution,sevennet,mace,threads,scaling,large,start}...

`sevennet` needs the sevenn package, and `mace` needs mace-torch, which pins an older e3nn.
The last four need `--run`, a run of `equipact train forces` on silicon; a few steps will do.
`large` and `start` leave the allocator as it is, so run them apart from the others.
"""

import argparse
import copy
import resource
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import graph_speed
import numpy as np
import torch
from ase.build import bulk
from timing import interleaved, keep_freed_memory, on_threads, peak_bytes, print_table

import equipact as eq

WIDTHS = ("64x0e+64x1o+64x2e", "72x0e+40x1o+20x2e")
CUTOFF = 5.0


def silicon(cells=3):
    """8 · cells³ atoms of rattled diamond silicon."""
    atoms = bulk("Si", cubic=True).repeat(cells)
    atoms.rattle(0.02, seed=0)
    return atoms


def convolution_sides(irreps, cells=3):
    """Both convolutions, and their operands. Harmonics and results go up to l = 2."""
    from e3nn import o3

    irreps, harmonics = o3.Irreps(irreps), o3.Irreps.spherical_harmonics(2)
    paths = [
        (i, j, (copies, result))
        for i, (copies, source) in enumerate(irreps)
        for j, (_, harmonic) in enumerate(harmonics)
        for result in source * harmonic
        if result.l <= 2
    ]
    product = o3.TensorProduct(
        *(irreps, harmonics, o3.Irreps([result for *_, result in paths])),
        [(i, j, k, "uvu", True) for k, (i, j, _) in enumerate(paths)],
        shared_weights=False,
        internal_weights=False,
    )
    atoms = silicon(cells)
    pos, cell = torch.tensor(atoms.positions), torch.tensor(atoms.cell.array)
    edge_index, _ = eq.nn.periodic_graph(pos, cell, cutoff=CUTOFF)
    sender, receiver = edge_index

    def theirs(h, y, weights):
        messages = product(h.index_select(0, sender), y, weights)
        return messages.new_zeros(len(h), messages.shape[1]).index_add(0, receiver, messages)

    ours = partial(eq.nn.TensorProductConv.from_e3nn(product), edge_index=edge_index)
    shapes = (len(pos), irreps.dim), (len(sender), 9), (len(sender), product.weight_numel)
    operands = [torch.randn(shape, requires_grad=True) for shape in shapes]
    return {"Equipact": ours, "e3nn": theirs}, operands


def forward(side, operands):
    with torch.no_grad():
        side(*operands)


def forces(side, operands):
    torch.autograd.grad(side(*operands).square().sum(), operands)


def training(side, operands):
    """Second derivatives through all three gradients, each of which leads to the positions."""
    gradients = torch.autograd.grad(side(*operands).square().sum(), operands, create_graph=True)
    torch.autograd.grad(gradients, operands, [operand.detach() for operand in operands])


def plain(side, *operands):
    with eq.nn.use_kernels(False):
        return side(*operands)


def convolution(arguments):
    table = []
    for irreps in WIDTHS:
        sides, operands = convolution_sides(irreps)
        sides["plain"] = partial(plain, sides["Equipact"])
        for step in (forward, forces, training):
            runs = {name: partial(step, side, operands) for name, side in sides.items()}
            runs["e3nn"](), runs["e3nn"]()  # TorchScript optimizes on later calls.
            ms = {
                name: 1e3 * seconds for name, seconds in interleaved(runs, arguments.rounds).items()
            }
            ours, theirs = peak_bytes(runs["Equipact"]), peak_bytes(runs["e3nn"])
            times = [f"{ms['Equipact']:.1f}", f"{ms['plain']:.0f}", f"{ms['e3nn']:.0f}"]
            ratios = [
                f"{ms['e3nn'] / ms['Equipact']:.1f}",
                f"{ours / 1e6:.0f}",
                f"{ours / theirs:.1%}",
            ]
            table.append([irreps, step.__name__, *times, *ratios])
    header = ["features", "step", "ms", "plain, ms", "e3nn, ms", "speed-up", "MB", "of e3nn's"]
    print_table(header, table)


def compare_calculators(name, theirs, rounds):
    atoms, ours = silicon(), eq.accelerate(copy.deepcopy(theirs))
    call, start = partial(force_call, atoms=atoms), time.process_time()
    found = call(ours)
    first = time.process_time() - start
    call(theirs)  # TorchScript optimizes on later calls.
    error = f"{np.abs(found - call(theirs)).max():.1e} of {np.abs(found).max():.1e}"
    seconds = interleaved({"ours": partial(call, ours), "theirs": partial(call, theirs)}, rounds)
    times = [f"{1e3 * seconds[side]:.0f}" for side in ("theirs", "ours")]
    ratio = f"{seconds['theirs'] / seconds['ours']:.1f}"
    header = ["model", "e3nn, ms", "accelerated, ms", "speed-up", "force difference, eV/Å"]
    print_table([*header, "first call, s"], [[name, *times, ratio, error, f"{first:.1f}"]])


def sevennet(arguments):
    from sevenn.calculator import SevenNetCalculator

    compare_calculators("SevenNet-0", SevenNetCalculator("7net-0", device="cpu"), arguments.rounds)


def mace_calculator():
    """MACE-MP-0 medium's shape, with random weights, in float32."""
    from mace import modules  # before e3nn 0.4, whose constants it makes loadable
    from mace.calculators import MACECalculator

    from e3nn import o3  # isort: skip

    block, elements = modules.RealAgnosticResidualInteractionBlock, 89
    model = modules.ScaleShiftMACE(
        **{"r_max": 6.0, "num_bessel": 10, "num_polynomial_cutoff": 5, "max_ell": 3},
        **{"interaction_cls": block, "interaction_cls_first": block, "num_interactions": 2},
        **{"hidden_irreps": o3.Irreps("128x0e+128x1o"), "MLP_irreps": o3.Irreps("16x0e")},
        **{"num_elements": elements, "atomic_numbers": list(range(1, elements + 1))},
        **{"atomic_energies": np.zeros(elements), "avg_num_neighbors": 10.0, "correlation": 3},
        **{"gate": torch.nn.functional.silu, "atomic_inter_scale": 1.0, "atomic_inter_shift": 0.0},
    )
    return MACECalculator(models=[model], device="cpu", default_dtype="float32")


def mace(arguments):
    compare_calculators("MACE, medium", mace_calculator(), arguments.rounds)


def force_call(calculator, atoms):
    """Find the neighbors, the energy, the forces and the stress."""
    calculator.reset()
    return calculator.get_forces(atoms)


def threads(arguments):
    runs = {}
    for cells in (3, 5):
        sides, operands = convolution_sides(WIDTHS[0], cells)
        for step in (forward, forces, training):
            name = f"convolution, {8 * cells**3:,} atoms, {step.__name__}"
            runs[name] = partial(step, sides["Equipact"], operands)
        # A control: what a second thread gives when the only work is to read the weights.
        runs[f"torch's sum of those {8 * cells**3:,} atoms' weights"] = operands[2].detach().sum
    _, pos, batch = graph_speed.molecules(arguments.qm9)
    egnn = graph_speed.egnn_sides(pos, eq.nn.full_graph(batch))["Equipact"]
    for step in (graph_speed.infer, graph_speed.train):
        runs[f"EGNN, 96 molecules, {step.__name__}"] = partial(step, egnn, pos)
    calculator = eq.interop.EquipactCalculator(arguments.run)
    for cells in (5, 11):
        runs[f"potential, {8 * cells**3:,} atoms"] = partial(force_call, calculator, silicon(cells))
    table = []
    for name, run in runs.items():
        one, two = on_threads(run, arguments.rounds)
        table.append([name, f"{1e3 * one:.1f}", f"{1e3 * two:.1f}", f"{one / two:.2f}"])
    print_table(["step", "one thread, ms", "two threads, ms", "speed-up"], table)


def scaling(arguments):
    calculator = eq.interop.EquipactCalculator(arguments.run)
    runs = {8 * n**3: partial(force_call, calculator, silicon(n)) for n in (5, 11, 24)}
    seconds = interleaved(runs, arguments.rounds)
    table = [[f"{n:,}", f"{s:.3f}", f"{1e6 * s / n:.1f}"] for n, s in seconds.items()]
    print_table(["atoms", "s", "µs for each atom"], table)


def large(arguments):
    atoms, start = silicon(24), time.process_time()
    force_call(eq.interop.EquipactCalculator(arguments.run), atoms)
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{len(atoms):,} atoms: {seconds:.0f} s, and the process's peak is {peak:.2f} GB\n")


START = """
import sys, time
import torch
times = [time.process_time()]
from ase import Atoms
from equipact.interop import EquipactCalculator
calculator = EquipactCalculator(sys.argv[1])
times.append(time.process_time())
for _ in range(2):
    calculator.reset()
    calculator.get_forces(Atoms("Si2", [[0, 0, 0], [1.3, 1.3, 1.3]], cell=[4, 4, 4], pbc=True))
    times.append(time.process_time())
print(*times)
"""


def start(arguments):
    """CPU seconds of a new process."""
    command = [sys.executable, "-c", START, arguments.run]
    ends = [subprocess.check_output(command).split() for _ in range(arguments.rounds)]
    times = np.median(np.array(ends, dtype=float), axis=0)
    steps = ["importing torch", "other imports, and loading", "first call", "second call"]
    row = [f"{seconds:.2f} s" for seconds in (*np.diff([0, *times]), times[2])]
    print_table([*steps, "to the first forces"], [row])


def main():
    of_run = threads, scaling, large, start
    cases = {f.__name__: f for f in (convolution, sevennet, mace, *of_run)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=list(cases))
    parser.add_argument("--run", help="a run of `equipact train forces` on silicon")
    parser.add_argument("--qm9", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if not arguments.run and any(cases[case] in of_run for case in arguments.cases):
        parser.error("threads, scaling, large and start need --run")
    if not {"large", "start"} & set(arguments.cases):
        keep_freed_memory()
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # Subnormal numbers would slow the peers, and flatter us.
    for case in arguments.cases:
        cases[case](arguments)


if __name__ == "__main__":
    main()
