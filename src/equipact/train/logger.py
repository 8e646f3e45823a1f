"""What a run shows while it trains: a progress bar, a CSV file, TensorBoard and a curve."""

import csv
import io
from pathlib import Path
from typing import Any, Self

from rich import progress as bars
from rich.console import Console

from equipact.data.run_files import HISTORY, TENSORBOARD
from equipact.errors import InputError
from equipact.render import plots
from equipact.train.batches import Plan
from equipact.train.checkpoint import LogRow
from equipact.train.storage import write_text


class TrainingLogger:
    """Reports one run. Away from a terminal, a line for each validation replaces the bar."""

    def __init__(self, folder: Path, *, shown: bool, tensorboard: bool) -> None:
        self.folder = folder
        self.console = Console(stderr=True, quiet=not shown, markup=False, highlight=False)
        self._bar = bars.Progress(
            bars.TextColumn("step"),
            bars.MofNCompleteColumn(),
            bars.BarColumn(bar_width=20),
            bars.TimeRemainingColumn(),
            bars.TextColumn("{task.description}{task.fields[validation]}", markup=False),
            console=self.console,
            disable=not (shown and self.console.is_terminal),
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("", validation="")
        self._writer_type = _tensorboard_writer() if tensorboard else None
        self._writer: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
        if self._writer is not None:
            self._writer.close()

    def say(self, text: str) -> None:
        self.console.print(text, soft_wrap=True)

    def start(self, plan: Plan, step: int) -> None:
        self._bar.reset(self._task, total=plan.steps, completed=step, validation="")
        self._bar.start()
        if self._writer_type is not None:
            self._writer = self._writer_type(self.folder / TENSORBOARD, purge_step=step + 1)

    def advance(self, step: int, loss: float) -> None:
        self._bar.update(self._task, completed=step, description=f"loss {loss:.3g}")

    def record(self, history: list[LogRow], monitored: str) -> None:
        """Report the newest row of the history."""
        row = history[-1]
        write_history(self.folder, history)
        score = (
            f"  {monitored.replace('_', ' ', 1)} {row[monitored]:.4g}" if monitored in row else ""
        )
        self._bar.update(self._task, validation=score)
        if self._bar.disable:
            self.say(
                f"step {row['step']}/{self._bar.tasks[0].total}  epoch {row['epoch']:.1f}  "
                f"{row['seconds']:.0f} s  loss {row['train_loss']:.4g}{score}"
            )
        if self._writer is not None:
            for name in row.keys() - {"step"}:
                self._writer.add_scalar(name.replace("_", "/", 1), row[name], row["step"])


def _tensorboard_writer() -> Any:
    try:
        from torch.utils.tensorboard.writer import SummaryWriter
    except ImportError as error:
        raise InputError("--tensorboard needs TensorBoard. Run: pip install tensorboard") from error
    return SummaryWriter


def write_history(folder: Path, history: list[LogRow]) -> None:
    text = io.StringIO()
    names = list(dict.fromkeys(name for row in history for name in row))
    writer = csv.DictWriter(text, names, lineterminator="\n")
    writer.writeheader()
    writer.writerows(history)
    write_text(folder / HISTORY, text.getvalue())


def learning_curve(history: list[LogRow], best: LogRow, monitor: str) -> bytes:
    """Return a PNG of the training loss and of the validation metric, against the epoch."""
    keys = [key for key in ("train_loss", f"validation_{monitor}") if key in history[0]]
    figure = plots.figure(4.5 * len(keys), 3.2)
    for axes, key in zip(figure.subplots(1, len(keys), squeeze=False)[0], keys, strict=True):
        values = [row[key] for row in history]
        axes.plot([row["epoch"] for row in history], values, marker=".")
        axes.plot(best["epoch"], best[key], "o", fillstyle="none", ms=9, label="weights kept")
        axes.set(xlabel="epoch", ylabel=key.replace("_", " ", 1))
        if 0 < 4 * min(values) < max(values):
            axes.set_yscale("log")
        axes.legend()
    return plots.picture(figure, "Learning curve").png
