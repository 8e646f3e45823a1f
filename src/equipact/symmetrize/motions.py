"""Old names, until the data check has moved to `equipact.laws.BatchedElements`."""

from torch import Tensor

from equipact.groups import Group
from equipact.laws import BatchedElements, Law


class Motions(BatchedElements):
    def take(self, indices: Tensor) -> "Motions":
        return Motions(**vars(super().take(indices)))

    @classmethod
    def linear(cls, group: Group, matrix: Tensor) -> "Motions":
        return cls(**vars(BatchedElements.linear(group, matrix)))

    def act(self, law: Law, value: Tensor) -> Tensor:
        return law.transform_batch(self, value)


def is_moved(law: Law, group: Group) -> bool:
    return law.is_moved(group)


def primitives(law: Law) -> list[Law]:
    return list(law.primitives)


def with_sample_axis(law: Law) -> Law:
    return law.with_sample_axis()
