"""How often check_data raises a false alarm, and how often it finds a planted effect.

Every row draws raw point clouds or images, with no pose supplied, and runs the public function.

    python benchmarks/data_check_calibration.py [--repeats 200] [--rows uniform biased ...]
"""

import argparse
from collections import Counter
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

import equipact as eq

POINTS = 6
TEMPLATE = np.random.default_rng(0).normal(size=(POINTS, 3)) * [1.5, 1.0, 0.6]
NOISE = 0.3  # Of the labels, as a share of their spread.


def shapes_and_labels(count, dim, rng):
    """Return clouds round one template, and a noisy invariant of each with unit spread."""
    shapes = TEMPLATE[:, :dim] + 0.4 * rng.normal(size=(count, POINTS, dim))
    distances = np.linalg.norm(shapes[:, :, None] - shapes[:, None], axis=-1)
    labels = standard(np.sin(2 * distances).sum((1, 2)) + 3 * distances[:, 0, 1])
    return shapes, standard(labels + NOISE * rng.normal(size=count))


def standard(values):
    return (values - values.mean(0)) / values.std(0)


def turned(shapes, vectors):
    """Turn each cloud by a rotation vector. In the plane, its first entry is the angle."""
    if shapes.shape[-1] == 2:
        matrices = Rotation.from_rotvec(vectors[:, :1] * [0, 0, 1]).as_matrix()[:, :2, :2]
    else:
        matrices = Rotation.from_rotvec(vectors).as_matrix()
    return shapes @ matrices.transpose(0, 2, 1)


def uniform(shapes, rng):
    if shapes.shape[-1] == 2:
        return turned(shapes, rng.uniform(-np.pi, np.pi, (len(shapes), 1)))
    return turned(shapes, Rotation.random(len(shapes), random_state=rng).as_rotvec())


def biased(shapes, rng):
    return turned(shapes, 0.7 * rng.normal(size=(len(shapes), 3)))


def tied(shapes, rng, strength=0.7):
    """The pose follows three distances, of which the first also drives the label."""
    lengths = standard(np.linalg.norm(shapes[:, 1:4] - shapes[:, :1], axis=-1))
    return turned(shapes, strength * lengths + 0.5 * rng.normal(size=lengths.shape))


def faintly_tied(shapes, rng):
    """A tie so weak that it is often missed, which is when it can cause a false alarm."""
    return tied(shapes, rng, strength=0.07)


def canonical(shapes, rng):
    centred = shapes - shapes.mean(1, keepdims=True)
    axes = np.linalg.eigh(centred.transpose(0, 2, 1) @ centred)[1]
    axes[..., 0] *= np.linalg.det(axes)[:, None]
    return centred @ axes


def structureless(shapes, rng):
    return rng.normal(size=shapes.shape)


def forces(clouds, rng, field):
    """Return noisy pair forces, plus a pull along z that is `field` times as large."""
    offsets = clouds[:, :, None] - clouds[:, None]
    pulls = (offsets * np.sin(2 * np.linalg.norm(offsets, axis=-1, keepdims=True))).sum(2)
    pulls += NOISE * pulls.std() * rng.normal(size=pulls.shape)
    return pulls + field * pulls.std() * np.array([0, 0, np.sqrt(3)])


TERMS = {
    "height": lambda x: x[:, 0, -1],
    "bond angle": lambda x: np.cos(2 * np.arctan2(*(x[:, 1, :2] - x[:, 0, :2]).T)),
}


@dataclass(frozen=True)
class Row:
    pose: object
    group: str
    samples: int
    term: str | None = None
    size: float = 0.3
    labels: str = "scalar"

    def check(self, seed):
        rng = np.random.default_rng(seed)
        contract = eq.Contract(self.group, "point[atom]", "scalar")
        shapes, labels = shapes_and_labels(self.samples, contract.group.dim, rng)
        clouds = self.pose(shapes, rng)
        if self.pose is structureless:
            labels = standard(clouds.var(1).sum(1)) + labels
        if self.term:
            # The term's spread is `size` times that of the labels without it.
            labels = labels + self.size * labels.std() * standard(TERMS[self.term](clouds))
        if self.labels == "classes":
            labels = np.digitize(labels, np.quantile(labels, [1 / 3, 2 / 3]))
        if self.labels == "vectors":
            contract = eq.Contract(self.group, "point[atom]", "vector[atom]")
            labels = forces(clouds, rng, self.size if self.term else 0)
        return eq.check_data(contract, clouds, labels, seed=seed, explain=False)


@dataclass(frozen=True)
class ImageRow:
    """Smooth noise, labelled by its contrast. The term is the top half's excess brightness."""

    group: str
    samples: int
    size: float = 0.0

    def check(self, seed):
        rng = np.random.default_rng(seed)
        images = gaussian_filter(rng.normal(size=(self.samples, 16, 16)), (0, 2, 2))
        labels = standard(standard(images.std((1, 2))) + NOISE * rng.normal(size=self.samples))
        labels += self.size * standard((images[:, :8] - images[:, 8:]).mean((1, 2)))
        contract = eq.Contract(self.group, "image", "scalar")
        return eq.check_data(contract, images, labels, seed=seed, explain=False)


ROWS = {
    "uniform": Row(uniform, "SO(3)", 500),
    "biased": Row(biased, "SO(3)", 500),
    "tied": Row(tied, "SO(3)", 500),
    "faintly-tied": Row(faintly_tied, "SO(3)", 500),
    "canonical": Row(canonical, "SO(3)", 500),
    "planar-tied": Row(tied, "SO(2)", 500),
    "all-factors": Row(structureless, "E(3) * S(atom)", 500),
    "planted-height": Row(uniform, "SO(3)", 2000, "height"),
    "planted-planar": Row(uniform, "SO(2)", 2000, "bond angle"),
    "vectors": Row(biased, "SO(3)", 500, labels="vectors"),
    "classes": Row(biased, "SO(3)", 500, labels="classes"),
    "images": ImageRow("D(4)", 500),
    "planted-vectors": Row(uniform, "SO(3)", 500, "height", labels="vectors"),
    "planted-classes": Row(uniform, "SO(3)", 2000, "height", labels="classes"),
    "planted-images": ImageRow("D(4)", 500, 0.3),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    options = parser.parse_args()
    print("| row | group | samples | violated | consistent | undetermined | posed | detectable |")
    print("|---" * 8 + "|")
    for name in options.rows:
        row = ROWS[name]
        reports = [row.check(options.first_seed + n) for n in range(options.repeats)]
        laws = Counter(report.law for report in reports)
        limits = [r.findings[0].detectable for r in reports if r.findings[0].detectable]
        cells = [name, row.group, row.samples, laws["violated"], laws["consistent"]]
        cells += [laws["undetermined"], sum(report.posed for report in reports)]
        cells.append(f"{np.median(limits):.0%}" if limits else "")
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    main()
