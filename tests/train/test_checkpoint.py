import copy

import pytest
import torch
from torch import nn

from equipact.train.checkpoint import TrainingState
from equipact.train.config import Config
from equipact.train.soap import Soap

ORACLES = {
    "adamw": lambda weights: torch.optim.AdamW(weights, 0.01, weight_decay=0, foreach=False),
    "sgd": lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9),
    "soap": lambda weights: Soap(weights, 0.01),
}


def take_steps(model, optimizer, batches):
    for images in batches:
        optimizer.zero_grad()
        model(images).sin().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("name", ORACLES)
def test_channels_last_weights_resume_exactly_and_learn_as_plain_ones(tmp_path, name):
    plain = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 2)).double()
    batches = torch.randn(6, 2, 3, 6, 6, dtype=torch.float64)
    config = Config(steps=6, optimizer=name, lr=0.01)
    unbroken, resumed = (
        TrainingState(copy.deepcopy(plain).to(memory_format=torch.channels_last), config)
        for _ in range(2)
    )
    take_steps(unbroken.model, unbroken.optimizer, batches[:3])
    unbroken.save(tmp_path / "checkpoint")
    resumed.restore(tmp_path / "checkpoint")
    for state in (unbroken, resumed):
        take_steps(state.model, state.optimizer, batches[3:])
    take_steps(plain, ORACLES[name](plain.parameters()), batches)
    weights = resumed.model.state_dict()
    torch.testing.assert_close(weights, unbroken.model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(weights, plain.state_dict())
