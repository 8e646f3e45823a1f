"""The contrastive losses."""

import torch
from torch import Tensor
from torch.nn import functional

from equipact.errors import InputError
from equipact.ssl.model import distributed

TEMPERATURE = 0.2


def info_nce(
    first: Tensor, second: Tensor, temperature: float = TEMPERATURE, *, gather: bool = True
) -> Tensor:
    """The symmetric InfoNCE of two (B, D) batches whose rows pair up: SimCLR's NT-Xent.

    The mean over all 2B rows i of `-log(exp(cos(i, partner) / t) / sum(exp(cos(i, k) / t)))`, with
    k over the other rows. With `gather`, these include the rows of all other processes, and the
    processes' averaged gradient is that of one large batch. It is computed in at least float32.

    >>> round(info_nce(torch.ones(4, 8), torch.ones(4, 8)).exp().item())
    7
    """
    if first.ndim != 2 or first.shape != second.shape:
        raise InputError(
            "info_nce needs two batches of the same shape, (B, D); "
            f"got {tuple(first.shape)} and {tuple(second.shape)}."
        )
    if not temperature > 0:
        raise InputError(f"temperature must be above 0, got {temperature}.")
    with torch.autocast(first.device.type, enabled=False):
        rows = torch.cat([first, second]).to(torch.promote_types(first.dtype, torch.float32))
        rows = functional.normalize(rows, dim=1)
        candidates, own = distributed.gather(rows) if gather else (rows, slice(0, len(rows)))
        itself = rows.new_zeros(len(rows), len(candidates))
        itself.diagonal(own.start).fill_(-torch.inf)
        logits = torch.addmm(itself, rows, candidates.T, alpha=1 / temperature)
        partners = torch.arange(own.start, own.stop, device=rows.device).roll(len(first))
        return functional.cross_entropy(logits, partners)


def spread(embeddings: Tensor) -> Tensor:
    """The deviation of (B, D) embeddings on the unit sphere: near 1 if healthy, 0 on collapse."""
    return functional.normalize(embeddings.float(), dim=1).var(0).sum().sqrt()
