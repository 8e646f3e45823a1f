"""Energy and forces are continuous as atoms move, through the cutoff too."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from equipact.auditor.claims.judging import Mismatch, conclude, is_beyond_tolerance
from equipact.auditor.claims.jumps import PathScan, across
from equipact.auditor.claims.pairs import FARTHEST, Pair, apart, new_pairs, pair_name
from equipact.auditor.claims.potential import VACUUM, Outcome, PotentialUnderTest, Values
from equipact.auditor.claims.structures import Structure, random_displacement, random_strain
from equipact.auditor.report.records import Scan
from equipact.contracts.claims import CLAIMS
from equipact.errors import ModelError
from equipact.groups.element import Array

(CONTINUOUS,) = CLAIMS["smooth"]
_REMEDY = (
    "Dynamics gains or loses energy there. Take every term and its slope to zero "
    "with an envelope before its cutoff, and keep every neighbor within it."
)
_CLOSEST = 0.7  # Å, or bonds if that is less. Closer pairs are left to the claim `repulsive`
_TYPICAL = 1.8  # Å: few species meet a steep wall here, and every cutoff is longer
_ROOT_STEP = 0.045  # of the distance's square root: 0.1 Å at 1.2 Å, and 0.2 Å at 5 Å
_REACH_PRECISION = 2e-3  # Å
_CLUSTER, _CELL, _LARGE_CLUSTER = 5, 16, 32  # atoms
_PULL_POINTS, _SHAKE_POINTS, _LONGEST_PULL = 24, 16, 5.0
_SHAKE, _SHAKE_STRAIN = 0.25, 0.1  # in lengths each way; the strain that goes with one length
_PAIR_CALLS, _OTHER_CALLS = 12, 6  # for closer looks at intervals that turn out smooth

Describe = Callable[[float, list[Mismatch]], list[Mismatch]]


@dataclass
class _Findings:
    potential: PotentialUnderTest
    mismatches: list[Mismatch] = field(default_factory=list)
    plots: list[Scan] = field(default_factory=list)

    @property
    def is_broken(self) -> bool:
        return any(is_beyond_tolerance(self.potential, found) for found in self.mismatches)

    def search(
        self, scan: PathScan, grid: Array, calls: int, title: str, axis: str, describe: Describe
    ) -> None:
        """It ends at the first jump that no tolerance accepts."""
        marks = []
        self.mismatches += scan.no_jump()
        for place, found in scan.jumps(grid, calls):
            self.mismatches += [replace(jump, remedy=_REMEDY) for jump in describe(place, found)]
            marks.append(place)
            if self.is_broken:
                break
        self.plots.append(scan.plot(title, axis, marks, grid[-1]))


def check(potential: PotentialUnderTest) -> Iterator[Outcome]:
    potential.require_three_dimensions()
    potential.require_repeatable()
    pairs, left_out = new_pairs(potential, "smooth")
    yield from left_out
    findings, passed = _Findings(potential), ""
    if pairs:
        reach = _scan_pairs(findings, pairs)
        passed = f"Pairs interact up to {reach:.2f} Å." if reach < FARTHEST else ""
        if not findings.is_broken and len(potential.example.cluster(_CLUSTER)) > 2:
            _pull_one_atom(findings, reach)
    if not findings.is_broken and len(potential.reference) > 1:
        try:
            _shake(
                findings,
                potential.smaller(_CELL if potential.example.pbc.any() else _LARGE_CLUSTER),
            )
        except ModelError:  # it may need a cell as large as the example's
            _shake(findings, potential.reference)
    if findings.mismatches:
        claim = conclude(potential, CONTINUOUS, findings.mismatches, passed)
        yield replace(claim, scans=tuple(findings.plots))


def residuals(potential: PotentialUnderTest, sides: Sequence[Structure]) -> Values:
    return across(potential, sides)


def _scan_pairs(findings: _Findings, pairs: list[Pair]) -> float:
    """All pairs at once, from close to beyond their reach, which is returned."""
    potential = findings.potential
    closest = _CLOSEST * min(potential.bond, 1.0)
    typical = apart(potential, pairs, max(0.85 * potential.bond, min(_TYPICAL, 2 * potential.bond)))
    scan = PathScan(potential, lambda distance: apart(potential, pairs, distance), typical)
    reach = _reach(scan, closest)
    beyond = min(reach**0.5 + 3 * _ROOT_STEP, FARTHEST**0.5)
    grid = np.arange(closest**0.5, beyond, _ROOT_STEP) ** 2

    def describe(distance: float, jumps: list[Mismatch]) -> list[Mismatch]:
        """Of the one pair that shows most of the jump alone, if there is one."""
        sides = [float(np.ptp(side.positions[:2, 0])) for side in jumps[0].structures]
        shares = np.abs(np.subtract(*map(potential.forces, jumps[0].structures)))
        likely = np.argsort(-shares.reshape(len(pairs), -1).max(1), kind="stable")
        for pair in (pairs[place] for place in likely):
            alone = [apart(potential, [pair], side) for side in sides]
            found, test = across(potential, alone), f"{pair_name(potential, pair)} passing"
            own = [
                replace(
                    jump,
                    residual=found[jump.output],
                    structures=alone,
                    test=f"{test} {distance:.4f} Å",
                )
                for jump in jumps
            ]
            if own[0].fails and own[0].largest > jumps[0].largest / (2 * len(pairs)):
                return own
        return [replace(jump, test=f"far pairs passing {distance:.4f} Å") for jump in jumps]

    names = ", ".join(pair_name(potential, pair) for pair in pairs)
    title = f"Lone pairs, summed: {names}" if len(pairs) > 1 else f"A lone {names} pair"
    findings.search(scan, grid, _PAIR_CALLS, title, "distance (Å)", describe)
    return reach


def _reach(scan: PathScan, closest: float) -> float:
    """The distance beyond which nothing changes at all. Its samples help to find a jump there."""
    far, near, end = scan.sample(FARTHEST), closest, FARTHEST - 1
    if (scan.sample(end) != far).any():
        return FARTHEST
    while end - near > _REACH_PRECISION:
        middle = (near + end) / 2
        near, end = (middle, end) if (scan.sample(middle) != far).any() else (near, middle)
    return end


def _pull_one_atom(findings: _Findings, reach: float) -> None:
    """Out of a cluster, through the cutoffs of terms that need three atoms or more."""
    potential = findings.potential
    cluster = potential.reference.cluster(_CLUSTER)
    offsets = cluster.positions - cluster.positions.mean(0)
    atom = int(np.linalg.norm(offsets, axis=1).argmax())
    shift = np.eye(len(cluster))[:, atom, None] * offsets / np.linalg.norm(offsets[atom])
    far = float(np.clip(reach - potential.bond / 2, 1, _LONGEST_PULL))
    cluster = cluster.displaced(far * (-shift[atom]).clip(0))
    cluster = cluster.in_box(cluster.positions.max(0) + far + VACUUM)
    scan = PathScan(potential, lambda place: cluster.displaced(place * shift), cluster)
    grid = np.linspace(-_SHAKE * potential.length, far, _PULL_POINTS)
    title = f"One atom pulled out of a cluster of {len(cluster)}"
    findings.search(
        scan, grid, _OTHER_CALLS, title, "displacement (Å)", _naming_distances(potential, title)
    )


def _shake(findings: _Findings, start: Structure) -> None:
    """All atoms move and the cell deforms, so neighbours change their order and number."""
    potential, rng = findings.potential, findings.potential.baseline.rng("shake")
    shift = random_displacement(start, rng)
    strain = _SHAKE_STRAIN / potential.length * random_strain(3, rng)
    scan = PathScan(
        potential,
        lambda at: start.displaced(at * shift).strained(at * strain),
        start,
        fixed_cell=False,
    )
    grid = _SHAKE * potential.length * np.linspace(-1, 1, _SHAKE_POINTS)
    title = f"{len(start)} atoms moving at once"
    findings.search(
        scan, grid, _OTHER_CALLS, title, "displacement (Å)", _naming_distances(potential, title)
    )


def _naming_distances(potential: PotentialUnderTest, title: str) -> Describe:
    def describe(place: float, jumps: list[Mismatch]) -> list[Mismatch]:
        test = f"{title[0].lower()}{title[1:]}, passing a displacement of {place:.4f} Å"
        return [replace(jump, test=test + _likely_pair(potential, jumps)) for jump in jumps]

    return describe


def _likely_pair(potential: PotentialUnderTest, jumps: list[Mismatch]) -> str:
    """The two atoms whose forces jump most, and their distance, which is often a cutoff."""
    before, after = jumps[0].structures
    if jumps[-1].output != potential.names.get("forces"):
        return ""
    change = np.linalg.norm(potential.forces(after) - potential.forces(before), axis=1)
    i, j = sorted(np.argsort(-change)[:2].tolist())
    if before.pbc.any() and min(np.linalg.norm(before.lattice, axis=1)) < VACUUM:
        return f" (most on atoms {i} and {j})"
    distance = np.linalg.norm(before.positions[i] - before.positions[j])
    return f" (most on atoms {i} and {j}, {distance:.4f} Å apart)"
