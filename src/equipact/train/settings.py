"""Turn a recipe's name or a TOML file, a preset and overrides into one validated config."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from equipact.data import run_files as files
from equipact.data.paths import paths_of
from equipact.errors import InputError, require_extras, suggest
from equipact.train.config import RESUMABLE, Config
from equipact.train.recipes import RECIPES, find_config, find_recipe
from equipact.train.run import Run, open_run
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

    def check(self, preset: str | None, overrides: Mapping[str, Any], resumed: Run | None) -> None:
        """Name a wrong setting or path before torch is imported, which takes seconds."""
        layers = self._layers(preset, overrides, resumed)
        config = find_config(self.recipe_name).from_layers(*layers)
        check_paths(config)
        if resumed is not None:
            _check_resumable(resumed, config)

    def config(
        self, preset: str | None, overrides: Mapping[str, Any], resumed: Run | None
    ) -> Config:
        """Lay the overrides over the file, over the preset, over the defaults or the old run."""
        recipe, config_type = find_recipe(self.recipe_name), find_config(self.recipe_name)
        layers = self._layers(preset, overrides, resumed)
        chosen = {key: value for layer in layers for key, value in layer.items()}
        require_extras("train", *recipe.extras(chosen))
        if resumed is not None:
            return config_type.from_layers(*layers).with_reader(legacy=resumed.config.legacy_reader)
        if "model" in chosen:
            chosen["model"] = str(chosen["model"]).lower()
        return config_type.from_layers(recipe.defaults(chosen), *layers)

    def _layers(
        self, preset: str | None, overrides: Mapping[str, Any], resumed: Run | None
    ) -> list[Mapping[str, Any]]:
        config_type = find_config(self.recipe_name)
        preset = (preset or self.preset or "").lower()
        if preset and preset not in config_type.presets:
            hint = suggest(preset, config_type.presets)
            raise InputError(f"{self.recipe_name} has no preset {preset!r}. {hint}")
        if resumed is not None and resumed.recipe_name != self.recipe_name:
            raise InputError(
                f"{resumed.folder} is a run of {resumed.recipe_name}, not of {self.recipe_name}."
            )
        return [
            resumed.config.model_dump(exclude={"max_minutes"}) if resumed else {},
            config_type.presets.get(preset, {}),
            _with_absolute_paths(self.settings, config_type, self.base),
            _with_absolute_paths(overrides, config_type, Path()),
        ]


def check_request(
    recipe: str | Path | None,
    out: str | Path,
    *,
    preset: str | None,
    resume: bool,
    overwrite: bool,
    **settings: Any,
) -> tuple[Request, Run | None]:
    """Check all that can be checked without torch. Return the request, and the run to resume."""
    if resume and overwrite:
        raise InputError("Give --resume or --overwrite, not both.")
    folder = Path(out).expanduser()
    resumed = find_resumed(folder, recipe) if resume else None
    request = Request.read(recipe, resumed)
    request.check(preset, settings, resumed)
    if blocking := next((path for path in (folder, *folder.parents) if path.is_file()), None):
        raise InputError(f"--out must be a folder, and {blocking} is a file.")
    return request, resumed


def find_resumed(folder: Path, recipe: str | Path | None) -> Run | None:
    """Return the run to resume. With a recipe and no run yet, a requeued job starts afresh."""
    return open_run(folder) if recipe is None or (folder / files.RECORD).exists() else None


def check_unused(folder: Path) -> None:
    if (folder / files.RECORD).exists():
        raise InputError(
            f"{folder} already holds a run. Continue it with --resume, replace it with "
            "--overwrite, or give another --out."
        )
    if taken := [name for name in files.FILES if (folder / name).exists()]:
        raise InputError(
            f"{folder} has {', '.join(taken)}, which a run would replace. Allow that with "
            "--overwrite, or give another --out."
        )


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
        paths = paths_of(given) if (given := getattr(config, name)) else ()
        if path := next((path for path in paths if not path.exists()), None):
            # TOML reads the \t of "data\train.xyz" as a tab.
            hint = "" if str(path).isprintable() else " In TOML, write / between folders."
            raise InputError(f"--{name.replace('_', '-')}: {path} does not exist.{hint}")


def _with_absolute_paths(
    settings: Mapping[str, Any], config_type: type[Config], base: Path
) -> dict[str, Any]:
    absolute = dict(settings)
    for key, value in settings.items():
        paths = value if isinstance(value, list | tuple) else [value]
        if key in config_type.path_fields() and all(isinstance(p, str | Path) for p in paths):
            if not paths or "" in paths:
                raise InputError(f"Setting {key!r} is empty. Give a path, or leave it out.")
            found = [(base / Path(path).expanduser()).resolve() for path in paths]
            absolute[key] = found if len(found) > 1 else found[0]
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
