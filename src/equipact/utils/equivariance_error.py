"""The equivariance error, from which every published `defect` is made."""

import torch
from torch import Tensor


def equivariance_error(
    found: Tensor,
    expected: Tensor | float = 0.0,
    size: Tensor | float = 1.0,
    dim: int | tuple[int, ...] | None = None,
) -> Tensor:
    """`|f(g·x) - g·f(x)| / size`, in the Euclidean norm over `dim`, by default over all entries.

    `found` is `f(g·x)` and `expected` is `g·f(x)`. Give `found` alone if it is their difference.
    Reports differ only in the size and in how they reduce over samples and elements:

    - `audit`: the size is the output's norm, or its response to nearby inputs if that is larger.
      The worst element counts.
    - `rollout`: the size is `|g·f(x)|`. The worst element of each kind counts.
    - A classifier's run: for each image, the larger of `|f(g·x)|` and `|f(x)|`. The worst counts.
    - `mixing_sweep`: size 1 and squared, in the targets' units. The mean over samples, under the
      worst element.

    >>> equivariance_error(torch.tensor([3.0, 4.0]), torch.zeros(2), size=10)
    tensor(0.5000)
    """
    if not (found.is_floating_point() or found.is_complex()):
        found = found.double()
    error: Tensor = torch.linalg.vector_norm(found - expected, dim=dim)
    return error / size
