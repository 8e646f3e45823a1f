"""The `equipact` command. Command modules import torch only inside their functions."""

import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError

from equipact.cli import embed, runs, train
from equipact.errors import EquipactError

BAD_USAGE = 2

app = App(
    name="equipact",
    help="State a symmetry contract once; audit, check, build and train against it.",
    result_action="return_value",
)
app.command(App(name="train", default_command=train.train, help_flags=[], version_flags=[]))
app.command(runs.evaluate, name="evaluate")
app.command(runs.predict, name="predict")
app.command(runs.card, name="card")
app.command(embed.embed, name="embed")
app.command(embed.export, name="export")


def run(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. A command returns that status, or None for 0."""
    try:
        return int(app(arguments, exit_on_error=False) or 0)
    except CycloptsError:
        return BAD_USAGE
    except (EquipactError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_USAGE


def main() -> None:
    sys.exit(run())
