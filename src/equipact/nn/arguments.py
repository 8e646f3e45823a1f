"""Checks of the tensors that layers and networks are given."""

from torch import Tensor

from equipact.errors import InputError


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise InputError(
            f"{name} must be a tensor, got {type(value).__name__}. Convert it with torch.tensor."
        )


def check_floats(name: str, value: Tensor) -> None:
    check_tensor(name, value)
    if not value.is_floating_point():
        raise InputError(
            f"{name} must hold floating-point numbers, got {value.dtype}. Call .float() on it."
        )
