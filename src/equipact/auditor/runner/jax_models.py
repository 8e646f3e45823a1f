"""Calling a JAX model: in float64, with other weights, with fresh random keys, or under a watch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from equipact.auditor.runner.dispatch import Watch
from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.jax_weights import Substitution, is_jax_module, names_weights
from equipact.auditor.runner.tensors import random_stream
from equipact.auditor.runner.weights import Weights, WeightSwap, perturbed
from equipact.contracts.containers import call_with, leaves_by_path, replace_leaves
from equipact.laws.arrays import (
    dtype_kind,
    import_jax,
    in_float64,
    is_jax,
    is_random_key,
    like,
    to_tensor,
)


def holds_jax(nest: Any) -> bool:
    return any(map(is_jax, leaves_by_path(nest).values()))


def is_jax_model(model: Any, inputs: Inputs) -> bool:
    """Whether that is plain before a call. Given numpy, a function shows it by its result."""
    return is_jax_module(getattr(model, "__self__", model)) or holds_jax(inputs.nesting)


class JaxModel:
    """Runs copies of the model, and enters the weights that it finds in `swap`."""

    def __init__(
        self, model: Callable[..., Any], inputs: Inputs, swap: WeightSwap, training: bool
    ) -> None:
        self.model, self.seed = model, swap.seed
        self.is_module = is_jax_module(getattr(model, "__self__", model))
        self._training = training if self.is_module else None
        passed = [leaf for leaf in inputs.leaves if leaf.law.is_inert]
        self._keys = {leaf.path for leaf in passed if _is_key(leaf.value)}
        given = {
            leaf.path: leaf.value
            for leaf in passed
            if any(map(names_weights, leaf.path)) and is_jax(leaf.value)
            if dtype_kind(leaf.value) in "fc" and leaf.value.size
        }
        self._weight_names = {path: ".".join(map(str, path)) for path in given}

        def enter(name: str, array: Any, trainable: bool) -> Any:
            if trainable:
                swap.add_array(name, to_tensor(array))
            return array

        for path, array in given.items():
            enter(self._weight_names[path], array, True)
        self._copy = Substitution(enter, self._training)(model)
        self._double = False
        self._weights: Weights = "given"

    def prepare(self, double: bool, weights: Weights) -> None:
        self._double, self._weights = double, weights
        self._copy = Substitution(self._changed, self._training)(self.model)

    def call(self, arguments: Any, watch: Watch | None = None) -> Any:
        jax = import_jax()
        with jax.enable_x64(self._double or jax.config.read("jax_enable_x64")):
            arguments = self._fresh(arguments)
            if watch is None:
                return call_with(self._copy, arguments)
            from equipact.auditor.runner.jaxpr import run_watched

            return run_watched(self._copy, arguments, watch)

    def _changed(self, name: str, array: Any, trainable: bool) -> Any:
        if trainable and self._weights != "given":
            rng = random_stream(self.seed, f"weights {name}")
            array = like(perturbed(to_tensor(array), self._weights, rng), array)
        return in_float64(array) if self._double else array

    def _fresh(self, arguments: Any) -> Any:
        values = {}
        for path, value in leaves_by_path(arguments).items():
            if path in self._keys:
                values[path] = _another_key(value)
            elif is_jax(value):
                values[path] = value.copy()  # a jitted model may be given its arguments' memory
                if path in self._weight_names:
                    values[path] = self._changed(self._weight_names[path], values[path], True)
        return replace_leaves(arguments, values)


def _is_key(value: Any) -> bool:
    """What `jax.random.key` or `jax.random.PRNGKey` returns."""
    is_pair = getattr(value, "shape", None) == (2,) and value.dtype == np.uint32
    return is_pair or is_random_key(value)


def _another_key(key: Any) -> Any:
    """A key stands for noise. With one key for all calls, a sound sampler would look broken."""
    import jax

    seed = np.random.randint(2**31)  # from the global generator, as another model's noise is
    if not is_random_key(key):
        return like(to_tensor(jax.random.PRNGKey(seed)), key)
    return jax.random.split(jax.random.key(seed, impl=jax.random.key_impl(key)), key.shape)
