"""Plant faults in other libraries' networks, and count what the auditor finds.

python benchmarks/audit_mutations.py [--setting float32|bfloat16|simulated] [--seed 0]
"""

import argparse
import copy
import random
import sys
import warnings
from collections import Counter, defaultdict
from contextlib import nullcontext, suppress
from pathlib import Path

import line_mutants
import numpy as np
import torch
from e3nn import o3
from e3nn.util.test import assert_equivariant
from mutants import DEPTH, FAMILIES, POTENTIALS, Fault
from torch.utils._pytree import tree_leaves

import equipact as eq
from equipact.auditor.runner.inputs import Inputs

PLAIN_FAULT = 1e-3  # a relative error far above float32's rounding
MAX_DRAWS = 400


def build(family, seed):
    torch.manual_seed(seed)
    return family.build().eval(), family.example()


def audit(family, model, example, seed=0):
    """In the setting of the command line. Networks are built in float32 on the CPU."""
    target = {"bfloat16": torch.bfloat16, "simulated": "sim"}.get(options.setting, "cpu")
    example = {
        name: x if options.setting == "bfloat16" and not x.is_floating_point() else x.to(target)
        for name, x in example.items()
    }
    return eq.audit(model.to(target), family.contract, example, seed=seed)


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


def breaks_symmetry(family, model, example):
    """By direct calls. Most edits of a line change only invariants, or make the layer raise."""
    contract, rng = family.contract, np.random.default_rng(0)
    probes = contract.group.probes(rng, Inputs.read(contract, example).domain(), 1)
    elements = {probe.factor: probe.element for probe in probes if probe.factor.kind != "combined"}
    with suppress(Exception), torch.no_grad():
        outputs = model(**copy.deepcopy(example))
        for g in elements.values():
            found = tree_leaves(model(**contract.act_on_inputs(g, copy.deepcopy(example))))
            expected = tree_leaves(contract.act_on_outputs(g, outputs))
            for a, b in zip(found, expected, strict=True):
                if (a - b).norm() > PLAIN_FAULT * b.norm():
                    return True
    return False


def score(report, path, title, line=None):
    suspect = report.suspect
    placed = suspect is not None and f"{suspect.module}.".startswith(f"{path}.")
    if not placed:
        found = suspect and f"{suspect.op} in {suspect.module}:{suspect.line}"
        print(*(note for note in report.notes if "stopped early" in note), end="")
        print(f"missed: {title} at {path}:{line}: {report.verdict}, {found}", flush=True)
    return Counter(planted=1, found=int(report.verdict == "broken"), placed=int(placed))


def in_slots(families, rng):
    for name, family in families.items():
        for kind, function in family.faults.items():
            for slot in rng.sample(range(DEPTH), options.places):
                model, example = build(family, rng.randrange(10**6))
                model.slots[slot] = Fault(function)
                peer = Counter()
                # e3nn's checker has no permutations.
                if family.e3nn_types and kind != "index embedding" and options.setting == "float32":
                    peer.update(expressible=1, e3nn=int(e3nn_objects(family, model, example)))
                report = audit(family, model, example)
                yield score(report, f"slots.{slot}", f"{kind} in {name}") + peer


def in_lines(families, rng):
    for name, family in families.items():
        model, example = build(family, seed := rng.randrange(10**6))
        sites, planted = list(line_mutants.sites(model)), 0
        pairs = [(site, edit) for site in sites for edit in line_mutants.EDITS]
        for site, edit in rng.sample(pairs, min(MAX_DRAWS, len(pairs))):
            line_mutants.plant(model, site, edit)
            if planted < options.lines and breaks_symmetry(family, model, example):
                planted += 1
                line_mutants.plant(mutant := build(family, seed)[0], site, edit)
                report = audit(family, mutant, example)
                yield score(report, site.path, f"{edit} in {name}", site.line)
            delattr(model.get_submodule(site.path), site.method)
            if planted == options.lines:
                break


def plant_faults():
    counts = defaultdict(Counter)
    for place, plant, families in (
        ("slots", in_slots, FAMILIES),
        ("lines", in_lines, FAMILIES),
        ("backward", in_slots, POTENTIALS),
    ):
        if place in options.only:
            chosen = {name: f for name, f in families.items() if name in options.families}
            counts[place] = sum(plant(chosen, random.Random(options.seed)), Counter())
    print("\n| place | planted | detected | module right | e3nn's checker |\n|---|---|---|---|---|")
    for place, c in counts.items():
        peer = f"{c['e3nn']} of {c['expressible']}" if c["expressible"] else ""
        print(f"| {place} | {c['planted']} | {c['found']} | {c['placed']} | {peer} |", flush=True)


def count_false_alarms():
    print("\n| unchanged network | verdicts |\n|---|---|")
    potentials = {f"{name} with forces": family for name, family in POTENTIALS.items()}
    for name, family in (FAMILIES | potentials).items():
        seeds = range(options.seed, options.seed + options.seeds)
        verdicts = Counter(audit(family, *build(family, seed), seed).verdict for seed in seeds)
        print(f"| {name} | {dict(verdicts)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--setting", default="float32", choices=["float32", "bfloat16", "simulated"]
    )
    parser.add_argument("--only", nargs="+", default=["slots", "lines", "backward"])
    parser.add_argument("--families", nargs="+", default=list(FAMILIES))
    parser.add_argument("--places", type=int, default=1, help="slots tried for each fault")
    parser.add_argument("--lines", type=int, default=10, help="edited lines in each family")
    parser.add_argument("--seeds", type=int, default=3, help="unchanged networks of each family")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    arithmetic = nullcontext()
    if options.setting == "simulated":
        sys.path.append(str(Path(__file__).parents[1]))
        from tests.device import simulator

        torch.set_float32_matmul_precision("high")
        arithmetic = simulator.arithmetic("tf32", "atomics")
    with arithmetic:
        plant_faults()
        count_false_alarms()
