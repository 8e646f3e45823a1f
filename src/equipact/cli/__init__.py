"""The `equipact` command. Command modules import torch only inside their functions."""

import sys
import traceback
from collections.abc import Sequence

from cyclopts import App, CycloptsError

from equipact.cli import audit, check_data, demo, embed, export, measure, rollout, runs, train
from equipact.cli.loading import users_frames
from equipact.errors import EquipactError, ModelError

BAD_USAGE = 2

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
        return int(app(arguments, exit_on_error=False) or 0)
    except CycloptsError:
        return BAD_USAGE
    except (EquipactError, OSError) as error:
        theirs = error.__cause__ if isinstance(error, ModelError) else None
        print(f"error: {error}{users_frames(theirs) if theirs else ''}", file=sys.stderr)
        return BAD_USAGE


def main() -> None:
    # A pipe on Windows cannot hold every sign that a report uses.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        sys.exit(run())
    except Exception:
        # Python's own status for a crash is 1, which here means "broken".
        traceback.print_exc()
        sys.exit(BAD_USAGE)
