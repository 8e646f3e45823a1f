"""The part of the labels that depends on the pose: how large it is, where, and about which axis."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from equipact.datacheck.evidence import Copies, Evidence
from equipact.datacheck.factors import View
from equipact.datacheck.regression import Ridge
from equipact.groups.element import Array


class PoseTerm:
    """A regression of what the shape left unexplained on features of the posed sample."""

    def __init__(self, evidence: Evidence) -> None:
        self.factor, self.packed = evidence.factor, evidence.packed
        self.fits = []
        for label, residual in zip(self.packed.labels, evidence.residuals(), strict=True):
            real = self.packed.mask[:, : residual.shape[1]] > 0
            posed = self.factor.carry(label, residual, self.factor.poses)
            self.fits.append(Ridge.fit(_features(evidence.real, residual)[real], posed[real]))

    def moved_back(self, poses: Tensor, view: View | None = None) -> list[Tensor]:
        """Return the term of each label in these poses. A true law would make it constant."""
        view = view or self.factor.view(poses)
        return [
            self.factor.carry(label, fit(_features(view, label.values)), poses, back=True)
            * self.packed.mask[:, : label.values.shape[1], None]
            for label, fit in zip(self.packed.labels, self.fits, strict=True)
        ]

    def sizes(self, copies: Copies) -> tuple[float, Tensor]:
        """Return its root mean square over poses, and its size in each real sample."""
        effect, sizes = -1.0, torch.empty(0)
        for label in zip(*map(self.moved_back, copies.poses, copies.views), strict=True):
            terms = torch.stack(label)
            overall = float(self.packed.pooled(terms.var(0))[copies.rows].mean().sqrt())
            if overall > effect:
                own = self.packed.pooled((terms[0] - terms.mean(0)).square())
                effect, sizes = overall, own.mean(1).sqrt()
        return effect, sizes

    def axis(self) -> tuple[float, ...]:
        def turned(matrix: Array) -> Array:
            terms = self.moved_back(torch.from_numpy(matrix) @ self.factor.poses)
            return torch.cat([term.flatten() for term in terms]).double().numpy()

        return steadiest_axis(turned, 0.3)


def steadiest_axis(turned: Callable[[Array], Array], angle: float) -> tuple[float, ...]:
    """Return the axis about which small rotations change `turned(matrix)` least."""
    steps = Rotation.from_rotvec(angle * np.eye(3)).as_matrix()
    slopes = np.array([turned(step) - turned(step.T.copy()) for step in steps])
    # Each number counts about alike, so that a few chaotic ones do not decide.
    lengths = np.linalg.norm(slopes, axis=0)
    slopes /= lengths + np.quantile(lengths, 0.9) + 1e-300
    axis = np.linalg.eigh(slopes @ slopes.T)[1][:, 0]
    return tuple((axis * np.sign(max(axis, key=abs))).tolist())


def _features(view: View, label: Tensor) -> Tensor:
    if label.shape[1] == 1:
        return torch.cat(view.families, 1)[:, None]
    return torch.cat([view.nodes, view.whole[0][:, None].expand(-1, label.shape[1], -1)], 2)
