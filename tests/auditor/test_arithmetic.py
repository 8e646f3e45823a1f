"""Low precision and an accelerator's settings raise no false alarm, and hide no fault."""

import pytest
import torch
from e3nn import o3
from torch import nn

import equipact as eq
from tests.auditor.parts import VECTORS, gated, quick


class Bfloat16(nn.Module):
    """It rounds inside, and returns float32."""

    def __init__(self, activation):
        super().__init__()
        self.activation = activation
        self.mixes = nn.ModuleList(nn.Linear(4, 4, bias=False).bfloat16() for _ in range(4))

    def forward(self, pos):
        offsets = (pos[:, None] - pos).to(self.mixes[0].weight.dtype)
        v = offsets[..., None, :].expand(-1, -1, 4, -1)
        for mix in self.mixes:
            v = self.activation(mix(v.mT).mT)
            total = torch.zeros_like(v[0])
            for row in v:
                total = total + row
            v = v + total
        return v.sum((1, 2)).float()


@pytest.mark.parametrize("seed", range(4))
def test_bfloat16_is_no_tie_and_hides_no_fault(seed):
    torch.manual_seed(seed)
    contract, pos = eq.Contract("E(3) * S(n)", "point[n]", "vector[n]"), torch.randn(5, 3)
    assert quick(Bfloat16(gated), contract, pos, seed=seed).verdict == "holds"
    assert quick(Bfloat16(torch.tanh), contract, pos, seed=seed).verdict == "broken"


@pytest.mark.parametrize(("activation", "broken"), [(lambda x: x, False), (torch.relu, True)])
def test_coefficients_that_were_rounded_to_bfloat16(activation, broken):
    class Coupling(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", o3.wigner_3j(1, 1, 2).bfloat16())

        def forward(self, v):
            v = v.to(self.table.dtype)
            return activation(torch.einsum("ijk,ni,nj->nk", self.table, v, v)).float()

    contract = eq.Contract("O(3)", "vector", 'irreps("2e")')
    assert (quick(Coupling(), contract, torch.randn(9, 3)).verdict == "broken") == broken


def settings():
    backends = torch.backends
    return (
        backends.cudnn.conv.fp32_precision == "tf32",
        backends.cudnn.allow_tf32,
        backends.cuda.matmul.fp32_precision == "tf32",
        torch.get_float32_matmul_precision() != "highest",
        not torch.are_deterministic_algorithms_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory,
    )


def test_tf32_and_atomics_are_off_during_an_audit_and_restored_after_an_error():
    seen = []

    def model(v):
        seen.append(settings())
        raise ValueError

    torch.set_float32_matmul_precision("high")
    try:
        with pytest.raises(eq.ModelError):
            quick(model, VECTORS, torch.randn(4, 3))
        assert all(settings())
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == [(False,) * 6]
