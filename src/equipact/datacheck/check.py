"""Does the task have the symmetry?"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from equipact.contracts import Contract
from equipact.contracts.leaves import flatten
from equipact.datacheck.relabel.direct import DirectTest
from equipact.datacheck.relabel.labeller import Relabeller, is_calculator
from equipact.datacheck.report.results import (
    MIRROR,
    ROTATION,
    DataReport,
    FactorVerdict,
    LawResults,
)
from equipact.datacheck.samples.columns import checked, is_known
from equipact.datacheck.samples.dataset import Samples
from equipact.datacheck.samples.linear_form import in_linear_form
from equipact.datacheck.samples.selection import independent_sample, read_groups
from equipact.datacheck.stored.confusion import confusions
from equipact.datacheck.stored.stored_labels import StoredLabelTest
from equipact.datacheck.subgroups import (
    candidates,
    has_oblique_axis,
    is_slight,
    text_of,
)
from equipact.errors import ContractError, InputError
from equipact.groups import Group, Lorentz
from equipact.laws import fixed, ignore, scalar

MIN_SAMPLES = 20  # Five blocks of four give 1,024 permutations, enough for p = 0.001.
_MIN_LEVEL, _MAX_LEVEL = 1e-3, 0.25  # Lower needs too many draws, and higher means little.
# Default sample counts, which keep a check to seconds.
_MAX_STORED = 10_000
_MAX_RELABELLED = 2_000
_MAX_MATCHED = 200
_MAX_CALCULATED = 20
_MAX_FOR_SUBGROUPS = 256
_WORST_OVERLAP_FIRST = ("none", "tied", "partial", "full", "unknown")


def check_data(
    contract: Contract,
    inputs: Any,
    targets: Any,
    relabel: Any = None,
    *,
    groups: Any = None,
    level: float = 0.05,
    tolerance: float = 1e-4,
    max_samples: int | None = None,
    seed: int = 0,
    explain: bool = True,
) -> DataReport:
    """Ask whether the labels obey `y(g·x) = g·y(x)`, and apart from that how the data are posed.

    The contract describes one sample. `inputs` and `targets` are nested like its laws and hold
    the samples on axis 0, or in lists where their sizes differ; a list of `ase.Atoms` or of dicts
    will do too. `groups` names each sample's trajectory or molecule, if samples share those.

    `relabel` maps a batch of inputs to targets, or is an ASE calculator. With it the law is tested
    directly, and changes below `tolerance` times the labels' spread are ignored. Without it the
    test is statistical, at `level`. At most `max_samples` are drawn: by default 10,000, or 2,000
    for `relabel`, 200 if its outputs are unordered, and 20 for a calculator. `explain=False` skips
    all but the three answers.

    >>> x = np.random.default_rng(0).normal(size=(500, 4, 3))
    >>> contract = Contract("SO(3)", "vector[atom]", "scalar")
    >>> report = check_data(contract, x, x[..., 2].mean(1))
    >>> report.law, report.posed, report.subgroup
    ('violated', False, 'SO(2, axis=z)')
    """
    if not (_MIN_LEVEL <= level <= _MAX_LEVEL and 0 < tolerance < 1):
        raise InputError(
            f"level must be from {_MIN_LEVEL} to {_MAX_LEVEL}, and tolerance between 0 and 1; "
            f"got {level} and {tolerance}."
        )
    everything = Samples.read(contract, inputs, targets)
    least = MIN_SAMPLES if relabel is None else 2
    if min(len(everything), max_samples or least) < least or max_samples == 0:
        raise InputError(
            f"Too few samples: got {min(len(everything), max_samples or len(everything))}, and "
            f"the check needs at least {least}. Without relabel it needs hundreds to say much."
        )
    # A stream of its own, since the data were often drawn from this very seed.
    rng = np.random.default_rng(seed).spawn(1)[0]
    stored, notes = independent_sample(
        everything,
        read_groups(groups, len(everything)),
        (max_samples if relabel is None else None) or _MAX_STORED,
        rng,
    )
    samples = stored
    if relabel is not None:
        most = _MAX_MATCHED if contract.unordered else _MAX_RELABELLED
        most = max_samples or (_MAX_CALCULATED if is_calculator(relabel) else most)
        samples, notes = everything.take(np.sort(rng.permutation(len(everything))[:most])), []
    if len(samples) < len(everything):
        notes.append(f"{len(samples):,} of {len(everything):,} samples were used, drawn at random.")
    if len(everything.targets) < sum(law != ignore for law in flatten(contract.outputs).values()):
        names = ", ".join(column.name for column in everything.targets)
        notes.append(f"Of the contract's outputs, the data hold only {names}.")
    check = _Check(contract, relabel, level, tolerance, rng)
    observation = check.observe(stored)
    results = check.law(samples, observation, explain=explain)
    poses = () if observation is None else observation.poses
    posed = any(posing.posed for posing in poses)
    overlaps = [posing.overlap for posing in poses] or ["unknown"]
    violated = results.law == "violated"
    return DataReport(
        law=results.law,
        posed=posed,
        overlap=min(overlaps, key=_WORST_OVERLAP_FIRST.index),
        group=str(contract.group),
        method="stored labels" if relabel is None else "relabel",
        samples=len(everything),
        used=results.used,
        level=level,
        seed=seed,
        findings=results.findings,
        poses=poses,
        affected=results.affected,
        floors=results.floors,
        subgroup=check.subgroup(samples, results) if explain and violated else None,
        worst=results.worst,
        confusions=confusions(observation) if explain and observation and posed else (),
        assumptions=(*results.assumptions, *notes),
    )


@dataclass(frozen=True)
class _Check:
    contract: Contract
    relabel: Any
    level: float
    tolerance: float
    rng: np.random.Generator

    def observe(self, samples: Samples) -> StoredLabelTest | None:
        if _obstacle(samples := in_linear_form(samples)):
            return None
        with torch.no_grad():
            return StoredLabelTest(samples, self.level, self.rng)

    def law(
        self, samples: Samples, observation: StoredLabelTest | None, *, explain: bool
    ) -> LawResults:
        if all(column.law in (fixed, scalar) for column in samples.inputs):
            reason = "the contract moves no input"
            return LawResults(
                (FactorVerdict(str(samples.group), "undetermined", reason),), len(samples)
            )
        if self.relabel is not None:
            relabeller = Relabeller(self.relabel, self.contract, samples)
            test = DirectTest(relabeller, self.level, self.tolerance, self.rng)
            results = test.law(explain=explain)
        elif observation is not None:
            with torch.no_grad():
                results = observation.law(explain=explain)
        else:
            reason = _obstacle(in_linear_form(samples))
            finding = FactorVerdict(str(samples.group), "undetermined", reason)
            return LawResults((finding,), len(samples))
        return replace(results, findings=(*results.findings, *_untested(samples, results)))

    def subgroup(self, samples: Samples, results: LawResults) -> str | None:
        # Stricter about failing a candidate, since several are tried.
        check = replace(self, level=max(_MIN_LEVEL, self.level / 5))
        if self.relabel is not None:
            known = np.isin(samples.numbers, [witness.sample for witness in results.worst])
            samples = samples.take(np.argsort(~known, kind="stable")[:_MAX_FOR_SUBGROUPS])
        for group in candidates(samples.group, results):
            if smaller := _restricted(samples, group):
                observation = check.observe(smaller) if self.relabel is None else None
                is_estimate = has_oblique_axis(group)
                found = check.law(smaller, observation, explain=is_estimate)
                # A sensitive test also finds the error of an estimated axis.
                if found.law == "consistent" or (is_estimate and is_slight(found, results)):
                    return text_of(group)
        return None


def _restricted(samples: Samples, group: Group) -> Samples | None:
    """Return the samples under a subgroup, unless a law such as `regular` needs the whole group."""
    try:
        for column in (*samples.inputs, *samples.targets):
            column.law.check_group(group)
            checked(column, group)
    except ContractError:
        return None
    return replace(samples, group=group)


def _obstacle(samples: Samples) -> str:
    """Say why stored samples cannot be split into shapes and poses, if they cannot."""
    if len(samples) < MIN_SAMPLES:
        return f"only {len(samples)} distinct, independent samples"
    if any(not is_known(c.law) for c in (*samples.inputs, *samples.targets)):
        return "a custom law can be tested only with relabel"
    if any(column.law.traits.mask for column in (*samples.inputs, *samples.targets)):
        return "a mask of several axes can be tested only with relabel"
    if samples.group.linear is not None and samples.sampler is None:
        return "the group has no uniform poses, and can be tested only with relabel"
    return ""


def _untested(samples: Samples, results: LawResults) -> list[FactorVerdict]:
    """Name every part of the group that no test reached."""
    tested = {finding.factor for finding in results.findings}
    others = [str(f.label) for f in samples.group.factors if f.kind != "linear"]
    reasons = {"shift": "it needs images and relabel"}
    findings = [
        FactorVerdict(name, "not tested", reasons.get(name, "factored out"))
        for name in others
        if name not in tested
    ]
    sampler = samples.sampler
    if samples.group.linear == Lorentz:
        reason = "boosts have no uniform distribution, and can be tested only with relabel"
        findings += [FactorVerdict("boost", "undetermined", reason)] * ("boost" not in tested)
    elif sampler is not None and sampler.partial:
        reason = "they move pixels off their grid, or change the image's shape"
        findings.append(FactorVerdict("other angles", "undetermined", reason))
    elif sampler is not None and not tested & {ROTATION, MIRROR}:
        findings.append(
            FactorVerdict(str(samples.group.linear), "undetermined", "it moves no input")
        )
    return findings
