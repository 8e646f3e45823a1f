"""Running the convolutions of SevenNet and MACE on Equipact's kernels."""

from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from equipact.errors import InputError, require
from equipact.interop.acceleration.adapters import ADAPTERS, Adapter
from equipact.nn import use_kernels

Model = TypeVar("Model")

# Relative to the largest output. A wrong sign or path gives an error near 1, and float32's
# rounding, which a float64 model may have kept in its tables, about 1e-6.
_TOLERANCE = 1e-4


def accelerate(model_or_calculator: Model, *, verbose: bool = True) -> Model:
    """Run a SevenNet or MACE model's tensor products on compiled CPU kernels, and return it.

    The model, or the ASE calculator that holds it, is changed in place. Its weights and state dict
    stay as they were. Each module is run on random inputs before and after its swap, and is put
    back if the results differ. With `verbose`, print what was and was not swapped.

    >>> model = accelerate(torch.nn.Linear(3, 3))
    Swapped nothing: found no SevenNet or MACE convolution.
    """
    models = dict(_models(model_or_calculator))
    if not models:
        raise InputError(
            "accelerate takes a torch module, or a calculator that holds one; "
            f"got {type(model_or_calculator).__name__}."
        )
    require("llvmlite", "fast")
    lines: list[str] = []
    swapped = 0
    for prefix, model in models.items():
        parents = {child: module for module in model.modules() for child in module.children()}
        for name, module in model.named_modules(prefix=prefix):
            label = f"{name or 'the model'} ({type(module).__name__})"
            if adapter := _adapter_for(module):
                reason = _swap(adapter, module, parents.get(module))
                swapped += reason is None
                lines.append(f"Left {label}: {reason}" if reason else f"Swapped {label}")
            elif _takes_edge_weights(module) and not _adapter_for(parents.get(module)):
                lines.append(
                    f"Left {label}: it is in no SevenNet or MACE convolution. If it is followed by "
                    "a sum over edges, call equipact.nn.TensorProductConv.from_e3nn on it."
                )
        if isinstance(model, torch.jit.ScriptModule):
            lines.append(f"Left {prefix or 'the model'}: TorchScript cannot be changed.")
    if verbose:
        nothing = "Swapped nothing" + ("." if lines else ": found no SevenNet or MACE convolution.")
        print("\n".join(lines if swapped else [*lines, nothing]))
    return model_or_calculator


def _models(holder: Any) -> Iterator[tuple[str, nn.Module]]:
    """The holder itself, or the modules among its attributes and in their lists."""
    if isinstance(holder, nn.Module):
        yield "", holder
        return
    # ASE's SumCalculator, with which both libraries add a dispersion correction.
    for n, part in enumerate(getattr(getattr(holder, "mixer", None), "calcs", ())):
        yield from ((f"mixer.calcs[{n}].{name}", model) for name, model in _models(part))
    for name, value in getattr(holder, "__dict__", {}).items():
        if isinstance(value, nn.Module):
            yield name, value
        elif isinstance(value, list | tuple):
            yield from (
                (f"{name}[{n}]", m) for n, m in enumerate(value) if isinstance(m, nn.Module)
            )


def _adapter_for(module: nn.Module | None) -> type[Adapter] | None:
    return next((adapter for adapter in ADAPTERS if adapter.recognizes(module)), None)


def _takes_edge_weights(module: nn.Module) -> bool:
    return hasattr(module, "irreps_in2") and not getattr(module, "shared_weights", True)


def _swap(adapter: type[Adapter], module: nn.Module, parent: nn.Module | None) -> str | None:
    """Swap one module and check it. If that fails, restore it and return the reason."""
    if any(isinstance(vars(m).get("forward"), Adapter) for m in (module, *module.children())):
        return None
    weight = next(module.parameters(), torch.empty(0))
    if not weight.is_cpu or weight.dtype not in (torch.float32, torch.float64):
        return f"it is {weight.dtype} on {weight.device}, and kernels need a CPU and 32 or 64 bits."

    def outputs() -> list[Tensor]:
        rng = torch.Generator().manual_seed(0)
        example = adapter.example(
            module, lambda *shape: torch.randn(shape, generator=rng, dtype=weight.dtype)
        )
        with torch.no_grad():
            return [leaf for leaf in tree_leaves(module(*example)) if isinstance(leaf, Tensor)]

    attributes = {part: set(vars(part)) for part in (module, *module.children())}
    try:
        expected = outputs()
        swap = adapter(module, parent)
        swap.install()
        with use_kernels() as paths:
            found = outputs()
        if not paths["compiled"]:
            raise InputError("This version of the library did not call the kernel.")
        for before, after in zip(expected, found, strict=True):
            torch.testing.assert_close(after, before, rtol=0, atol=_TOLERANCE * _largest(before))
    except Exception as error:  # another version of the library may fail in any way
        for part, names in attributes.items():
            for name in vars(part).keys() - names:
                del vars(part)[name]
        if isinstance(error, AssertionError):
            return "its results changed with the swap, so it was put back."
        if isinstance(error, InputError):
            return str(error)
        return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    vars(module)["__prepare_scriptable__"] = swap.refuse_torchscript
    module.register_load_state_dict_post_hook(swap.after_loading)
    return None


def _largest(values: Tensor) -> float:
    return float(values.abs().max()) if values.numel() else 0.0
