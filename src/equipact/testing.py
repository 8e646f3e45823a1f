"""Guarding a symmetry in a test."""

from typing import Any

from equipact.auditor import Report, audit
from equipact.auditor.verdicts.tolerance import Tolerances
from equipact.contracts import Contract
from equipact.errors import InputError
from equipact.measurement import Measurement, measure

__all__ = ["assert_equivariant", "assert_symmetry_error"]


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


def assert_symmetry_error(
    model: Any,
    contract: Contract | str,
    examples: Any,
    tolerance: Tolerances,
    **options: Any,
) -> Measurement:
    """Measure the model, and fail unless each error's whole interval is within the tolerance.

    A number bounds `symmetry_rmse` as a share of the output's spread, and `Tolerance(absolute=)`
    in its own units. A dict or tuple gives one for each output. The options are those of `measure`.

    >>> import torch
    >>> biased, vectors = lambda v: v + 0.001, torch.randn(20, 3)
    >>> contract = Contract("O(3)", "vector", "vector")
    >>> assert_symmetry_error(biased, contract, vectors, tolerance=0.01, budget=200).status
    0
    """
    __tracebackhide__ = True
    report = measure(model, contract, examples, tolerance=tolerance, **options)
    if not report.tolerances:
        raise InputError("Give a tolerance for at least one output. Without one nothing can fail.")
    if report.status != 0:
        raise AssertionError(f"\n{report}")
    return report
