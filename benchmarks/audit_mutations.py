"""Plant faults in other libraries' networks, and count what the auditor finds.

python benchmarks/audit_mutations.py [--places 2] [--seeds 20] [--seed 0]
"""

import argparse
import random
import warnings
from collections import Counter, defaultdict

import torch
from e3nn import o3
from e3nn.util.test import assert_equivariant
from mutants import DEPTH, FAMILIES, Fault

import equipact as eq


def build(family, seed):
    torch.manual_seed(seed)
    return family.build().eval(), family.example()


def e3nn_objects(family, model, example):
    """Whether e3nn's checker, with its defaults, raises an alarm."""
    ins, outs = (
        [kind if kind == "cartesian_points" else o3.Irreps(kind) for kind in side]
        for side in family.e3nn_types
    )
    try:
        assert_equivariant(model, args_in=list(example.values()), irreps_in=ins, irreps_out=outs)
    except AssertionError:
        return True
    return False


def plant_faults(places, seed):
    rng, counts = random.Random(seed), defaultdict(Counter)
    for name, family in FAMILIES.items():
        for kind, function in family.faults.items():
            for slot in rng.sample(range(DEPTH), places):
                model, example = build(family, rng.randrange(10**6))
                model.slots[slot] = Fault(function)
                report = eq.audit(model, family.contract, example)
                module = report.suspect and report.suspect.module
                count = counts[kind]
                count.update(
                    planted=1,
                    found=int(report.verdict == "broken"),
                    placed=int(module == f"slots.{slot}"),
                )
                # e3nn's checker has no permutations.
                if family.e3nn_types and kind != "index embedding":
                    count.update(expressible=1, e3nn=int(e3nn_objects(family, model, example)))
                if module != f"slots.{slot}":
                    print(f"missed: {kind} in {name} slots.{slot}: {report.verdict}, {module}")
    counts["all"] = sum(counts.values(), Counter())
    print("\n| fault | planted | detected | module right | e3nn's checker |\n|---|---|---|---|---|")
    for kind, c in counts.items():
        peer = f"{c['e3nn']} of {c['expressible']}" if c["expressible"] else "cannot express"
        print(f"| {kind} | {c['planted']} | {c['found']} | {c['placed']} | {peer} |", flush=True)


def count_false_alarms(seeds):
    print("\n| unchanged network | seeds | not `holds` | e3nn's alarms |\n|---|---|---|---|")
    for name, family in FAMILIES.items():
        ours = theirs = 0
        for seed in seeds:
            model, example = build(family, seed)
            ours += eq.audit(model, family.contract, example, seed=seed).verdict != "holds"
            theirs += bool(family.e3nn_types) and e3nn_objects(family, model, example)
        peer = theirs if family.e3nn_types else "cannot express"
        print(f"| {name} | {len(seeds)} | {ours} | {peer} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--places", type=int, default=2, help="slots tried for each fault")
    parser.add_argument("--seeds", type=int, default=20, help="unchanged networks of each family")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    plant_faults(options.places, options.seed)
    count_false_alarms(range(options.seed, options.seed + options.seeds))
