"""The irreducible representations of O(3)."""

import re
from dataclasses import dataclass
from typing import final

from torch import Tensor

from equipact.errors import ContractError
from equipact.groups import Element, Group
from equipact.groups.element import Array, matrix_of
from equipact.laws.batched import BatchedElements, multiply_each
from equipact.laws.harmonics import MAX_ORDER, wigner
from equipact.laws.rep import Rep, Sum, direct_sum
from equipact.utils.arguments import whole_number

__all__ = ["irreps"]

_TERM = re.compile(r"(?:(\d{1,9})\s*x\s*)?(\d{1,3})([eoy])")


@final
@dataclass(frozen=True, repr=False)
class Wigner(Rep):
    """2l + 1 components for `order` l. Inversion multiplies them by `parity`."""

    order: int
    parity: int

    def size(self, group: Group) -> int:
        if group.dim != 3:
            raise ContractError(
                f"irreps(...) needs a group of 3 dimensions, not {group}. In 2-D use irrep(k)."
            )
        return 2 * self.order + 1

    def matrix(self, g: Element) -> Array:
        return wigner(self.order, g.det * matrix_of(g)) * (self.parity if g.det < 0 else 1)

    def transform_batch(self, gs: BatchedElements, value: Tensor) -> Tensor:
        if gs.matrix is None or gs.det is None:
            return value
        det = gs.det[:, None, None]
        matrices = wigner(self.order, det * gs.matrix)
        return multiply_each(matrices if self.parity > 0 else det * matrices, value)

    @property
    def polynomial_degree(self) -> int:
        return self.order

    @property
    def spherical(self) -> tuple[int, int]:
        return self.order, self.parity

    def without_parity(self) -> Rep:
        return Wigner(self.order, (-1) ** self.order)

    def __str__(self) -> str:
        return self.sum_text([(1, self)])

    @staticmethod
    def sum_text(fields: list[tuple[int, Rep]]) -> str:
        terms = (
            f"{copies}x{field.order}{'e' if field.parity > 0 else 'o'}"
            for copies, field in fields
            if isinstance(field, Wigner)
        )
        return f'irreps("{"+".join(terms)}")'


def irreps(text: object) -> Sum:
    """Wigner blocks in e3nn's notation, basis and layout. An `e3nn.o3.Irreps` works too.

    >>> irreps("2x0e + 1o")
    irreps("2x0e+1x1o")
    """
    fields = []
    for term in str(text).lower().split("+"):
        if not (match := _TERM.fullmatch(term.strip())):
            raise ContractError(f'Cannot read the irrep {term[:40]!r}. Write irreps("2x0e+1x1o").')
        order = whole_number("The order l", int(match[2]), 0, MAX_ORDER, ContractError)
        parity = {"e": 1, "o": -1, "y": (-1) ** order}[match[3]]
        fields.append((int(match[1] or 1), Wigner(order, parity)))
    return direct_sum(fields)
