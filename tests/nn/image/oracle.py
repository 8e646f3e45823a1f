"""Equivariance measured with torch's own flips and turns, apart from the auditor."""

import torch

from equipact.groups import parse_group
from equipact.laws import parse_rep


def grid_elements(group):
    """Yield (element, quarter turns, mirrored) for each element that preserves the grid."""
    group = parse_group(group)
    for number, g in enumerate(group.elements()):
        mirrored, steps = divmod(number, group.order)
        if 4 * steps % group.order == 0:
            yield g, 4 * steps // group.order, bool(mirrored)


def act(law, x, g, turns, mirrored):
    if x.ndim == 4:
        x = (x.flip(3) if mirrored else x).rot90(-turns, (2, 3))
    if law is None:
        return x
    return torch.einsum("dc,nc...->nd...", torch.tensor(parse_rep(law).matrix(g)).to(x), x)


def defect(layer, x, call=None):
    """The worst relative error over every grid element of the layer's group."""
    call, worst = call or layer, 0.0
    parents = {(turns, m): g for g, turns, m in grid_elements(layer.in_type.group)}
    out_law = None if layer.pooled and layer.out_type.invariant else layer.out_law
    with torch.no_grad():
        y = call(x)
        assert y.abs().max() > 0
        for g, turns, mirrored in list(grid_elements(layer.group))[1:]:
            moved = call(act(layer.in_law, x, parents[turns, mirrored], turns, mirrored))
            error = (moved - act(out_law, y, g, turns, mirrored)).norm() / y.norm()
            assert error.isfinite()
            worst = max(worst, error.item())
    return worst


def disturbed(layer):
    """The layer in float64, with no bias left at zero and no statistic left at one."""
    layer = layer.double()
    for name, value in layer.state_dict().items():
        if value.ndim == 1:
            value += 0.3 * (torch.rand_like(value) if "var" in name else torch.randn_like(value))
    return layer


def maps(layer, height=9, width=8, count=2):
    return torch.randn(count, layer.in_channels, height, width, dtype=torch.float64)


# Every side from 7 to 33, beside one of each residue modulo 4, and squares of both parities.
SIZES = [(side, 7 + (side * 5 + side // 4) % 27) for side in range(7, 34)] + [(8, 8), (9, 9)]
