"""Turn a recipe's name or a TOML file, a preset and overrides into one validated config."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from equipact.errors import InputError, require_extras, suggest
from equipact.train.config import RESUMABLE, Config
from equipact.train.recipes import RECIPES, find_recipe
from equipact.train.run import Run
from equipact.user_code import file_in, is_same_factory, names_file, with_file

MAX_FILE_BYTES = 1_000_000


@dataclass(frozen=True)
class Request:
    """What the first argument of `equipact train` asks for. Paths are relative to `base`."""

    recipe_name: str
    preset: str | None
    settings: Mapping[str, Any]
    base: Path

    @classmethod
    def read(cls, recipe: str | Path | None, resumed: Run | None) -> Self:
        if recipe is None:
            if resumed is None:
                raise InputError(f"Name a TOML file or a recipe: {', '.join(RECIPES)}.")
            recipe = resumed.recipe_name
        path = Path(recipe).expanduser()
        if path.suffix.lower() != ".toml":
            if path.suffix and path.is_file():
                raise InputError(
                    f"{path} is neither a recipe nor a file of settings, which ends in .toml. "
                    f"Data goes after a recipe and --data. The recipes are {', '.join(RECIPES)}."
                )
            return cls(str(recipe).lower(), None, {}, Path())
        settings = _read_toml(path)
        if "recipe" not in settings:
            raise InputError(f'{path} needs a line recipe = "...", of: {", ".join(RECIPES)}.')
        name, preset = settings.pop("recipe"), settings.pop("preset", None)
        return cls(str(name).lower(), preset and str(preset), settings, path.parent)

    def config(
        self, preset: str | None, overrides: Mapping[str, Any], resumed: Run | None
    ) -> Config:
        """Lay the overrides over the file, over the preset, over the defaults or the old run."""
        recipe = find_recipe(self.recipe_name)
        config_type: type[Config] = recipe.config_type
        preset = (preset or self.preset or "").lower()
        if preset and preset not in recipe.presets:
            raise InputError(
                f"{self.recipe_name} has no preset {preset!r}. {suggest(preset, recipe.presets)}"
            )
        layers = [
            recipe.presets.get(preset, {}),
            _with_absolute_paths(self.settings, config_type, self.base),
            _with_absolute_paths(overrides, config_type, Path()),
        ]
        before = resumed.config.model_dump(exclude={"max_minutes"}) if resumed else {}
        chosen = {key: value for layer in (before, *layers) for key, value in layer.items()}
        require_extras("train", *recipe.extras(chosen))
        if resumed is None:
            if "model" in chosen:
                chosen["model"] = str(chosen["model"]).lower()
            return config_type.from_layers(recipe.defaults(chosen), *layers)
        if resumed.recipe_name != self.recipe_name:
            raise InputError(
                f"{resumed.folder} is a run of {resumed.recipe_name}, not of {self.recipe_name}."
            )
        config = config_type.from_layers(before, *layers)
        _check_resumable(resumed, config)
        return config


def _read_toml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path}: a file of settings is limited to {MAX_FILE_BYTES:,} bytes.")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML in UTF-8: {error}.\n"
            'Text goes in straight quotes, and paths take forward slashes: data = "sets/train.xyz".'
        ) from error
    settings: dict[str, Any] = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if isinstance(value, dict):
            raise InputError(f"{path}: settings have no sections. Remove the line [{key}].")
        if name in settings:
            raise InputError(f"{path} sets {name} twice. Keep one.")
        settings[name] = value
    return settings


def check_paths(config: Config) -> None:
    for name in config.path_fields():
        path = getattr(config, name)
        if path is not None and not path.exists():
            # TOML reads the \t of "data\train.xyz" as a tab.
            hint = "" if str(path).isprintable() else " In TOML, write / between folders."
            raise InputError(f"--{name.replace('_', '-')}: {path} does not exist.{hint}")


def _with_absolute_paths(
    settings: Mapping[str, Any], config_type: type[Config], base: Path
) -> dict[str, Any]:
    if empty := [key for key in config_type.path_fields() if settings.get(key) == ""]:
        raise InputError(f"Setting {empty[0]!r} is empty. Give a path, or leave it out.")
    absolute = dict(settings)
    for key, value in settings.items():
        if key in config_type.path_fields() and isinstance(value, str | Path):
            absolute[key] = (base / Path(value).expanduser()).resolve()
        elif key in config_type.factory_fields and isinstance(value, str) and names_file(value):
            absolute[key] = with_file(value, (base / file_in(value)).resolve())
    return absolute


def _check_resumable(run: Run, config: Config) -> None:
    # Data may move: its contents are compared later.
    free = RESUMABLE.union(config.path_fields())
    before = run.config.model_dump()
    free |= {key for key, new in config.factories().items() if is_same_factory(new, before[key])}
    changed = [
        f"{key} from {before[key]!r} to {value!r}"
        for key, value in config.model_dump().items()
        if key not in free and value != before[key]
    ]
    if changed:
        raise InputError(
            f"--resume cannot change {', '.join(changed)}. Leave that out to continue "
            f"{run.folder}, or give a new --out."
        )
