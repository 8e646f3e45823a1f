"""A representation of a finite group, given by the user's own matrices."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, final

import numpy as np

from equipact.errors import ContractError
from equipact.groups import Element, Group, parse_group
from equipact.groups.closure import fingerprint
from equipact.groups.element import Array, matrix_of
from equipact.groups.generated import matrices_text
from equipact.laws.rep import Rep

__all__ = ["representation"]

MAX_SIZE = 1_024
MAX_ENTRIES = 2**25  # in the matrices of all elements together
_EXACT = 1e-10  # a larger error in the matrices would be blamed on the model
_ROUNDED = 1e-3  # a smaller one comes from their digits, not from a wrong matrix


@final
@dataclass(frozen=True, repr=False)
class Representation(Rep):
    """`entries` holds one (width, width) float64 matrix for each of `group.generators()`."""

    group: Group
    width: int
    entries: bytes

    @property
    def images(self) -> Array:
        return np.frombuffer(self.entries).reshape(-1, self.width, self.width)

    def size(self, group: Group) -> int:
        return self.width

    def matrix(self, g: Element) -> Array:
        if g.matrix is None:
            return np.eye(self.width)
        if (found := _table(self).get(fingerprint(g.matrix))) is None:
            raise ContractError(f"it has no matrix for a {g.describe()}, only for {self.group}.")
        return found

    def check_group(self, group: Group) -> None:
        linear = group.linear
        if linear and not (
            linear.is_finite
            and all(fingerprint(matrix_of(g)) in _table(self) for g in linear.elements())
        ):
            raise ContractError(
                f"its matrices are for {self.group}. Use that group, or a subgroup."
            )

    def __str__(self) -> str:
        images = self.images
        order, signs = np.abs(images).argmax(2), images.sum(2)
        if (np.abs(signs) == 1).all() and np.array_equal(images, _signed(order, signs)):
            text = f", signs={signs.astype(int).tolist()}" if (signs < 0).any() else ""
            return f"representation({self.group}, order={order.tolist()}{text})"
        return f"representation({self.group}, {matrices_text(images.tolist())})"


def representation(
    group: str | Group, matrices: Any = None, *, order: Any = None, signs: Any = None
) -> Representation:
    """The law `v -> rho(g) v` of a finite group, from rho of each of its generators.

    The generators are: for C(n) the rotation by 360°/n; for D(n) that and then the reflection
    that reverses x, and for D(1) the reflection alone; for `eq.generated`, its matrices; for
    `Cube`, the quarter turn about z, the cycle x -> y -> z, and for Cube(48) the reflection that
    reverses x. In place of `matrices`, a signed permutation can be given as
    `(rho v)[i] = signs[i] * v[order[i]]`.

    >>> hips = representation("D(1)", [[[0, -1], [-1, 0]]])  # swapped, and the other way round
    >>> hips
    representation(D(1), order=[[1, 0]], signs=[[-1, -1]])
    """
    whole = parse_group(group)
    linear = whole.linear or whole
    count, images = len(linear.generators()), _read(matrices, order, signs)
    if len(images) == count + 1 and np.array_equal(images[0], np.eye(images.shape[1])):
        # D(1) may be given as any D(n), with the identity for its rotation.
        images = images[str(linear).startswith("D(1") and count == 1 :]
    if len(images) != count:
        generators = "; ".join(Element(matrix).describe() for matrix in linear.generators())
        raise ContractError(
            f"{linear} needs {count} matrices, one for each generator ({generators}); "
            f"got {len(images)}."
        )
    if len(linear.elements()) * images[0].size > MAX_ENTRIES:
        raise ContractError(
            f"The matrices of all elements pass {MAX_ENTRIES:,} entries, the limit."
        )
    law = Representation(linear, images.shape[1], (images + 0.0).tobytes())
    _table(law)
    return law


def _read(matrices: Any, order: Any, signs: Any) -> Array:
    if (matrices is None) == (order is None) or (order is None and signs is not None):
        raise ContractError("Give either matrices, or `order` with optional `signs`.")
    try:
        given = np.array([np.asarray(part) for part in (matrices if order is None else order)])
        if given.shape[-1] > MAX_SIZE:
            raise ContractError(f"A representation has at most {MAX_SIZE:,} components.")
        if order is not None:
            given = _signed(np.atleast_2d(given), np.asarray(1 if signs is None else signs))
        images = given.astype(float, casting="safe").reshape(-1, *given.shape[-2:])
    except ContractError:
        raise
    except (TypeError, ValueError, IndexError):
        images = np.zeros(0)
    if images.ndim != 3 or images.shape[1] != images.shape[2] or not np.isfinite(images).all():
        raise ContractError(
            "representation() needs real square matrices of one size, or an `order` that counts "
            "from 0 with as many `signs`."
        )
    return images


def _signed(order: Array, signs: Array) -> Array:
    return np.asarray(
        np.eye(order.shape[1])[order] * np.broadcast_to(signs, order.shape)[..., None]
    )


@lru_cache(maxsize=32)
def _table(law: Representation) -> dict[bytes, Array]:
    """rho of each element by its fingerprint, after checking rho(g h) = rho(g) rho(h)."""
    generators = law.group.generators()
    pairs = [(np.eye(len(generators[0])), np.eye(law.width))]
    table = {fingerprint(pairs[0][0]): pairs[0][1]}
    for element, image in pairs:
        for generator, factor in zip(generators, law.images, strict=True):
            product, matrix = generator @ element, factor @ image
            known = table.setdefault(fingerprint(product), matrix)
            if known is matrix:
                pairs.append((product, matrix))
            elif not (error := np.abs(known - matrix).max()) <= _EXACT:
                words = Element(product).describe()
                remedy = "Check their order and signs: a reflection's must square to the identity."
                raise ContractError(
                    f"These matrices do not multiply as {law.group} does: two products that both "
                    f"stand for {words} differ by {error:.1e}. "
                    + ("Give them to full float64 precision." if error < _ROUNDED else remedy)
                )
    return table
