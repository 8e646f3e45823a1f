import random

import numpy as np
import torch

from equipact.utils.seeding import restoring_generators, seeded


def test_a_seed_repeats_and_leaves_no_trace():
    before = torch.get_rng_state()
    with seeded(3):
        found = torch.rand(4)
    assert torch.equal(found, torch.rand(4, generator=torch.Generator().manual_seed(3)))
    assert torch.equal(torch.get_rng_state(), before)


def test_every_generator_is_restored():
    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item()

    with restoring_generators():
        first = draw()
    assert draw() == first
