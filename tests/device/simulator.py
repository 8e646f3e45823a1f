"""A device named "sim" that computes on the CPU and behaves as a GPU does.

It is built as torch's guide builds a new backend: a few kernels for memory and views, and one
fallback that lends every other operation to the CPU. `RULES` are what a GPU does otherwise: it
refuses the CPU's tensors, has its own random numbers, and may round and sum in other ways.
Autograd gives it a thread of its own. Importing this module registers it for the whole process.
"""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils import _python_dispatch, backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "sim"
_HOST = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_FACTORS = {
    **dict.fromkeys(("mm", "bmm"), ("self", "mat2")),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
    "convolution": ("input", "weight"),
}
_TF32_BITS = 11  # of the significand, with its leading one
_features, _tally = set(), Counter()


@contextmanager
def arithmetic(*features):
    """Switch on "tf32" or "atomics". As on a GPU, torch's own settings can overrule both."""
    _features.update(features)
    try:
        yield
    finally:
        _features.clear()


def waits(call):
    """How often the host has to wait for the device during a call."""
    _tally.clear()
    call()
    return _tally["waits"]


class _Runtime(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to a GPU."""

    generator = torch.Generator()

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend(NAME, _Runtime())
DEVICE, aten = torch.device(NAME, 0), torch.ops.aten


class _Allocation:
    """Host memory, and the device's name for it."""

    @staticmethod
    def lend(memory):
        address, size = memory.data_ptr(), memory.nbytes()
        lent = torch._C._construct_storage_from_data_pointer(address, DEVICE, size)
        lent.memory = memory
        return lent

    @classmethod
    def show(cls, tensor, host):
        """Make a device tensor show the entries of a host tensor."""
        geometry = host.storage_offset(), host.size(), host.stride()
        aten.set_.source_Storage_storage_offset.redispatch(
            _HOST, tensor, cls.lend(host.untyped_storage()), *geometry
        )
        return tensor

    @classmethod
    def upload(cls, host):
        return cls.show(torch._C._acc.create_empty_tensor((0,), host.dtype), host.resolve_conj())

    @staticmethod
    def host(tensor):
        if tensor.device != DEVICE:
            return tensor
        geometry = tensor.storage_offset(), tensor.size(), tensor.stride()
        host = torch.tensor([], dtype=tensor.dtype, device="cpu")
        host.set_(tensor.untyped_storage().memory, *geometry)
        return host.conj() if tensor.is_conj() else host


@dataclass
class _Launch:
    """One operation, with its arguments by name. `strangers` are those that came from the CPU."""

    name: str
    op: object
    arguments: dict
    strangers: set


def _refuse_the_cpus_values(launch):
    # A GPU takes indices from the CPU.
    if launch.strangers - {"indices"} and launch.name != "copy":
        raise RuntimeError(f"{launch.name}: {launch.strangers} must be on the same device")
    if launch.arguments.get("generator") is not None:
        raise RuntimeError(f"{launch.name}: a CPU generator cannot draw on {NAME}")


def _refuse_products_of_integers(launch):
    for name in _FACTORS.get(launch.name, ()):
        if launch.arguments[name].dtype in (torch.int32, torch.int64):
            raise NotImplementedError(f"{launch.name}: no products of integers on {NAME}")


def _round_factors_to_tf32(launch):
    backends = torch.backends
    kernel = backends.cudnn.conv if launch.name == "convolution" else backends.cuda.matmul
    if "tf32" in _features and kernel.fp32_precision == "tf32":
        for name in _FACTORS.get(launch.name, ()):
            if launch.arguments[name].dtype == torch.float32:
                significand, exponent = launch.arguments[name].frexp()
                rounded = (significand * 2**_TF32_BITS).round()
                launch.arguments[name] = rounded.ldexp(exponent - _TF32_BITS)


def _add_in_any_order(launch):
    terms = {"index_add": "source", "scatter_add": "src"}.get(launch.name)
    if terms and "atomics" in _features and not torch.are_deterministic_algorithms_enabled():
        _tally["sums"] += 1
        axis, given = launch.arguments["dim"], launch.arguments
        race = torch.Generator().manual_seed(_tally["sums"])
        order = torch.randperm(given[terms].size(axis), generator=race)
        given[terms] = given[terms].index_select(axis, order)
        given["index"] = given["index"].index_select(axis if terms == "src" else 0, order)


def _count_waits(launch):
    """A result that is a Python number, or whose shape depends on the entries, needs a wait."""
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(launch.op.tags)
    indices = [index for index in launch.arguments.get("indices", ()) if index is not None]
    if launch.name == "index" and all(index.dtype != torch.bool for index in indices):
        return
    _tally["waits"] += bool(tags or (launch.name == "copy" and "self" in launch.strangers))


RULES = (
    _refuse_the_cpus_values,
    _refuse_products_of_integers,
    _round_factors_to_tf32,
    _add_in_any_order,
    _count_waits,
)


def _swap_generators():
    own = _Runtime.generator.get_state()
    _Runtime.generator.set_state(torch.get_rng_state())
    torch.set_rng_state(own)


def _compute(launch):
    for rule in RULES:
        rule(launch)
    if torch.Tag.nondeterministic_seeded not in launch.op.tags:
        return launch.op(**launch.arguments)
    _swap_generators()
    try:
        return launch.op(**launch.arguments)
    finally:
        _swap_generators()


def _fallback(op, *args, **kwargs):
    schema = {argument.name: argument for argument in op._schema.arguments}
    given = dict(zip(schema, args, strict=False)) | kwargs
    written = [n for n in given if schema[n].alias_info and schema[n].alias_info.is_write]
    with torch._C.DisableTorchFunction(), _python_dispatch._disable_current_modes():
        strangers = {
            name
            for name, value in given.items()
            for part in tree_leaves(value)
            if isinstance(part, Tensor) and part.ndim and part.device != DEVICE
        }
        arguments = {n: _as_argument(schema[n], value) for n, value in given.items()}
        name = op.overloadpacket.__name__.strip("_").removesuffix("_impl")
        with torch.no_grad():
            result = _compute(_Launch(name, op, arguments, strangers))
        originals = {id(arguments[n]): given[n] for n in written}
        for n in written:
            if isinstance(given[n], Tensor) and given[n].shape != arguments[n].shape:
                _Allocation.show(given[n], arguments[n])
        return tree_map_only(
            Tensor,
            lambda t: originals[id(t)] if id(t) in originals else _Allocation.upload(t),
            result,
        )


def _as_argument(argument, value):
    if argument.name == "device":
        return "cpu"
    if isinstance(argument.type, torch.TensorType) and isinstance(value, int | float | complex):
        wide = {float: torch.float64, complex: torch.complex128}.get(type(value))
        return torch.tensor(value, dtype=wide, device="cpu")
    return tree_map_only(Tensor, _Allocation.host, value)


def _copy(source, target, non_blocking=False):
    return _fallback(aten.copy_.default, target, source)


def _autocast(op, *args):
    dtype = torch.get_autocast_dtype(NAME)
    with torch.autocast(NAME, enabled=False):
        return op(
            *tree_map_only(Tensor, lambda t: t.to(dtype) if t.dtype == torch.float else t, args)
        )


_any, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_any.fallback(_fallback, "PrivateUse1")
_any.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_aten.impl("_copy_from", _copy, "PrivateUse1")
# A view changes only sizes and strides, which the CPU's kernels do for any tensor.
for _op in (aten.as_strided, aten.view, aten._reshape_alias, aten.unfold, aten.view_as_real):
    _aten.impl(_op.default, partial(_op.default.redispatch, _HOST), "PrivateUse1")
for _op in (aten.view_as_complex.default, aten.set_.source_Storage_storage_offset):
    _aten.impl(_op, partial(_op.redispatch, _HOST), "PrivateUse1")
# These pick a kernel by the device before they would reach the fallback.
for _op in (aten.convolution, aten.convolution_backward, aten.native_group_norm):
    _aten.impl(_op.default, partial(_fallback, _op.default), "PrivateUse1")
for _op in (aten.linear, aten.matmul, aten.conv2d):
    _aten.impl(_op.default, partial(_autocast, _op.default), "AutocastPrivateUse1")
# The device has no allocator in C++, which torch's own way to copy a storage would ask.
torch.UntypedStorage.__deepcopy__ = lambda storage, memo: memo.setdefault(
    ("storage", storage._cdata),
    _Allocation.lend(storage.memory.clone()) if storage.device == DEVICE else storage.clone(),
)
