"""How often the first suspect is the module that holds the fault.

python benchmarks/audit_suspects.py [--set first second] [--seed 0] [WORD ...]
"""

import argparse
import warnings
from collections import Counter

import torch
from faulty_models import FIRST
from more_faulty_models import SECOND

import equipact as eq

SETS = {"first": FIRST, "second": SECOND}


def audit(network, path, fault, seed):
    torch.manual_seed(seed)
    model, example = network.make(path, fault)
    return eq.audit(model, network.contract, example, seed=seed)


def count(cases, seed):
    counts = Counter()
    for name, (network, path, fault) in cases.items():
        report = audit(network, path, fault, seed)
        module = report.suspect and report.suspect.module
        right = module is not None and f"{module}.".startswith(f"{path}.")
        counts.update(cases=1, detected=report.verdict != "holds", right=right)
        found = f"{report.suspect.op} in {module!r}" if report.suspect else "no suspect"
        found += "".join(note for note in report.notes if "stopped early" in note)
        print(f"{name}: {report.cause}, {found}" + f"   MISSED {path!r}" * (not right), flush=True)
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only cases with one of these in their name")
    parser.add_argument("--set", nargs="+", default=list(SETS), choices=list(SETS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sound", action="store_true", help="also audit the unchanged networks")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for title in options.set:
        words = options.words or [""]
        cases = {name: c for name, c in SETS[title].items() if any(w in name for w in words)}
        print(f"{title}: {dict(count(cases, options.seed))}")
        if options.sound:
            networks = {id(network): network for network, _, _ in cases.values()}.values()
            verdicts = Counter(audit(n, None, None, options.seed).verdict for n in networks)
            print(f"{title}, unchanged: {dict(verdicts)}")
