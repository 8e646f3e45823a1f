"""Guarding a symmetry in a test."""

from typing import Any

from equipact.auditor import Report, audit
from equipact.contracts import Contract

__all__ = ["assert_equivariant"]


def assert_equivariant(
    model: Any, contract: Contract | str, example: Any, **options: Any
) -> Report:
    """Audit the model, and fail with the readable report unless its status is 0.

    It passes where the contract holds, or is met within a given `tolerance`. NaN, a zero output
    and a random model do not pass. The options are those of `audit`.

    >>> import torch
    >>> contract = Contract("O(3)", "vector", "vector")
    >>> assert_equivariant(lambda v: 1e4 * v, contract, torch.randn(5, 3)).verdict
    'holds'
    """
    __tracebackhide__ = True
    report = audit(model, contract, example, **options)
    if report.status != 0:
        raise AssertionError(f"\n{report}")
    return report
