"""State a symmetry contract once; audit, check, build and train against it.

Names resolve on first use, so that `import equipact` does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    # Editors and type checkers cannot follow `__getattr__`.
    from equipact import (
        data,
        datacheck,
        dynamics,
        interop,
        models,
        nn,
        ssl,
        symmetrize,
        testing,
        train,
    )
    from equipact.auditor import *
    from equipact.contracts import *
    from equipact.datacheck import *
    from equipact.errors import *
    from equipact.groups import *
    from equipact.interop import accelerate as accelerate
    from equipact.laws import *
    from equipact.measurement import *
    from equipact.symmetrize import *
    from equipact.train import load as load

_SUBMODULES = (
    *("nn", "models", "symmetrize", "data", "datacheck"),
    *("dynamics", "interop", "ssl", "testing", "train"),
)
_NAMES = {
    "errors": ("EquipactError", "ContractError", "InputError", "ModelError"),
    "groups": (
        *("Element", "Group", "generated"),
        *("SO", "O", "T", "SE", "E", "C", "D", "S", "Shift", "Scale", "Cube", "Lorentz"),
    ),
    "laws": (
        *("Law", "scalar", "pseudoscalar", "point", "vector", "pseudovector", "tensor", "voigt"),
        *("cell", "irreps", "irrep", "regular", "quotient", "index", "batch", "image", "labels"),
        *("fixed", "ignore", "custom", "restricted", "representation", "mask"),
        *("rotation", "quaternion", "pose", "box", "keypoint", "tokens"),
    ),
    "contracts": ("Contract", "presets"),
    "auditor": ("audit", "discover", "replay", "Discovery", "Report", "Tolerance"),
    "symmetrize": ("GroupAverage", "FrameAverage", "Relaxed", "RelaxedLayer"),
    "train": ("load",),
    "interop": ("accelerate",),
    "measurement": ("measure", "Measurement"),
    "datacheck": ("check_data", "symmetry_cost"),
}
_HOME = {name: module for module, names in _NAMES.items() for name in names}

__all__ = [*_SUBMODULES, *_HOME]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOME:
        return getattr(importlib.import_module(f"{__name__}.{_HOME[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
