"""Train the runs that `ssl_compare.py` compares. Stop it at any time; it goes on where it was.

python benchmarks/ssl_train.py cifar10_train_a.npz runs/ssl
"""

import argparse
import json
from pathlib import Path

from equipact.train import train

METHODS = ("simclr", "equimod", "star-ss", "star-mmoe")
EQUAL_TIME = "simclr-equal-time"
EXPERTS = {f"star-mmoe-{count}": count for count in (2, 4, 16)}  # star-mmoe itself has 8.


def metrics_of(folder):
    file = folder / "metrics.json"
    return json.loads(file.read_text()) if file.exists() else {"finished": False}


def queue(seeds, sweep_seeds):
    """One seed of everything comes first, so that a part of the queue is already of use."""
    main = [(name, seed) for seed in range(seeds) for name in (*METHODS, EQUAL_TIME)]
    sweep = [(name, seed) for seed in range(sweep_seeds) for name in EXPERTS]
    return sorted(main + sweep, key=lambda run: (run[1] > 0, run[0] not in METHODS))


def settings_of(name, seed, out, epochs):
    if name == EQUAL_TIME:
        simclr, star = (metrics_of(out / f"{method}_{seed}") for method in ("simclr", "star-mmoe"))
        steps = round(simclr["steps"] * star["cpu_seconds"] / simclr["cpu_seconds"])
        return {"method": "simclr", "steps": steps}
    if name in EXPERTS:
        return {"method": "star-mmoe", "experts": EXPERTS[name], "epochs": epochs}
    return {"method": name, "epochs": epochs}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    defaults = {"samples": 10000, "width": 16, "epochs": 20, "seeds": 3, "sweep-seeds": 3}
    defaults["batch-size"] = 128
    for flag, default in defaults.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--only", nargs="+", choices=(*METHODS, *EXPERTS), help="train just these")
    options = parser.parse_args()
    shared = {"data": options.data, "samples": options.samples, "width": options.width}
    shared |= {"batch_size": options.batch_size, "validations": 4, "checkpoint_seconds": 300}
    for name, seed in queue(options.seeds, options.sweep_seeds):
        folder = options.out / f"{name}_{seed}"
        if name in (options.only or [name]) and not metrics_of(folder)["finished"]:
            settings = settings_of(name, seed, options.out, options.epochs)
            train("star", folder, resume=True, seed=seed, **shared, **settings)


if __name__ == "__main__":
    main()
