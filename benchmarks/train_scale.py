"""CPU time and peak memory of `train property` and `predict`, as the data grows tenfold.

    python benchmarks/train_scale.py ethanol.xyz --target energy

The file is repeated to make more frames. Each command runs in its own process, so the figures
include starting Python. Training takes a fixed number of steps, so only the data grows.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def measure(*arguments):
    command = [sys.executable, "-m", "equipact", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {' '.join(command)}")
    return f"{usage.ru_utime + usage.ru_stime:.0f} s, {usage.ru_maxrss / 1024:.0f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("xyz", type=Path)
    parser.add_argument("--target", required=True)
    parser.add_argument("--copies", type=int, nargs="+", default=[1, 10])
    options = parser.parse_args()
    print("| copies | file | train, 50 steps | predict |\n|---|---|---|---|")
    for copies in options.copies:
        with tempfile.TemporaryDirectory() as folder:
            data, run, out = (Path(folder, name) for name in ("data.xyz", "run", "out.csv"))
            data.write_bytes(options.xyz.read_bytes() * copies)
            flags = ["--target", options.target, "--steps", 50, "--validations", 1, "--quiet"]
            trained = measure("train", "property", "--data", data, "--out", run, *flags)
            predicted = measure("predict", run, "--data", data, "--out", out)
            size = data.stat().st_size / 1e6
            print(f"| {copies} | {size:.0f} MB | {trained} | {predicted} |", flush=True)


if __name__ == "__main__":
    main()
