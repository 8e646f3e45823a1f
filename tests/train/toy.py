"""A small recipe with everything that makes resuming hard, and a command that can run it.

Run as a module, it passes its arguments to the `equipact` command. That finds the recipe through
the entry point in `plugin/`, as it would find any installed package's.
"""

import os
import signal
from typing import ClassVar

import torch
from torch import nn

from equipact.train.config import Config
from equipact.train.datasets import TensorSet
from equipact.train.metrics import Means
from equipact.train.recipe import Data, Recipe


class ToyConfig(Config):
    """Fit a smooth function of three numbers."""

    presets: ClassVar = {"long": {"steps": 50, "lr": 0.001}}

    noisy: bool = True
    epochs: int | None = 4
    batch_size: int = 8
    lr: float = 0.02


class Toy(Recipe[ToyConfig]):
    config_type = ToyConfig
    monitor = "mse"

    @classmethod
    def prepare(cls, config):
        generator = torch.Generator().manual_seed(0)
        # 25 samples leave a last batch of one, which two processes cannot share.
        points = [torch.randn(count, 3, generator=generator) for count in (25, 9, 9)]
        return Data(*(TensorSet({"x": x, "y": x.sum(1, keepdim=True).sin()}) for x in points))

    def build_model(self):
        dropout = nn.Dropout(0.2 * self.config.noisy)
        return nn.Sequential(nn.Linear(3, 16), nn.Tanh(), dropout, nn.Linear(16, 1))

    def loss(self, model, batch):
        self.calls = getattr(self, "calls", 0) + 1
        fault, _, call = os.environ.get("TOY_FAULT", "@").partition("@")
        loss = (model(batch["x"]) - batch["y"]).square().mean()
        if call == str(self.calls):
            if fault == "nan":
                return loss * torch.nan
            os.kill(os.getpid(), getattr(signal, fault))
        return {"loss": loss, "size": batch["x"].abs().mean()}

    def measure(self, model, batches):
        means = Means()
        for batch in batches:
            means.add(mse=(model(batch["x"]) - batch["y"]).square())
        return means.result()


if __name__ == "__main__":
    from equipact.cli import main
    from equipact.train import results

    results.learning_curve = lambda *_: b""  # as the no_curve fixture does
    main()
