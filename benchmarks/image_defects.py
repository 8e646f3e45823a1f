"""How far untrained C(8) and C(16) networks are from equivariant off the grid, beside e2cnn's.

python benchmarks/image_defects.py IMAGES...

The defect is |f(g x) - g f(x)| / |f(x)| inside the inscribed disc, for the smallest turn, with
SciPy's cubic splines as g. "Turned alone" leaves the channels where they were: a network whose
filters were all round would have a small defect, but this would be as small.
"""

import argparse

import numpy as np
import torch
from image_peer import Ours, Theirs
from scipy import ndimage
from timing import print_table

import equipact as eq
from equipact.data import read_images

FIELDS = 4
LAYERS = 4
MARGIN = 6


def turn(x, degrees):
    return torch.from_numpy(ndimage.rotate(x.numpy(), degrees, (2, 3), reshape=False))


def network(kit, channels, size):
    layers = []
    for source in [-channels, *[FIELDS] * (LAYERS - 1)]:
        layers += [kit.conv(source, FIELDS, size, padding=size // 2), kit.relu(FIELDS)]
    return kit.network(*layers).eval()


def disc(side, radius):
    offsets = torch.arange(side) - (side - 1) / 2
    return torch.hypot(offsets, offsets[:, None]) <= radius


def defects(model, order, x, step):
    """`step` is the way in which this library's channels roll under SciPy's positive angle."""
    inside = disc(x.shape[-1], x.shape[-1] / 2 - MARGIN)
    moved, still = model(turn(x, 360 / order)), turn(model(x), 360 / order)
    rolled = still.unflatten(1, (FIELDS, order)).roll(step, 2).flatten(1, 2)
    return [
        ((moved - y)[..., inside].norm() / y[..., inside].norm()).item() for y in (rolled, still)
    ]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+")
    parser.add_argument("--seeds", type=int, default=10, help="Each has its own image.")
    options = parser.parse_args()
    for path in options.images:
        images = read_images(path)
        x = images.resized(min(images.shape[1:])).batch(np.arange(options.seeds))["image"]
        # The corners leave the picture when it turns, so they are faded out first.
        window = ndimage.gaussian_filter(disc(x.shape[-1], x.shape[-1] / 2 - 1).float().numpy(), 1)
        x = torch.nn.functional.pad(x * torch.from_numpy(window), [MARGIN] * 4)
        rows = []
        for order, size in [(n, k) for n in (8, 16) for k in (3, 5, 7)]:
            means = []
            for kit, step in ((Ours, -1), (Theirs, 1)):
                found = []
                for seed in range(options.seeds):
                    torch.manual_seed(seed)
                    model = network(kit(eq.C(order)), x.shape[1], size)
                    found.append(defects(model, order, x[seed, None], step))
                means.append(np.mean(found, axis=0))
            rows.append([f"C({order})", size, *(f"{v:.1%}" for v in np.array(means).T.ravel())])
        print(path)
        header = ["group", "kernel", "Equipact", "e2cnn", "turned alone: Equipact", "e2cnn"]
        print_table(header, rows)


if __name__ == "__main__":
    main()
