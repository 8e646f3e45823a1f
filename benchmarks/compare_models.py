"""Train a recipe with several models and seeds, and print a table of one test metric.

    python benchmarks/compare_models.py nbody mse --out runs/compare data=nbody.npz epochs=10

Runs that are already finished in --out are read, not repeated.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import get_args

from equipact.train import train
from equipact.train.recipes import find_config


def result(recipe, folder, **settings):
    stored = folder / "metrics.json"
    if stored.exists():
        return json.loads(stored.read_text())
    return train(recipe, folder, resume=True, progress=False, audit=False, **settings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("metric")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--models", help="by default all that the recipe takes")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_intermixed_args()
    settings = dict(setting.split("=", 1) for setting in options.settings)
    known = find_config(options.recipe).model_fields["model"].annotation
    print(f"| model | parameters | {options.metric}: mean ± s.d. | by seed | CPU s a run |")
    print("|---|---|---|---|---|")
    for model in options.models.split(",") if options.models else get_args(known):
        runs = [
            result(options.recipe, options.out / f"{model}-{n}", model=model, seed=n, **settings)
            for n in range(options.seeds)
        ]
        values = [run["test"][options.metric] for run in runs]
        spread = f" ± {statistics.stdev(values):.4f}" if len(values) > 1 else ""
        print(
            f"| {model} | {runs[0]['parameters']:,} | {statistics.mean(values):.4f}{spread} | "
            f"{', '.join(f'{value:.4f}' for value in values)} | "
            f"{statistics.mean(run['cpu_seconds'] for run in runs):.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
