"""The table of recipes. Each is imported only when it is used."""

import pkgutil
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from equipact.errors import InputError, suggest

if TYPE_CHECKING:
    from equipact.train.config import Config
    from equipact.train.recipe import Recipe

# name: its class in this package, and the class of its settings in `configs`
_BUILT_IN = {
    "nbody": ("nbody:NBodyRecipe", "graphs:NBodyConfig"),
    "qm9": ("qm9:QM9", "molecules:QM9Config"),
    "property": ("property:Property", "molecules:PropertyConfig"),
    "forces": ("forces:Forces", "forces:ForcesConfig"),
    "autoencoder": ("autoencoder:Autoencoder", "graphs:AutoencoderConfig"),
    "star": ("star:Star", "images:StarConfig"),
    "rotated-digits": ("rotated_digits:RotatedDigits", "images:RotatedDigitsConfig"),
    "classify": ("classify:Classify", "images:ClassifyConfig"),
    "segment": ("segment:Segment", "images:SegmentConfig"),
}
RECIPES = {name: f"{__name__}.{recipe}" for name, (recipe, _) in _BUILT_IN.items()}
RECIPES |= {
    e.name: e.value for e in entry_points(group="equipact.recipes") if e.name not in RECIPES
}


def find_recipe(name: str) -> "type[Recipe[Any]]":
    """Import a built-in recipe, or one that an installed package declares as an entry point."""
    if name not in RECIPES:
        raise InputError(f"There is no recipe {name!r}. {suggest(name, RECIPES)}")
    recipe: type[Recipe[Any]] = pkgutil.resolve_name(RECIPES[name])
    return recipe


def find_config(name: str) -> "type[Config]":
    """Import the class of a recipe's settings. For a built-in recipe, that imports no torch."""
    config_type: type[Config] = (
        pkgutil.resolve_name(f"equipact.train.configs.{_BUILT_IN[name][1]}")
        if name in _BUILT_IN
        else find_recipe(name).config_type
    )
    return config_type
