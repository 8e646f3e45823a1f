"""Calling the model under audit, and leaving it as it was."""

from __future__ import annotations

import inspect
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from equipact.auditor.runner.arithmetic import exact_arithmetic
from equipact.auditor.runner.budget import Budget
from equipact.auditor.runner.calculators import calculating
from equipact.auditor.runner.dispatch import Watch
from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.jax_models import JaxModel, holds_jax, is_jax_model
from equipact.auditor.runner.outputs import Outputs, read_outputs
from equipact.auditor.runner.precision import double_precision
from equipact.auditor.runner.weights import Weights, WeightSwap
from equipact.contracts.containers import call_with, children, is_from, path_text
from equipact.errors import InputError, MissingExtraError, ModelError
from equipact.utils.seeding import devices_in_use, restoring_generators


@dataclass(frozen=True)
class Setting:
    """The precision and the weights that a call is made with."""

    precision: Literal["native", "promoted", "cast"] = "native"
    weights: Weights = "given"

    @property
    def double(self) -> bool:
        return self.precision != "native"


NATIVE = Setting()


class ModelRunner:
    """Calls a module, function or ASE calculator. `running` makes one."""

    def __init__(self, run: Callable[..., Any], name: str, seed: int, training: bool) -> None:
        self.run, self.name, self.seed, self.training = run, name, seed, training
        self.weights = WeightSwap(seed)
        self.calls = 0
        self.is_module = self.draws_random_numbers = False
        self.skipped_outputs: dict[str, None] = {}
        self.absent_outputs: dict[str, None] = {}
        self.progress: Callable[[int], None] | None = None
        self._jax: JaxModel | None = None
        self._setting = NATIVE
        self._double: Setting | None = None

    @property
    def budget(self) -> Budget:
        return Budget.for_model(self.weights.parameter_count)

    def call(
        self, inputs: Inputs, setting: Setting, occasion: str, watch: Watch | None = None
    ) -> Outputs:
        result = self.result(inputs, setting, occasion, watch)
        leaves = inputs.contract.leaves("outputs", result, inputs.leaves)
        absent = (key for key, part in (children(result) or {}).items() if part is None)
        self.absent_outputs |= {path_text("outputs", (key,)): None for key in absent}
        self.skipped_outputs |= {leaf.name: None for leaf in leaves if leaf.law.traits.ignored}
        return read_outputs(leaves)

    def result(
        self, inputs: Inputs, setting: Setting, occasion: str, watch: Watch | None = None
    ) -> Any:
        """What the model returns. Its exceptions become `ModelError`s that name the occasion."""
        self.prepare(setting)
        self.calls += 1
        if self.progress:
            self.progress(self.calls)
        try:
            if self.calls == 1:
                return self._first_call(inputs)
            with ExitStack() as stack:
                if setting.double:
                    stack.enter_context(double_precision(setting.precision == "promoted"))
                if setting.double or watch:
                    stack.enter_context(_uncompiled())
                arguments = inputs.fresh()
                if self._jax:
                    return self._jax.call(arguments, watch)
                if watch:
                    return watch(lambda: self._apply_model(arguments), arguments)
                return self._apply_model(arguments)
        except MissingExtraError:
            raise
        except Exception as error:
            raise ModelError(
                f"Your model raised {type(error).__name__} on {occasion}: {error}"
                + self._calling_advice(error)
            ) from error

    def prepare(self, setting: Setting) -> None:
        if setting != self._setting:
            self._setting = setting  # first, so that a swap that fails halfway is made again
            self.weights.apply(setting.double, setting.weights)
            if self._jax:
                self._jax.prepare(setting.double, setting.weights)

    def best_precision(self, inputs: Inputs) -> Setting:
        """The first way of running in float64 that the model survives, or else its own."""
        if self._double is None:
            self._double = NATIVE
            for setting in (Setting("promoted"), Setting("cast")):
                try:
                    self.result(inputs.in_float64(), setting, "the example in float64")
                # A device may lack float64, as Apple's does, or the memory for it.
                except (ModelError, TypeError, torch.OutOfMemoryError):
                    continue
                self._double = setting
                break
        return self._double

    def _apply_model(self, arguments: Any) -> Any:
        return call_with(self.run, arguments)  # the trace looks for lines below this frame

    def _first_call(self, inputs: Inputs) -> Any:
        before = _random_states()
        if is_jax_model(self.run, inputs) or holds_jax(result := self._first_torch_call(inputs)):
            self._jax = JaxModel(self.run, inputs, self.weights, self.training)
            self.is_module |= self._jax.is_module
            result = self._jax.call(inputs.fresh())
        self.draws_random_numbers = before != _random_states()
        return result

    def _first_torch_call(self, inputs: Inputs) -> Any:
        with ExitStack() as stack:
            if not isinstance(self.run, nn.Module):
                # The modules behind a plain function show themselves only when they are called.
                stack.enter_context(_uncompiled())
                stack.enter_context(
                    nn.modules.module.register_module_forward_pre_hook(
                        lambda module, _: self.weights.add(module)
                    )
                )
            self.weights.freeze(True)
            try:
                result = self._apply_model(inputs.fresh())
            except RuntimeError:  # it may differentiate its own weights
                self.weights.freeze(False)
                result = self._apply_model(inputs.fresh())
        self.weights.add_lazy_modules()
        return result

    def _calling_advice(self, error: Exception) -> str:
        if self.calls > 1:
            return ""
        if all(word in str(error).lower() for word in ("double", "float")):
            return "\nGive the example the model's precision, as with array.astype('float32')."
        if not isinstance(error, TypeError) or "argument" not in str(error):
            return ""
        return (
            "\nA dict is passed as keyword arguments and a tuple as positional ones; "
            "a list holds several examples. "
            "To pass one dict, wrap the example and its laws in a tuple."
        )


@contextmanager
def running(
    model: Any, seed: int, training: bool = False, progress: Callable[[int], None] | None = None
) -> Iterator[ModelRunner]:
    """A runner for the model. On exit its state and the global random generators are restored."""
    name = model.__name__ if inspect.isroutine(model) else type(model).__name__
    with ExitStack() as stack:
        if is_from(model, "ase", "BaseCalculator"):
            model = stack.enter_context(calculating(model))
        if not callable(model) or isinstance(model, type):
            given = f"the class {model.__name__}" if isinstance(model, type) else f"a {name}"
            raise InputError(f"Give a module, a function or an ASE calculator, not {given}.")
        runner = ModelRunner(model, name, seed, training)
        runner.progress = progress
        stack.enter_context(restoring_generators())
        stack.enter_context(exact_arithmetic())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.callback(runner.weights.restore)
        if isinstance(root := getattr(model, "__self__", model), nn.Module):
            runner.weights.add(root)
            root.train(training)
            runner.is_module = True
        yield runner


def _uncompiled() -> AbstractContextManager[Any]:
    if "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]
    return ExitStack()


def _random_states() -> tuple[Any, ...]:
    legacy: Any = np.random.get_state()
    others = [torch.get_device_module(device).get_rng_state(device) for device in devices_in_use()]
    tensors = [state.numpy().tobytes() for state in (torch.get_rng_state(), *others)]
    return (*tensors, legacy[1].tobytes(), legacy[2], random.getstate())
