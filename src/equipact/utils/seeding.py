"""Seeding the global random generators for a while, and restoring them."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch


@contextmanager
def seeded(seed: int, device: torch.device | str = "cpu") -> Iterator[None]:
    """Seed torch's generators on the CPU and on `device`, and restore their states on exit."""
    with _forked([torch.device(device)]):
        reseed(seed, device)
        yield


def reseed(seed: int, device: torch.device | str = "cpu") -> None:
    """Unlike `torch.manual_seed`, this leaves other GPUs alone, and takes a hundredth as long."""
    torch.default_generator.manual_seed(seed)
    device = torch.device(device)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
    elif device.type != "cpu":
        torch.get_device_module(device).manual_seed_all(seed)


@contextmanager
def restoring_generators() -> Iterator[None]:
    """Restore Python's, numpy's and torch's generators on exit, on every device in use."""
    with ExitStack() as stack:
        stack.enter_context(_forked(devices_in_use()))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        yield


def devices_in_use() -> list[torch.device]:
    """The accelerators, unless torch has yet to start them: that takes seconds, and memory."""
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is None:
        return []
    module = torch.get_device_module(accelerator)
    count = module.device_count() if getattr(module, "is_initialized", lambda: True)() else 0
    return [torch.device(accelerator.type, index) for index in range(count)]


@contextmanager
def _forked(devices: Iterable[torch.device]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in (device for device in devices if device.type != "cpu"):
            module = torch.get_device_module(device)
            stack.callback(module.set_rng_state, module.get_rng_state(device), device)
        yield
