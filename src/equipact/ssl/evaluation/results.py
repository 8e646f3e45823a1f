"""What `evaluate` returns."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from equipact.render import Document, Reportable
from equipact.ssl.evaluation.classifiers import Accuracy
from equipact.ssl.evaluation.detection import Detection
from equipact.ssl.evaluation.equivariance import Equivariance
from equipact.ssl.evaluation.figures import History
from equipact.ssl.evaluation.report import describe
from equipact.ssl.evaluation.specialisation import Specialisation

FORMAT = 1


@dataclass(frozen=True)
class Scores:
    """One encoder's results. What was not asked for is empty or None.

    `few_shot` is by data set, then by shots. `retrieval` is by the space searched ("encoder",
    "expert 1", ...), with a row for each query: its name, then its neighbours'.
    """

    features: int
    transfer: dict[str, Accuracy] = field(default_factory=dict)
    penalties: dict[str, float] = field(default_factory=dict)
    few_shot: dict[str, dict[int, Accuracy]] = field(default_factory=dict)
    detection: Detection | None = None
    equivariance: Equivariance | None = None
    specialisation: Specialisation | None = None
    retrieval: dict[str, list[list[str]]] = field(default_factory=dict)
    history: History = ()

    @property
    def transfer_mean(self) -> float | None:
        percents = [accuracy.percent for accuracy in self.transfer.values()]
        return statistics.fmean(percents) if percents else None


@dataclass(frozen=True)
class Evaluation(Reportable):
    """The scores of some encoders on the same images and views. `str` gives the tables.

    `images` is how many were probed for R, P and redundancy. `notes` say what was left out.
    """

    encoders: dict[str, Scores]
    size: int
    seed: int
    images: int
    notes: Sequence[str] = ()
    thumbnails: Mapping[str, Tensor] = field(default_factory=dict, repr=False, compare=False)

    @property
    def mean_ranks(self) -> dict[str, float]:
        """Each encoder's rank by linear probe, 1 for the best, averaged over the data sets."""
        table = np.array([[a.percent for a in s.transfer.values()] for s in self.encoders.values()])
        if not table.size:
            return {}
        # Equal scores share their ranks.
        ranks = 0.5 + (table > table[:, None]).sum(1) + (table == table[:, None]).sum(1) / 2
        return dict(zip(self.encoders, ranks.mean(1).tolist(), strict=True))

    def to_dict(self) -> dict[str, Any]:
        data = asdict(replace(self, thumbnails={}))
        del data["thumbnails"]
        for name, scores in self.encoders.items():
            data["encoders"][name]["transfer_mean"] = scores.transfer_mean
            data["encoders"][name]["mean_rank"] = self.mean_ranks.get(name)
        return {"format": FORMAT, **data}

    def document(self, *, pictures: bool = True) -> Document:
        return describe(self, pictures=pictures)
