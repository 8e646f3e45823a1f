"""Does the EGNN paper's N-body simulator have the symmetry that its models enforce?

python benchmarks/data_check_nbody.py [--data nbody_charged.npz] [--samples 2000]
"""

import argparse
from pathlib import Path

import numpy as np

import equipact as eq
from equipact.dynamics import NBody

LAWS = {"x": "point[atom]", "v": "vector[atom]", "charge": "scalar[atom]"}
CONTRACT = eq.Contract("E(3) * S(atom)", LAWS, "point[atom]")


def check(simulator, data, samples):
    def relabel(batch):
        return simulator.advance(**batch)[0]

    inputs = {name: data[name] for name in LAWS}
    return eq.check_data(CONTRACT, inputs, data["y"], relabel, max_samples=samples)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, help="The published set. By default it is simulated.")
    parser.add_argument("--samples", type=int, default=2000)
    options = parser.parse_args()
    published, clean = NBody.published(), NBody()
    data = np.load(options.data) if options.data else published.sample(options.samples)
    print("The published simulator\n", check(published, data, options.samples), sep="\n")
    data = clean.sample(options.samples)
    print("\nThe clean simulator\n", check(clean, data, options.samples), sep="\n")


if __name__ == "__main__":
    main()
