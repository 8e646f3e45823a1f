"""The table of recipes. Each is imported only when it is used."""

import pkgutil
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from equipact.errors import InputError, suggest

if TYPE_CHECKING:
    from equipact.train.recipe import Recipe

RECIPES = {
    "nbody": f"{__name__}.nbody:NBodyRecipe",
    "qm9": f"{__name__}.qm9:QM9",
    "property": f"{__name__}.property:Property",
    "forces": f"{__name__}.forces:Forces",
    "autoencoder": f"{__name__}.autoencoder:Autoencoder",
    "star": f"{__name__}.star:Star",
    "rotated-digits": f"{__name__}.rotated_digits:RotatedDigits",
    "classify": f"{__name__}.classify:Classify",
}
RECIPES |= {
    e.name: e.value for e in entry_points(group="equipact.recipes") if e.name not in RECIPES
}


def find_recipe(name: str) -> "type[Recipe[Any]]":
    """Import a built-in recipe, or one that an installed package declares as an entry point."""
    if name not in RECIPES:
        raise InputError(f"There is no recipe {name!r}. {suggest(name, RECIPES)}")
    recipe: type[Recipe[Any]] = pkgutil.resolve_name(RECIPES[name])
    return recipe
