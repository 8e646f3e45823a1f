"""The part of the labels that depends on the pose: how large it is, where, and about which axis."""

import torch
from torch import Tensor

from equipact.datacheck.stats.features import PENALTIES, ridge
from equipact.datacheck.stats.robust import NOISY_ANGLE, symmetry_axis
from equipact.datacheck.stored.factor_tests import Copies, FactorTests
from equipact.datacheck.stored.factors import View
from equipact.groups.element import Array


class PoseTerm:
    """A regression of what the shape left unexplained on features of the posed sample."""

    def __init__(self, evidence: FactorTests) -> None:
        self.factor, self.packed = evidence.factor, evidence.packed
        self.fits = []
        for label, residual in zip(self.packed.labels, evidence.residuals(), strict=True):
            real = self.packed.mask[:, : residual.shape[1]] > 0
            posed = self.factor.carry(label, residual, self.factor.poses)
            fit = ridge(_features(evidence.real, residual)[real], posed[real])
            self.fits.append(fit.predictor(fit.leave_one_out(PENALTIES)[0]))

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
        def rotated(matrix: Array) -> Array:
            terms = self.moved_back(torch.from_numpy(matrix) @ self.factor.poses)
            return torch.cat([term.flatten() for term in terms]).double().numpy()

        return symmetry_axis(rotated, NOISY_ANGLE)


def _features(view: View, label: Tensor) -> Tensor:
    if label.shape[1] == 1:
        return torch.cat(view.families, 1)[:, None]
    return torch.cat([view.nodes, view.whole[0][:, None].expand(-1, label.shape[1], -1)], 2)
