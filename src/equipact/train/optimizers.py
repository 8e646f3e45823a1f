"""The optimizer and its learning-rate schedule, as a config describes them."""

import math

import torch
from torch import nn

from equipact.train.config import Config


def build_optimizer(model: nn.Module, config: Config) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if config.optimizer == "sgd":
        return torch.optim.SGD(
            parameters, config.lr, momentum=config.momentum, weight_decay=config.weight_decay
        )
    if config.optimizer == "soap":
        from equipact.nn.graph.many_body import MatrixStack
        from equipact.train.soap import Soap

        stacks = [module.weight for module in model.modules() if isinstance(module, MatrixStack)]
        return Soap(parameters, config.lr, weight_decay=config.weight_decay, stacks=stacks)
    return torch.optim.Adam(
        parameters,
        config.lr,
        betas=(config.momentum, 0.999),
        weight_decay=config.weight_decay,
        decoupled_weight_decay=config.optimizer == "adamw",
        # The fused step unscales float16 gradients itself, too late to clip them.
        fused=config.precision != "16",
    )


def learning_rate(config: Config, step: int, steps: int) -> float:
    """Return the rate for the step after `step` steps. It has no state, so it resumes exactly."""
    warmup = int(config.warmup * steps)
    if step < warmup:
        return config.lr * (step + 1) / warmup
    progress = (step - warmup) / (steps - warmup)
    factors = {
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "linear": 1 - progress,
        "constant": 1.0,
    }
    return config.lr * factors[config.schedule]
