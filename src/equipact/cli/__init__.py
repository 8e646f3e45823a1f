"""The `equipact` command. Command modules import torch only inside their functions."""

import sys
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from cyclopts import App, CycloptsError

from equipact.cli import audit, check_data, demo, embed, export, measure, rollout, runs, train
from equipact.cli.loading import users_frames
from equipact.cli.repeats import Flag, merge_repeats
from equipact.data.paths import check_weights_format, paths_of
from equipact.data.run_files import check_not_own
from equipact.errors import EquipactError, InputError, ModelError, explaining_memory_errors
from equipact.user_code import file_in, names_file
from equipact.utils.notices import without_repeats

BAD_USAGE, INTERRUPTED = 2, 130
_INPUTS = ("data", "input", "labels", "weights")
_LESS = "Give fewer or smaller inputs, or a smaller model."

app = App(
    name="equipact",
    help="State a symmetry contract once; audit, check, build and train against it.",
    result_action="return_value",
)
app.command(demo.demo, name="demo")
app.command(audit.audit, name="audit")
app.command(audit.discover, name="discover")
app.command(measure.measure, name="measure")
app.command(App(name="train", default_command=train.train, help_flags=[], version_flags=[]))
app.command(runs.evaluate, name="evaluate")
app.command(runs.predict, name="predict")
app.command(runs.card, name="card")
app.command(check_data.check_data, name="check-data")
app.command(rollout.rollout, name="rollout")
app.command(embed.embed, name="embed")
app.command(export.export, name="export")


def run(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. A command returns that status, or None for 0."""
    try:
        with without_repeats(), explaining_memory_errors("running this command", _LESS):
            return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except CycloptsError:
        return BAD_USAGE
    except KeyboardInterrupt:
        return INTERRUPTED
    except (EquipactError, OSError) as error:
        theirs = error.__cause__ if isinstance(error, ModelError) else None
        print(f"error: {error}{users_frames(theirs) if theirs else ''}", file=sys.stderr)
        return BAD_USAGE


def _dispatch(words: list[str]) -> int:
    # `train` learns its flags from the recipe, and applies the same two checks itself.
    if words and words[0] in app and words[0] != "train" and not words[0].startswith("-"):
        words = merge_repeats(words, _flags_of(app[words[0]], words[1:]))
    command, bound, _ = app.parse_args(words, exit_on_error=False)
    _check_inputs(bound.arguments)
    return int(command(*bound.args, **bound.kwargs) or 0)


def _flags_of(command: App, words: list[str]) -> dict[str, Flag]:
    # In `predict --data a.xyz RUN`, the last word is no file.
    run_is_given = bool(words) and (not words[0].startswith("-") or "--run" in words)
    flags: dict[str, Flag] = {}
    for argument in command.assemble_argument_collection():
        count, many = argument.token_count()
        flag = Flag(argument.name, "many" if many else "one" if count else "none")
        if many and run_is_given and argument.name in ("--data", "--labels"):
            flag = Flag(argument.name, "files")
        flags |= dict.fromkeys(argument.names, flag)
    return flags


def _check_inputs(arguments: Mapping[str, Any]) -> None:
    """Name a mistyped path before the command imports torch, which takes seconds."""
    for path in arguments.get("save", ()):
        check_not_own(path)
    if weights := arguments.get("weights"):
        check_weights_format(weights)
    for name in _INPUTS:
        if arguments.get(name) == ():
            raise InputError(f"--{name} needs at least one file.")
    # Torchvision creates the folder of a --dataset.
    given = [] if arguments.get("dataset") else [arguments.get(name) for name in _INPUTS]
    paths = [path for value in given if value for path in paths_of(value)]
    # An --encoder only permits a file to run, and the command says whether it applies at all.
    texts = [v for name, v in arguments.items() if isinstance(v, str) and name != "encoder"]
    for path in [*paths, *map(file_in, filter(names_file, texts))]:
        if not path.exists():
            raise InputError(f"There is no file {path}. Check the path.")


def main() -> None:
    # A pipe on Windows cannot hold every sign that a report uses.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        sys.exit(run())
    except Exception:
        # Python's own status for a crash is 1, which here means "broken".
        traceback.print_exc()
        sys.exit(BAD_USAGE)
