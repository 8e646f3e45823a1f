"""An equivariant U-Net against plain ones that are augmented by its group, in equal CPU time.

OMP_NUM_THREADS=1 python benchmarks/segment_compare.py DATA OUT [--seconds N] [--plain-widths N ...]

DATA is as for `equipact train segment`. Each network's step is timed first, which sets its number
of steps. The last weights are tested. Finished runs in OUT are reused.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import numpy as np
from timing import interleaved, keep_freed_memory, print_table

from equipact.train import train
from equipact.train.configs.images import SegmentConfig
from equipact.train.optimizers import build_optimizer
from equipact.train.recipes.segment import Segment


def stepper(settings):
    config = SegmentConfig(**settings)
    data = Segment.prepare(config)
    recipe = Segment(config, data.metadata)
    optimizer = build_optimizer(model := recipe.build_model(), config)

    def step():
        optimizer.zero_grad()
        recipe.loss(model, data.train.batch(np.arange(config.batch_size))).backward()
        optimizer.step()

    return step


def result(folder, **settings):
    if (folder / "metrics.json").exists():
        return json.loads((folder / "metrics.json").read_text())
    return train("segment", folder, overwrite=True, audit=False, progress=False, **settings)


def row(name, runs, classes):
    def mean(pick, digits):
        return f"{np.mean([*map(pick, runs)]):,.{digits}f}"

    dice = [run["test"]["dice"] for run in runs]
    return [
        name,
        *(mean(lambda run, key=key: run[key], 0) for key in ("parameters", "steps", "cpu_seconds")),
        f"{np.mean(dice):.3f} ± {np.std(dice, ddof=len(dice) > 1):.3f}",
        ", ".join(f"{value:.3f}" for value in dice),
        *(mean(lambda run, key=key: run["test"][f"dice/{key}"], 3) for key in classes),
    ]


def main():
    keep_freed_memory()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--plain-widths", type=int, nargs="+")
    options = parser.parse_args()
    shared = {"data": options.data, "batch_size": options.batch_size, "validations": 1}
    facts = Segment.prepare(SegmentConfig(**shared)).metadata
    group, trivial = facts["group"], "C(1)" if len(facts["shape"]) == 3 else "C(1, axis=z)"
    networks = {group: shared} | {
        f"plain, width {width}": shared | {"group": trivial, "augment": group, "width": width}
        for width in options.plain_widths or [facts["width"]]
    }
    costs = interleaved({name: stepper(settings) for name, settings in networks.items()}, 9)
    runs = {name: [] for name in networks}
    for seed in range(options.seeds):
        for number, (name, settings) in enumerate(networks.items()):
            run = partial(result, options.out / f"net{number}-{seed}", seed=seed, **settings)
            runs[name].append(run(steps=round(options.seconds / costs[name])))
    header = ["network", "weights", "steps", "CPU s", "mean Dice", "by seed", *facts["classes"]]
    print_table(header, [row(name, found, facts["classes"]) for name, found in runs.items()])


if __name__ == "__main__":
    main()
