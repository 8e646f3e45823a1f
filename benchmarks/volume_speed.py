"""`GroupConv3d` against `nn.Conv3d` with the same channels, and the time that building takes.

python benchmarks/volume_speed.py [--threads N]
"""

import argparse
import time
from functools import partial

import torch
from timing import interleaved, keep_freed_memory, print_table

import equipact as eq

FACES = "quotient(D(4, axis=z))"
# group, law, (batch, side)
LAYERS = [
    ("Cube(24)", "2*regular", (2, 24)),
    ("Cube(48)", "regular", (2, 24)),
    ("Cube(48)", "2*regular", (2, 16)),
    ("Cube(48)", "4*regular", (2, 8)),
    ("Cube(48)", f"8*{FACES}", (2, 24)),
    ("Cube(48)", f'4*{FACES} + 5*scalar + 3*vector + irreps("2x2e")', (2, 24)),
    ("D(4, axis=z)", "4*regular", (2, 24)),
    ("C(8, axis=z)", "4*regular", (2, 24)),
]
NETWORKS = {
    'UNet("Cube(48)")': partial(eq.models.UNet, "Cube(48)"),
    'GroupResNet("Cube(24)")': partial(eq.models.GroupResNet, "Cube(24)"),
}


def built(build):
    start = time.process_time()
    return build(), f"{time.process_time() - start:.2f}"


def backward(layer, x):
    torch.autograd.grad(layer(x).sum(), [x, *layer.parameters()])


def compare(group, law, shape, rounds):
    ours, seconds = built(partial(eq.nn.GroupConv3d, group, law, law, 3))
    (batch, side), channels = shape, ours.in_channels
    sides = {"ours": ours, "plain": torch.nn.Conv3d(channels, channels, 3, padding=1)}
    x = torch.randn(batch, channels, side, side, side, requires_grad=True)
    training = interleaved({k: partial(backward, m, x) for k, m in sides.items()}, rounds)
    with torch.no_grad():
        inference = interleaved({k: partial(m, x) for k, m in sides.items()}, rounds)
    overheads = [f"{t['ours'] / t['plain'] - 1:+.0%}" for t in (training, inference)]
    return [group, f"`{law}`", channels, f"{batch} x {side}³", seconds, *overheads]


def main():
    keep_freed_memory()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    eq.nn.GroupConv2d("C(1)", "scalar", "scalar", 1)  # so that no build pays for the imports
    header = ["group", "fields", "channels", "input", "first build, s", "training", "inference"]
    print_table(header, [compare(*layer, options.rounds) for layer in LAYERS])
    print_table(["network", "build, s"], [[n, built(build)[1]] for n, build in NETWORKS.items()])


if __name__ == "__main__":
    main()
