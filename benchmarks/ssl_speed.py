"""Views a second against torchvision and kornia, and a whole SimCLR step against lightly.

python benchmarks/ssl_speed.py cifar10_train_a.npz

It needs kornia and lightly. Every side runs in this process, with no loader workers.
The 96-pixel images are the same ones, enlarged.
"""

import argparse
import os

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"

import kornia.augmentation as K
import numpy as np
import torch
from lightly.loss import NTXentLoss
from lightly.models.modules import SimCLRProjectionHead
from lightly.transforms import SimCLRTransform
from PIL import Image
from timing import interleaved, keep_freed_memory, print_table
from torch import nn
from torchvision.transforms import v2

from equipact.data import read_images
from equipact.ssl import Augment, Encoder, Learner, SmallEncoder

BATCH = 256
JITTER = (0.4, 0.4, 0.4, 0.1)


def as_pillow(images):
    return [Image.fromarray(x) for x in (255 * images).round().byte().movedim(1, -1).numpy()]


def augmentation_sides(images):
    size = images.shape[-1]
    ours, pictures = Augment(size), as_pillow(images)
    per_image = v2.Compose(
        [
            v2.RandomResizedCrop(size, scale=(0.2, 1)),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(*JITTER)], 0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([v2.GaussianBlur(ours.kernel_size, (0.1, 2))]),
        ]
    )
    batched = nn.Sequential(
        K.RandomResizedCrop((size, size), scale=(0.2, 1)),
        K.RandomHorizontalFlip(),
        K.ColorJitter(*JITTER, p=0.8),
        K.RandomGrayscale(p=0.2),
        K.RandomGaussianBlur(ours.kernel_size, (0.1, 2), p=0.5),
    )
    return {
        "Equipact": lambda: ours(images),
        "torchvision, tensors": lambda: torch.stack([per_image(x) for x in images]),
        "torchvision, Pillow": lambda: torch.stack(
            [v2.functional.pil_to_tensor(per_image(x)) for x in pictures]
        ).div(255),
        "kornia": lambda: batched(images),
    }


def stepping(model, loss):
    optimiser = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9)

    def step():
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()

    return step


def plain_small_encoder(width):
    """The same network as a user of lightly would write it, with torch's default layout."""
    layers = nn.Sequential(*SmallEncoder(width), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    for parameter in layers.parameters():
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    return layers


def step_sides(data, width):
    rows = np.arange(BATCH)
    learner = Learner(Encoder(SmallEncoder(width)), Augment(32), "simclr")
    pixels = [np.asarray(picture) for picture in as_pillow(data.batch(rows)["image"])]
    transform = SimCLRTransform(input_size=32, cj_strength=0.5, min_scale=0.2)
    criterion = NTXentLoss(temperature=0.2)

    def with_lightly(encoder):
        model = nn.Sequential(encoder, SimCLRProjectionHead(8 * width, 8 * width, num_layers=3))

        def loss():
            pairs = [transform(Image.fromarray(image)) for image in pixels]
            return criterion(*map(model, torch.utils.data.default_collate(pairs)))

        return stepping(model, loss)

    return {
        "Equipact": stepping(learner, lambda: learner(data.batch(rows)["image"])["loss"]),
        "lightly": with_lightly(plain_small_encoder(width)),
        "lightly with our SmallEncoder": with_lightly(SmallEncoder(width)),
    }


def main():
    keep_freed_memory()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.manual_seed(0)
    data = read_images(options.data, size=32, channels=3)
    rows = []
    for size in (32, 96):
        images = data.resized(size).batch(np.arange(BATCH))["image"]
        seconds = interleaved(augmentation_sides(images), options.rounds)
        rows += [
            [size, name, f"{BATCH / s:,.0f}", f"{s / seconds['Equipact']:.1f}"]
            for name, s in seconds.items()
        ]
    print_table(["pixels", "side", "views a second", "time over ours"], rows)
    rows = []
    for width in (32, 16):
        seconds = interleaved(step_sides(data, width), options.rounds)
        rows += [
            [width, name, f"{1000 * s:,.0f}", f"{s / seconds['Equipact']:.2f}"]
            for name, s in seconds.items()
        ]
    print_table(["width", "side", "ms a step", "time over ours"], rows)


if __name__ == "__main__":
    main()
