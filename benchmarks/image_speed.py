"""Building, training and inference against e2cnn, and the irrep basis against a plain filter.

python benchmarks/image_speed.py [small] [wrn] [wrn-wide] [irreps] [--threads N]
"""

import argparse
import time
from functools import partial

import torch
from image_peer import Ours, Theirs, small_net, wide_resnet
from timing import interleaved, keep_freed_memory, print_table

import equipact as eq

# name: group, builder, input shape. "wrn" has the plain net's channels, "wrn-wide" its weights.
NETWORKS = {
    "small": (eq.C(4), small_net, (64, 1, 28, 28)),
    "wrn": (eq.D(4), partial(wide_resnet, channels_per_field=8), (16, 3, 32, 32)),
    "wrn-wide": (eq.D(4), partial(wide_resnet, channels_per_field=8**0.5), (4, 3, 32, 32)),
}
IRREPS = "{0}*scalar + {0}*pseudoscalar + {0}*irrep(2) + {0}*irrep(2, parity=-1) + {1}*vector"
LAYERS = [
    *(("D(4)", IRREPS.format(n, 2 * n), 1, (16, 16, 16)) for n in (16, 32, 64)),
    *(("D(4)", f"{n}*regular", 3, (16, 8, 8)) for n in (32, 64, 96)),
    ("C(4)", "96*regular", 3, (16, 8, 8)),
]


def training_step(model, x):
    optimiser = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)

    def step():
        optimiser.zero_grad()
        model(x).square().mean().backward()
        optimiser.step()

    return step


def compare(name, rounds):
    group, build, shape = NETWORKS[name]
    models, seconds = {}, {}
    for kit in (Ours, Theirs):
        start = time.perf_counter()
        models[kit] = build(kit(group))
        seconds[kit] = time.perf_counter() - start
    x = torch.rand(shape)
    measured = {"first build": seconds}
    measured["training step"] = interleaved(
        {k: training_step(m, x) for k, m in models.items()}, rounds
    )
    sides = {(kit, "eval"): model.eval() for kit, model in models.items()}
    sides |= {(kit, "export"): model.export() for kit, model in models.items()}
    with torch.no_grad():
        times = interleaved({key: partial(model, x) for key, model in sides.items()}, rounds)
    for ours, theirs in [("eval", "eval"), ("export", "eval"), ("export", "export")]:
        label = f"inference, {ours} against {theirs}"
        measured[label] = {Ours: times[Ours, ours], Theirs: times[Theirs, theirs]}
    weights = [sum(p.numel() for p in model.parameters()) for model in models.values()]
    print(f"{name}: {group}, input {shape}, {weights[0]:,} weights against {weights[1]:,}")
    print_table(
        ["", "Equipact, ms", "e2cnn, ms", "times faster"],
        [
            [label, f"{1e3 * t[Ours]:.0f}", f"{1e3 * t[Theirs]:.0f}", f"{t[Theirs] / t[Ours]:.2f}"]
            for label, t in measured.items()
        ],
    )


def irrep_gain(group, law, size, shape, rounds):
    conv = eq.nn.GroupConv2d(group, law, law, size, bias=False)
    x = torch.randn(shape[0], conv.in_channels, *shape[1:])
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    grad = torch.randn_like(x)
    sides = {"irreps": lambda: conv(x), "plain": lambda: conv.convolve(x, conv.filter())}
    training = interleaved({k: lambda f=f: f().backward(grad) for k, f in sides.items()}, rounds)
    with torch.no_grad():
        inference = interleaved(sides, rounds)
    gains = (f"{t['plain'] / t['irreps']:.2f}" for t in (training, inference))
    return [group, "regular" if size > 1 else "irreps", f"{size}x{size}", conv.in_channels, *gains]


def main():
    keep_freed_memory()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*NETWORKS, "irreps"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    for part in options.parts:
        if part == "irreps":
            header = ["group", "fields", "kernel", "channels", "training gain", "inference gain"]
            print_table(header, [irrep_gain(*layer, options.rounds) for layer in LAYERS])
        else:
            compare(part, options.rounds)


if __name__ == "__main__":
    main()
