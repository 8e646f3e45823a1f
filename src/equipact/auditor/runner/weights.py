"""Running a model on other weights, and restoring its own untouched."""

from collections import defaultdict
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from equipact.auditor.runner.tensors import random_stream
from equipact.contracts.containers import is_from
from equipact.laws.arrays import is_real, norm, widen

Weights: TypeAlias = Literal["given", "perturbed", "perturbed_except_zero_init"]
_PERTURBATION = 0.3  # of a tensor's root mean square: as much as early training moves it
_NEAR_ZERO = 0.02  # of a usual initial weight; a layer scale starts far below it


class WeightSwap:
    """The modules under audit work on copies of their tensors until `restore`.

    The copies are swapped in through `.data`, which reaches TorchScript and tied weights and
    needs no `deepcopy`, which many models do not survive.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.names: dict[nn.Module, str] = {}
        self.trainable: dict[str, Tensor] = {}
        self.frozen: dict[str, Tensor] = {}
        self._own_modes: dict[nn.Module, bool] = {}
        self._attributes: list[tuple[Any, Any]] = []
        self._tensors: dict[int, tuple[Tensor, Tensor, bool]] = {}
        self._gradients: list[tuple[Tensor, Tensor | None]] = []
        self._lazy: list[nn.Module] = []
        self._learning: set[int] = set()
        self._never_frozen: set[int] = set()
        self._other_parameters = 0

    def add(self, root: nn.Module) -> None:
        for path, module in root.named_modules():
            if module not in self.names:
                self.names[module], self._own_modes[module] = path, module.training
                # Frozen, it takes a shortcut that gives padded tokens other values.
                if isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor:
                    self._never_frozen.update(map(id, module.parameters()))
                own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
                if any(map(nn.parameter.is_lazy, own)):
                    self._lazy.append(module)
                else:
                    self._swap_in_copies(module)

    def add_array(self, name: str, values: Tensor) -> None:
        """Enter a weight of another library, whose own runner swaps it."""
        self.trainable[f"{len(self.trainable)}:{name}"] = values
        self._other_parameters += values.numel()

    def add_lazy_modules(self) -> None:
        """Their first call has made their weights, which they keep."""
        while self._lazy:
            self._swap_in_copies(self._lazy.pop(0))

    @property
    def parameter_count(self) -> int:
        own = (t.numel() for t, _, _ in self._tensors.values() if isinstance(t, nn.Parameter))
        return sum(own) + self._other_parameters

    @property
    def coarsest_dtype(self) -> torch.dtype:
        """Float32, unless the model keeps a tensor in half precision."""
        kinds = {own.dtype for _, own, _ in self._tensors.values() if own.is_floating_point()}
        return max([torch.float32, *kinds], key=lambda dtype: torch.finfo(dtype).eps)

    @property
    def storages(self) -> set[int]:
        dense = (
            tensor for tensor, _, _ in self._tensors.values() if tensor.layout == torch.strided
        )
        return {tensor.untyped_storage().data_ptr() for tensor in dense}

    def zero_init_names(self) -> list[str]:
        found = (name for name, own in self.trainable.items() if _is_zero_init(own))
        return [name.partition(":")[2] for name in found]

    def frozen_zero_init_names(self) -> list[str]:
        return [name for name, own in self.frozen.items() if _is_zero_init(own)]

    def freeze(self, frozen: bool) -> None:
        """Frozen weights spare autograd's memory, and still let a model differentiate inputs."""
        for tensor, _, required in self._tensors.values():
            tensor.requires_grad_(required and (not frozen or id(tensor) in self._never_frozen))

    def apply(self, double: bool, weights: Weights) -> None:
        modes = {module: module.training for module in self.names}
        self._restore_attributes()
        rng = random_stream(self.seed, "weights")
        for tensor, own, _ in self._tensors.values():
            learns = weights != "given" and id(tensor) in self._learning
            copy = perturbed(own, weights, rng) if learns else own.clone()
            tensor.data, tensor.grad = widen(copy) if double else copy, None
        for module, training in modes.items():
            module.training = training
        for module in self.names:
            if not module.training and _keeps_expanded_filters(module):
                module.train(True).train(False)

    def restore(self) -> None:
        self._restore_attributes()
        for tensor, own, required in self._tensors.values():
            tensor.data = own
            tensor.requires_grad_(required)
        for tensor, gradient in self._gradients:
            tensor.grad = gradient
        for module, training in self._own_modes.items():
            module.training = training

    def _swap_in_copies(self, module: nn.Module) -> None:
        # A cache among the attributes must not keep what other weights or precisions put there.
        nested = (part for part in vars(module).values() if type(part) in (dict, defaultdict, list))
        self._attributes += [(table, table.copy()) for table in (vars(module), *nested)]
        tables: tuple[Any, ...] = (vars(module), module._parameters, module._buffers)
        for key, tensor in (item for table in tables for item in table.items()):
            if _can_swap(tensor) and id(tensor) not in self._tensors:
                self._tensors[id(tensor)] = (tensor, tensor.data, tensor.requires_grad)
                self._gradients.append((tensor, tensor.grad))
                name = f"{self.names[module]}.{key}".lstrip(".")
                # Training moves a running mean too, and with no bias nothing else stands for it.
                is_only_shift = key == "running_mean" and not getattr(module, "affine", True)
                if (tensor.requires_grad or is_only_shift) and tensor.numel():
                    self.trainable[f"{len(self.trainable)}:{name}"] = tensor.data
                    self._learning.add(id(tensor))
                elif isinstance(tensor, nn.Parameter) and is_real(tensor) and tensor.numel():
                    self.frozen[name] = tensor.data
                tensor.data, tensor.grad = tensor.data.clone(), None

    def _restore_attributes(self) -> None:
        for table, saved in self._attributes:
            table.clear()
            (table.extend if isinstance(table, list) else table.update)(saved)


def perturbed(own: Tensor, weights: Weights, rng: np.random.Generator) -> Tensor:
    """A copy of one weight, as some training might leave it."""
    noise = torch.as_tensor(rng.standard_normal(own.shape)).to(own)
    size: float = norm(own.cpu()) / own.numel() ** 0.5
    if _is_zero_init(own):
        size = _usual_size(own) if weights == "perturbed" else 0.0
    return own + _PERTURBATION * size * noise


def _can_swap(value: Any) -> bool:
    plain = type(value) in (Tensor, nn.Parameter)
    return plain and value.is_leaf and not value.is_inference() and not value.is_quantized


def _keeps_expanded_filters(module: nn.Module) -> bool:
    typed = any(is_from(module, package, "EquivariantModule") for package in ("e2cnn", "escnn"))
    return typed and hasattr(module, "expand_parameters")


def _is_vector(tensor: Tensor) -> bool:
    return tensor.squeeze().ndim <= 1


def _usual_size(tensor: Tensor) -> float:
    return 1.0 if _is_vector(tensor) else float((len(tensor) / tensor.numel()) ** 0.5)


def _is_zero_init(tensor: Tensor) -> bool:
    """At an initial value that switches its layer off: zeros, a tiny scale, or equal gains."""
    if float(tensor.abs().max()) < _NEAR_ZERO * _usual_size(tensor):
        return True
    return _is_vector(tensor) and tensor.numel() > 1 and bool((tensor == tensor.flatten()[0]).all())
