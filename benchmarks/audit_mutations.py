"""Plant faults in other libraries' networks, and count what the auditor finds.

python benchmarks/audit_mutations.py [float32 | bfloat16 | simulated] [--faults 3] [--seed 0]
"""

import argparse
import copy
import random
import sys
import warnings
from collections import Counter
from contextlib import nullcontext, suppress
from itertools import islice, product
from pathlib import Path

import line_mutants
import numpy as np
import torch
from e3nn import o3
from e3nn.util.test import assert_equivariant
from mutants import DEPTH, FAMILIES, POTENTIALS, Fault, Sound
from torch.utils._pytree import tree_leaves

import equipact as eq
from equipact.auditor.runner.inputs import Inputs

PLAIN_FAULT = 1e-3  # a relative error far above float32's rounding
SETTINGS = {"float32": "cpu", "bfloat16": torch.bfloat16, "simulated": "sim"}


class Subject:
    """A network in float32 on the CPU, and its twin in the setting under test."""

    def __init__(self, family, setting, seed):
        self.family, self.setting, target = family, setting, SETTINGS[setting]
        self.plain, self.model = (self._built(seed) for _ in range(2))
        self.model.to(target)
        self.example = family.example()
        self.converted = {
            name: x.to(target) if x.is_floating_point() or isinstance(target, str) else x
            for name, x in self.example.items()
        }

    def _built(self, seed):
        torch.manual_seed(seed)
        # e2cnn caches its bases, and `to` would convert them for every later network.
        return copy.deepcopy(self.family.build()).eval()

    def audit(self):
        return eq.audit(self.model, self.family.contract, self.converted, trials=options.trials)

    def score(self, path, title):
        report = self.audit()
        suspect = report.suspect
        placed = suspect is not None and f"{suspect.module}.".startswith(f"{path}.")
        found = suspect and f"{suspect.op} in {suspect.module}:{suspect.line}"
        print(f"{title} in {path}: {report.verdict}, {found}" + "   MISSED" * (not placed))
        return Counter(planted=1, found=int(report.verdict == "broken"), placed=int(placed))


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


def in_slots(subject, rng):
    family = subject.family
    for kind in rng.sample(list(family.faults), min(options.faults, len(family.faults))):
        slot, fault, peer = rng.randrange(DEPTH), Fault(family.faults[kind]), Counter()
        # e3nn's checker has no permutations.
        if family.e3nn_types and kind != "index embedding" and subject.setting == "float32":
            subject.plain.slots[slot] = fault
            alarm = e3nn_objects(family, subject.plain, subject.example)
            peer.update(expressible=1, e3nn=int(alarm))
        subject.model.slots[slot] = fault.to(SETTINGS[subject.setting])
        yield subject.score(f"slots.{slot}", kind) + peer
        subject.model.slots[slot] = subject.plain.slots[slot] = Sound()


def in_lines(subject, rng):
    def is_fault(mutant):
        with line_mutants.planted(subject.plain, *mutant):
            return breaks_symmetry(subject.family, subject.plain, subject.example)

    mutants = list(product(line_mutants.sites(subject.plain), line_mutants.EDITS))
    rng.shuffle(mutants)
    for site, edit in islice(filter(is_fault, mutants), options.faults):
        with line_mutants.planted(subject.model, site, edit):
            yield subject.score(site.path, f"{edit} at line {site.line}")


def measure(setting):
    rng = random.Random(f"{setting} {options.seed}")
    counts, unchanged = {"slots": Counter(), "lines": Counter(), "backward": Counter()}, Counter()
    for families, places in (
        (FAMILIES, {"slots": in_slots, "lines": in_lines}),
        (POTENTIALS, {"backward": in_slots}),
    ):
        for name, family in families.items():
            subject = Subject(family, setting, rng.randrange(10**6))
            unchanged[verdict := subject.audit().verdict] += 1
            print(f"{name}, {setting}, unchanged: {verdict}")
            for place, plant in places.items():
                counts[place] += sum(plant(subject, rng), Counter())
    print("\n| place | planted | detected | module right | e3nn's checker |\n|---|---|---|---|---|")
    for place, c in counts.items():
        peer = f"{c['e3nn']} of {c['expressible']}" if c["expressible"] else ""
        print(f"| {place} | {c['planted']} | {c['found']} | {c['placed']} | {peer} |")
    print(f"{setting}, unchanged networks: {dict(unchanged)}\n", flush=True)


def simulated_arithmetic():
    """The device must be registered before the first backward pass, so it runs alone."""
    sys.path.append(str(Path(__file__).parents[1]))
    from tests.device import simulator

    torch.set_float32_matmul_precision("high")
    return simulator.arithmetic("tf32", "atomics")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setting", nargs="?", default="float32", choices=list(SETTINGS))
    parser.add_argument("--faults", type=int, default=3, help="for each network and kind of place")
    parser.add_argument("--trials", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with simulated_arithmetic() if options.setting == "simulated" else nullcontext():
        measure(options.setting)
