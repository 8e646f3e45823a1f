"""The settings of `property` and `qm9`."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from equipact.train.config import Files, Optimizer, Share
from equipact.train.configs.networks import STRUCTURE_SUFFIXES, NetworkConfig

PAPER = {
    **{"features": 128, "layers": 7, "cutoff": 0, "radial": 0, "pool": "mlp", "sum_divisor": 1},
    **{"optimizer": "adam", "lr": 1e-3, "weight_decay": 1e-16, "warmup": 0, "clip": 0},
    **{"batch_size": 96, "epochs": 1000, "validations": 1000, "model": "egnn", "gate": True},
}
MOLECULES, VALIDATED, TESTED = 130_831, 17_748, 13_083  # in the paper


class MoleculeConfig(NetworkConfig):
    prediction_suffixes: ClassVar = STRUCTURE_SUFFIXES

    model: Literal["egnn", "schnet", "tfn", "many_body", "gnn"] = "schnet"
    """The graph network. Radial Field has no features, so it cannot tell elements apart."""
    cutoff: NonNegativeFloat = 5.0
    """Neighbour radius, in Å or in the file's unstated unit; 0 joins all atoms of a molecule."""
    radial: NonNegativeInt = 32
    """Radial basis functions; 0 gives EGNN the paper's bare d², and others their own default."""
    max_order: PositiveInt = 2
    """The highest order l of spherical harmonics, for many_body and tfn."""
    sum_divisor: PositiveFloat = 3.0
    """What summed messages are divided by."""
    gate: bool = False
    """Gate EGNN's messages."""
    pool: Literal["auto", "sum", "mean", "attention", "mlp"] = "auto"
    """How atoms make up a frame's label. auto: sum if the label grows with size, else attention."""
    optimizer: Optimizer = "soap"
    lr: PositiveFloat = 5e-3


class PropertyConfig(MoleculeConfig):
    """Learn a scalar, vector or tensor label from your own structures."""

    presets: ClassVar = {"paper": PAPER}
    file_fields: ClassVar = ("labels",)

    data: Files
    """A file or folder of labelled structures."""
    model: Literal["egnn", "schnet", "tfn", "many_body", "gnn"] = "schnet"
    """The graph network. Unless given, many_body for a vector on each atom."""
    target: str | None = None
    """The label's key, per frame or per atom. Leave it out to see the keys."""
    labels: Files | None = None
    """A CSV file with the target, if the structures lack it. One column may name them."""
    law: str | None = None
    """scalar, vector, voigt, tensor(2), pseudoscalar, pseudovector or N*scalar. Else by shape."""
    unit: str = ""
    """The label's unit, in files that state none."""
    steps: PositiveInt | None = 2000
    batch_size: PositiveInt = 16
    validations: PositiveInt | None = 20

    def for_other_files(self, given: Mapping[str, Any]) -> Self:
        # The table that the run was trained with says nothing about other data.
        return super().for_other_files({"labels": None, **given})


class QM9Config(MoleculeConfig):
    """Learn one of the twelve properties of QM9's small organic molecules."""

    presets: ClassVar = {"paper": {**PAPER, "validation_samples": VALIDATED}}

    data: Files
    """A folder of QM9's own files (doi:10.6084/m9.figshare.978904), or a packed npz of them."""
    model: Literal["egnn", "schnet", "tfn", "many_body", "gnn"] = "many_body"
    """The graph network."""
    target: Literal[
        "homo", "lumo", "gap", "mu", "alpha", "r2", "zpve", "U0", "U", "H", "G", "Cv"
    ] = "homo"
    """The property to learn. U0, U, H and G are taken less the energies of the free atoms."""
    validation_samples: NonNegativeInt = 2000
    """Validate on at most this many samples. With none, the last weights are kept."""
    validation_share: Share = VALIDATED / MOLECULES
    test_share: Share = TESTED / MOLECULES
    cutoff: NonNegativeFloat = 4.0
    steps: PositiveInt | None = 12_000
    validations: PositiveInt | None = 10
