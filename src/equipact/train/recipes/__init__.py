"""The table of recipes. Each is imported only when it is used."""

import importlib
from typing import TYPE_CHECKING, Any

from equipact.errors import InputError, suggest

if TYPE_CHECKING:
    from equipact.train.recipe import Recipe

# name: "module in this package:class"
RECIPES = {
    "nbody": "nbody:NBody",
    "qm9": "qm9:QM9",
    "property": "property:Property",
    "forces": "forces:Forces",
    "autoencoder": "autoencoder:Autoencoder",
    "star": "star:Star",
    "rotated-digits": "rotated_digits:RotatedDigits",
    "classify": "classify:Classify",
}


def find_recipe(name: str) -> "type[Recipe[Any]]":
    """Import the recipe of this name."""
    if name not in RECIPES:
        raise InputError(f"There is no recipe {name!r}. {suggest(name, RECIPES)}")
    module, _, attribute = RECIPES[name].partition(":")
    recipe: type[Recipe[Any]] = getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
    return recipe
