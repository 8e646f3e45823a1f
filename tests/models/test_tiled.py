import pytest
import torch
from torch import nn

import equipact as eq
from equipact.errors import InputError


def test_a_pointwise_model_is_unchanged():
    model, x = nn.Conv3d(2, 3, 1), torch.randn(2, 2, 11, 3, 8)
    torch.testing.assert_close(eq.models.Tiled(model, 4)(x), model(x))


@pytest.mark.parametrize("size", [5, 8])
def test_flips_and_turns_are_kept_at_every_side(size):
    # It sees its whole tile, so any tile out of place shows.
    model = eq.models.Tiled(nn.InstanceNorm2d(1), size)
    for height in range(2, 30):
        x = torch.randn(1, 1, height, 11, dtype=torch.float64)
        for move in (lambda x: x.flip(2), lambda x: x.rot90(1, (2, 3))):
            torch.testing.assert_close(model(move(x)), move(model(x)), rtol=0, atol=1e-12)


def test_a_model_that_shrinks_its_input_is_refused():
    with pytest.raises(InputError, match="keeps its input's sides"):
        eq.models.Tiled(nn.Conv2d(1, 1, 3), 8)(torch.rand(1, 1, 20, 20))
