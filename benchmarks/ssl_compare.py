"""Evaluate the finished runs of `ssl_train.py`, and print the comparison. Scores are kept.

python benchmarks/ssl_compare.py images/ runs/ssl

The folder holds cifar10_train_a, cifar10_train_b, cifar10_test, cifar100_train, cifar100_test,
flowers5_train and flowers5_test, as npz files. `--quick` leaves out CIFAR-100, Flowers and few-shot
for the runs that have no scores yet.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy import stats
from ssl_train import EQUAL_TIME, METHODS, metrics_of
from timing import print_table

from equipact import ssl
from equipact.data import read_images
from equipact.ssl.evaluation.datasets import read_task
from equipact.train import open_run

TASKS = {
    "cifar10": ("train_a", "train_b", "test"),
    "cifar100": ("train", "test"),
    "flowers5": ("train", "test"),
}
PROBE = {"cifar10": ("transfer.cifar10.percent", 1)}
TRANSFER = {
    "cifar100": ("transfer.cifar100.percent", 1),
    "flowers5": ("transfer.flowers5.percent", 1),
    "mean of 3": ("transfer_mean", 1),
    "1-shot": ("few_shot.cifar100.1.percent", 1),
    "5-shot": ("few_shot.cifar100.5.percent", 1),
}
EQUIVARIANCE = {
    "raw R": ("equivariance.r", 3),
    "centred R": ("equivariance.r_centred", 3),
    "R control": ("equivariance.r_centred_control", 3),
    "P": ("equivariance.p", 3),
}
REDUNDANCY = {
    "between experts": ("specialisation.between_experts.mean", 3),
    "its null": ("specialisation.between_experts.null", 3),
    "between embeddings": ("specialisation.between_embeddings.mean", 3),
    "router distance": ("specialisation.router_distance", 2),
}
SUMMARY = PROBE | {key: EQUIVARIANCE[key] for key in ("centred R", "P")}
DIFFERENCES = [
    *((name, "untrained") for name in METHODS),
    *((name, "simclr") for name in METHODS[1:]),
    *(("star-mmoe", other) for other in (EQUAL_TIME, "equimod", "star-ss")),
]


def evaluate_new_runs(data, runs, quick):
    def task(name, parts):
        return read_task(",".join(str(data / f"{name}_{part}.npz") for part in parts))[1]

    sets = {
        "images": read_images(data / "cifar10_test.npz"),
        "transfer": {name: task(name, parts) for name, parts in TASKS.items()},
        "few_shot": {"cifar100": read_images(data / "cifar100_train.npz")},
    }
    if quick:
        sets = {"images": sets["images"], "transfer": {"cifar10": sets["transfer"]["cifar10"]}}
    for folder in sorted(runs.glob("*_[0-9]")):
        if not metrics_of(folder)["finished"]:
            continue
        run = open_run(folder)
        models = {folder.name: run.load_model}
        if folder.name.startswith("star-mmoe_"):
            models[f"untrained_{run.config.seed}"] = run.new_model
        for name, load in models.items():
            if not (file := runs / "scores" / f"{name}.json").exists():
                ssl.evaluate(load(), seed=run.config.seed, **sets).save(file)


def read_scores(runs):
    """Return {name: {seed: scores}}."""
    scores = defaultdict(dict)
    for file in sorted(runs.glob("scores/*.json")):
        name, _, seed = file.stem.rpartition("_")
        own = json.loads(file.read_text())["encoders"]["encoder"]
        scores[name][seed] = {"cpu_seconds": 0} | metrics_of(runs / file.stem) | own
    return scores


def pick(scores, path):
    for key in path.split("."):
        scores = scores[key]
    return scores


def with_interval(values, digits, sign=""):
    """The mean over seeds, and Student's 95% interval."""
    text = f"{np.mean(values):{sign}.{digits}f}"
    if len(values) < 2:
        return text
    return f"{text} ± {stats.t.ppf(0.975, len(values) - 1) * stats.sem(values):.{digits}f}"


def print_means(scores, names, columns):
    rows = [
        [name, len(runs)]
        + [with_interval([pick(run, path) for run in runs], n) for path, n in columns.values()]
        for name in names
        if (runs := list(scores[name].values()))
    ]
    print_table(["", "seeds", *columns], rows)


def print_differences(scores, pairs, columns):
    rows = []
    for name, other in pairs:
        runs = [(run, scores[other][s]) for s, run in scores[name].items() if s in scores[other]]
        if runs:
            cells = [
                with_interval([pick(a, path) - pick(b, path) for a, b in runs], digits, "+")
                for path, digits in columns.values()
            ]
            rows.append([f"{name} less {other}", len(runs), *cells])
    print_table(["paired by seed", "seeds", *columns], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    evaluate_new_runs(options.data, options.runs, options.quick)
    scores, names = read_scores(options.runs), ["untrained", "simclr", EQUAL_TIME, *METHODS[1:]]
    print_means(scores, names, PROBE | EQUIVARIANCE | {"CPU seconds": ("cpu_seconds", 0)})
    print_differences(scores, DIFFERENCES, SUMMARY)
    full = {n: {s: run for s, run in scores[n].items() if run["few_shot"]} for n in names}
    print_means(full, names, TRANSFER)
    print_differences(defaultdict(dict, full), DIFFERENCES, TRANSFER)
    print_means(scores, ["untrained", *METHODS[1:]], REDUNDANCY)
    sweep = ["star-mmoe-2", "star-mmoe-4", "star-mmoe", "star-mmoe-16"]
    print_means(scores, sweep, REDUNDANCY | SUMMARY)


if __name__ == "__main__":
    main()
