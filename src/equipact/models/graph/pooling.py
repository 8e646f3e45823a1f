"""From values on nodes to one value for each graph."""

import torch
from torch import Tensor, nn

from equipact.nn.graph.passing import perceptron

POOLS = ("sum", "mean", "attention", "mlp")


class Pool(nn.Module):
    """Σ_i y_i, its mean, Σ_i softmax(a(h_i)) y_i, or the EGNN paper's MLP(Σ_i y_i)."""

    def __init__(self, how: str, features: int, size: int) -> None:
        super().__init__()
        self.how = how
        self.after = perceptron(features, features, size) if how == "mlp" else None
        self.attention = None
        if how == "attention":
            last = nn.Linear(features, 1, bias=False)
            self.attention = nn.Sequential(nn.Linear(features, features), nn.SiLU(), last)

    def forward(self, values: Tensor, scalars: Tensor, batch: Tensor, graphs: int) -> Tensor:
        def total(rows: Tensor) -> Tensor:
            return rows.new_zeros(graphs, rows.shape[1]).index_add(0, batch, rows)

        if self.how in ("sum", "mlp"):
            return total(values) if self.after is None else self.after(total(values))
        weights = values.new_ones(len(values), 1)
        if self.attention is not None:
            logits = self.attention(scalars)[:, 0].to(values.dtype)
            largest = logits.new_zeros(graphs).scatter_reduce(
                0, batch, logits.detach(), "amax", include_self=False
            )
            weights = torch.exp(logits - largest[batch])[:, None]
        # Only an empty graph has weights that sum to less than 1.
        return total(values * weights) / total(weights).clamp(min=0.5)
