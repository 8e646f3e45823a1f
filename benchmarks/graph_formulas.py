"""The layers' formulas as written, on a layer's own weights: test oracle and speed baseline."""

import torch


def total(values, receiver, nodes):
    return values.new_zeros(nodes, *values.shape[1:]).index_add(0, receiver, values)


def envelope(layer, squared):
    return torch.where(squared < layer.cutoff**2, (1 - squared**2 / layer.cutoff**4) ** 3, 0)


def gaussians(layer, squared):
    spacing = (layer.cutoff or 10.0) / layer.radial
    centres = spacing * torch.arange(1, layer.radial + 1).to(squared)
    return torch.exp(-(((squared + 1e-6).sqrt() - centres) ** 2) / (2 * spacing**2))


def joined(*columns):
    return torch.cat([column for column in columns if column is not None], dim=1)


def mean_step(layer, r, squared, strength, receiver, nodes):
    if layer.cutoff is None:
        count = total(torch.ones_like(squared), receiver, nodes).clamp(min=1)
        return total(r * strength, receiver, nodes) / count
    weight = envelope(layer, squared)
    return total(r * strength * weight, receiver, nodes) / (1 + total(weight, receiver, nodes))


def egnn(layer, h, x, edge_index, edge_attr=None, vel=None):
    j, i = edge_index
    r = x[i] - x[j]
    squared = r.square().sum(1, keepdim=True)
    distance = squared if layer.radial is None else gaussians(layer, squared)
    m = layer.phi_e(joined(h[i], h[j], distance, edge_attr))
    if layer.gate is not None:
        m = m * torch.sigmoid(layer.gate(m))
    if layer.cutoff is not None:
        m = m * envelope(layer, squared)
    updated = h + layer.phi_h(joined(h, total(m, i, len(h)) / layer.sum_divisor))
    if layer.phi_x is None:
        return updated, x
    step = mean_step(layer, r, squared, layer.phi_x(m), i, len(h))
    if vel is None:
        return updated, x + step
    step = step + layer.phi_v(h) * vel
    return updated, x + step, step


def gnn(layer, h, edge_index, edge_attr=None):
    j, i = edge_index
    m = layer.phi_e(joined(h[i], h[j], edge_attr))
    return h + layer.phi_h(joined(h, total(m, i, len(h)) / layer.sum_divisor))


def radial_field(layer, x, edge_index, edge_attr=None):
    j, i = edge_index
    r = x[i] - x[j]
    squared = r.square().sum(1, keepdim=True)
    strength = layer.phi(joined((squared + 1e-6).sqrt(), edge_attr))
    return x + mean_step(layer, r, squared, strength, i, len(x))


def schnet(layer, h, x, edge_index, edge_attr=None, offsets=0):
    j, i = edge_index
    squared = (x[i] - x[j] - offsets).square().sum(1, keepdim=True)
    m = layer.filter(joined(gaussians(layer, squared), edge_attr)) * layer.phi_s(h[j])
    if layer.cutoff is not None:
        m = m * envelope(layer, squared)
    return h + layer.phi_h(total(m, i, len(h)) / layer.sum_divisor)
