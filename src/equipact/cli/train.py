"""`equipact train`. Its flags are the fields of the chosen recipe's config."""

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NoReturn, get_args, get_origin

from cyclopts import Parameter

from equipact.cli.repeats import Flag, merge_repeats
from equipact.errors import InputError, suggest
from equipact.train.recipes import RECIPES, find_config

if TYPE_CHECKING:
    from equipact.train.config import Config

_RANKS = {"LOCAL_RANK", "SLURM_PROCID"}
_SWITCHES = {
    "--resume": "Go on from the checkpoint in DIR. The recipe may be left out.",
    "--overwrite": "Replace the run in DIR.",
    "--quiet": "Show no progress.",
    "--json": "Print the results as JSON.",
}
COMMON_FLAGS = ("--out", "--preset", *_SWITCHES)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See: equipact train RECIPE --help")

    def flags(self) -> dict[str, Flag]:
        return {
            name: Flag(a.dest, "none" if a.nargs == 0 else "many" if a.nargs == "+" else "one")
            for a in self._actions
            for name in a.option_strings
        }


def train(*arguments: Annotated[str, Parameter(allow_leading_hyphen=True)]) -> int:
    """Train a recipe, or what a TOML file describes. See `equipact train RECIPE --help`."""
    recipe = arguments[0] if arguments and not arguments[0].startswith("-") else None
    flags = [_respell(flag) for flag in (arguments[1:] if recipe else arguments)]
    parser = _common_parser()
    common = parser.parse_known_args(flags)[0]
    if recipe is None and (common.help or not flags):
        parser.print_help()
        return 0 if common.help else 2

    from equipact.train.settings import Request, check_request, check_unused, find_resumed

    if common.out is None and not common.help:
        parser.error("--out is required: the folder to write the run to")
    resumed = find_resumed(common.out, recipe) if common.resume and common.out else None
    config_type = find_config(Request.read(recipe, resumed).recipe_name)
    _add_settings(parser, config_type)
    if common.help:
        presets = ", ".join(config_type.presets) or "none"
        parser.description = f"{config_type.summary()} Presets: {presets}."
        parser.print_help()
        return 0
    settings = _parse(parser, flags, config_type)
    progress = not settings.pop("quiet")
    del settings["json"]
    check_request(recipe, **settings)
    # With several processes the first checks this for all, since it is about to fill the folder.
    if not (resumed or common.overwrite or os.environ.keys() & _RANKS):
        check_unused(common.out.expanduser())

    from equipact.render import to_json, to_text
    from equipact.train import pipeline
    from equipact.train.card import describe_result
    from equipact.train.engine import Interrupted, is_leader
    from equipact.train.storage import SIGNALLED

    try:
        metrics = pipeline.train(recipe, progress=progress, **settings)
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        return SIGNALLED + stop.signal_number
    if is_leader():
        print(to_json(metrics) if common.json else to_text(describe_result(common.out, metrics)))
    return 0


def _common_parser() -> _Parser:
    parser = _Parser(
        usage="equipact train RECIPE_OR_TOML --out DIR [--SETTING VALUE ...]",
        description=f"Recipes: {', '.join(RECIPES)}. "
        "For a recipe's settings, run: equipact train RECIPE --help",
        add_help=False,
        allow_abbrev=False,
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="The run folder to write.")
    parser.add_argument("--preset", metavar="NAME", help="Named settings, such as paper.")
    for flag, text in _SWITCHES.items():
        parser.add_argument(flag, action="store_true", help=text)
    parser.add_argument("-h", "--help", action="store_true", help="Show this text.")
    return parser


def _add_settings(parser: _Parser, config_type: "type[Config]") -> None:
    """Add a flag for each field. Values stay text, for the config to convert and to check."""
    from equipact.train.config import Config

    own, shared = parser.add_argument_group("recipe"), parser.add_argument_group("training")
    for name, field in config_type.model_fields.items():
        text = config_type.describe(name)
        if get_origin(field.annotation) is Literal:
            text += f" One of: {', '.join(map(str, get_args(field.annotation)))}."
        if field.is_required():
            text += " Required."
        elif field.default not in (None, ""):
            text += f" Default: {field.default}."
        options: dict[str, Any] = {"metavar": "X"}
        if field.annotation is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif name not in config_type.run_fields and (
            name in config_type.path_fields() or get_origin(field.annotation) in (list, tuple)
        ):
            options |= {"nargs": "+", "action": "extend"}
            text += " Takes several."
        (shared if name in Config.model_fields else own).add_argument(
            flag_of(name),
            default=argparse.SUPPRESS,
            help=text.replace("%", "%%"),
            **options,
        )


def flag_of(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def _respell(flag: str) -> str:
    name, equals, value = flag.partition("=")
    return name.lower().replace("_", "-") + equals + value if name.startswith("--") else flag


def _parse(parser: _Parser, flags: list[str], config_type: "type[Config]") -> dict[str, Any]:
    parsed, unknown = parser.parse_known_args(merge_repeats(flags, parser.flags()))
    if unknown:
        known = [*map(flag_of, config_type.model_fields), *COMMON_FLAGS]
        word = unknown[0].partition("=")[0]
        if not word.startswith("-"):
            parser.error(f"{word!r} belongs to no flag; a data file goes after --data")
        raise InputError(f"There is no flag {word}. {suggest(word, known)}")
    del parsed.help
    return vars(parsed)
