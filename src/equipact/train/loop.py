"""The training loop that every recipe shares."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from equipact.data.run_files import CHECKPOINT, WEIGHTS
from equipact.errors import explaining_memory_errors
from equipact.train.batches import InOrder, Plan, to_device, training_batches
from equipact.train.checkpoint import LogRow, TrainingState
from equipact.train.datasets import Subset
from equipact.train.engine import Interrupted, TrainingError, on_leader
from equipact.train.logger import TrainingLogger
from equipact.train.optimizers import learning_rate
from equipact.train.recipe import Batch, Data, Metrics
from equipact.train.run import Run, resume_command
from equipact.train.tensor_files import write_tensors
from equipact.utils.seeding import reseed, seeded

if TYPE_CHECKING:
    from lightning_fabric import Fabric

CALIBRATION_SAMPLES = 512
_SMALLER = "Start again with --overwrite and a lower --batch-size, or a smaller model."


class _Objective(nn.Module):
    """Makes a whole loss one forward pass, so that a recipe may call its model as it likes.

    The batch arrives inside a closure because Fabric casts tensor arguments to the autocast type,
    which would round coordinates to three digits.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, loss: Callable[[nn.Module], Tensor | dict[str, Tensor]]) -> dict[str, Tensor]:
        terms = loss(self.model)
        return terms if isinstance(terms, dict) else {"loss": terms}


class Loop:
    """Trains one run, from its checkpoint if it has one. Only the first process writes files."""

    def __init__(self, fabric: "Fabric", run: Run, data: Data, logger: TrainingLogger) -> None:
        self.fabric, self.run, self.data, self.logger = fabric, run, data, logger
        self.config, self.recipe = run.config, run.recipe
        self.plan = Plan.of(run.config, len(data.train), drop_last=self.recipe.drop_last)
        self.recipe.initialise(model := run.new_model())
        self.state = TrainingState(model.to(fabric.device), run.config)
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.checkpoint = run.folder / CHECKPOINT
        self._clocks = self._read_clocks()
        self._saved_at = time.monotonic()
        self._saved_step = 0

    def restore(self) -> None:
        if self.checkpoint.exists():
            self.state.restore(self.checkpoint)
            self._saved_step = self.state.progress.step

    def fit(self, deadline: float) -> None:
        """Train until the last step, or until `deadline` on the monotonic clock."""
        fabric, progress = self.fabric, self.state.progress
        objective, optimizer = fabric.setup(_Objective(self.state.model), self.state.optimizer)
        fabric.strategy.precision.load_state_dict(progress.scaler or self._scaler_state())
        with seeded(self.config.seed, fabric.device), _catching_signals() as signals, self.logger:
            on_leader(fabric, lambda: self._save(weights=bool(self.state.best_weights)))
            self.logger.start(self.plan, progress.step)
            steps = self.plan.indices(progress.step)
            for batch, share in training_batches(
                self.data.train, steps, fabric.global_rank, fabric.world_size, self.config.workers
            ):
                loss = self._step(objective, optimizer, batch, share)
                self.logger.advance(progress.step, loss)
                now = time.monotonic()
                signal_number, out_of_time, due = self._all_reduce_flags(
                    max(signals, default=0),
                    now >= deadline,
                    now - self._saved_at >= self.config.checkpoint_seconds,
                )
                validates = self.plan.validates_after(progress.step)
                if validates or signal_number or out_of_time or due:
                    on_leader(fabric, self._validate_and_save if validates else self._save)
                    self._saved_at, self._saved_step = time.monotonic(), progress.step
                if signal_number:
                    raise Interrupted(
                        f"Stopped after step {progress.step} of {self.plan.steps}. To resume, run: "
                        f"{resume_command(self.run.folder)}",
                        signal_number,
                    )
                if out_of_time:
                    break
            if progress.step and not self.plan.validates_after(progress.step):
                # Left out of the checkpoint, so that a resumed run still matches an unbroken one.
                on_leader(fabric, self._validate_last)

    def _step(self, objective: nn.Module, optimizer: Any, batch: Batch, share: float) -> float:
        fabric, config, progress = self.fabric, self.config, self.state.progress
        self._seed(progress.step, fabric.global_rank)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(config, progress.step, self.plan.steps)
        batch = to_device(batch, fabric.device, config)
        optimizer.zero_grad()
        with explaining_memory_errors(f"training on a batch of {config.batch_size}", _SMALLER):
            terms = objective(lambda model: self.recipe.loss(model, batch))
            # Gradients are averaged over processes, whose parts of a batch may differ in size.
            # Naming the weights spares a model of forces the loss's gradient by its positions.
            fabric.backward(terms["loss"] * (share * fabric.world_size), inputs=self._weights)
        shares = torch.stack([term.detach().float() * share for term in terms.values()])
        totals: Any = fabric.all_reduce(shares, reduce_op="sum")
        values = dict(zip(terms, totals.tolist(), strict=True))
        if not math.isfinite(values["loss"]):
            raise self._diverged("loss", progress.step + 1)
        if config.clip:
            fabric.clip_gradients(
                objective, optimizer, max_norm=config.clip, error_if_nonfinite=False
            )
        try:
            optimizer.step()
        except torch.linalg.LinAlgError as error:  # type: ignore[attr-defined]
            # A preconditioner met a non-finite gradient.
            raise self._diverged("gradient", progress.step + 1) from error
        progress.step += 1
        self.state.update_average()
        for name, value in values.items():
            progress.sums[name] = progress.sums.get(name, 0.0) + value
        progress.sums["steps"] = progress.sums.get("steps", 0) + 1
        return float(values["loss"])

    def _seed(self, *keys: int) -> None:
        """Seed from the step, so that there is no random state to store or to lose."""
        seed = int(np.random.SeedSequence([self.config.seed, *keys]).generate_state(1)[0])
        reseed(seed, self.fabric.device)

    def _all_reduce_flags(self, *flags: int) -> list[int]:
        """Give every process the largest of each flag, so that all act at the same step."""
        if self.fabric.world_size == 1:
            return list(flags)
        largest: Any = self.fabric.all_reduce(torch.tensor(flags), reduce_op="max")
        return list(largest.tolist())

    @explaining_memory_errors("validating", _SMALLER)
    def _measure(self) -> Metrics:
        self._seed()
        with torch.no_grad():
            self.recipe.calibrate(self.state.average, self._calibration_batches())
        if self.data.validation is None:
            return {}
        self._seed()  # Every validation sees the same noise.
        model = self.state.average.eval()
        with torch.no_grad():
            batches = InOrder(self.data.validation, self.config, self.fabric.device)
            metrics = self.recipe.measure(model, batches)
        self.state.model.train()
        if not math.isfinite(metrics[self.recipe.monitor]):
            raise self._diverged(f"validation {self.recipe.monitor}", self.state.progress.step)
        return metrics

    def _calibration_batches(self) -> InOrder:
        """Whole batches of random training samples, the same each time."""
        size, count = self.plan.batch_size, self.plan.samples
        order = np.random.default_rng(self.config.seed).permutation(count)
        chosen = order[: max(1, min(CALIBRATION_SAMPLES, count) // size) * size]
        return InOrder(Subset(self.data.train, chosen), self.config, self.fabric.device)

    def _validate(self) -> bool:
        """Add a row to the history, and say whether these weights are the best so far."""
        progress = self.state.progress
        self._check_weights()
        metrics = self._measure()
        self._add_time()
        steps = progress.sums.pop("steps", 1)
        row: LogRow = {
            "step": progress.step,
            "epoch": progress.step / self.plan.steps_per_epoch,
            "seconds": progress.seconds,
            "lr": learning_rate(
                self.config, min(progress.step, self.plan.steps) - 1, self.plan.steps
            ),
            **{f"train_{name}": total / steps for name, total in progress.sums.items()},
            **{f"validation_{name}": value for name, value in metrics.items()},
        }
        progress.sums.clear()
        progress.history.append(row)
        key, sign = f"validation_{self.recipe.monitor}", -1 if self.recipe.higher_is_better else 1
        is_best = key not in progress.best or sign * row[key] <= sign * progress.best[key]
        if is_best:
            self.state.keep_as_best(row)
        self.logger.record(progress.history, key)
        return is_best

    def _validate_and_save(self) -> None:
        with self._explaining_write_errors():
            is_best = self._validate()
        self._save(weights=is_best)

    def _validate_last(self) -> None:
        with self._explaining_write_errors():
            if self._validate():
                self._save_weights()

    def _save(self, *, weights: bool = False) -> None:
        self._check_weights()
        self._add_time()
        self.state.progress.scaler = self._scaler_state()
        with self._explaining_write_errors():
            self.state.save(self.checkpoint)
            self._saved_step = self.state.progress.step
            if weights:
                self._save_weights()

    def _save_weights(self) -> None:
        record = {"step": self.state.progress.best["step"]}
        write_tensors(self.run.folder / WEIGHTS, self.state.best_weights, record)

    def _scaler_state(self) -> dict[str, Any]:
        return self.fabric.strategy.precision.state_dict()

    def _check_weights(self) -> None:
        if not self.state.is_finite():
            raise self._diverged("weights", self.state.progress.step)

    def _diverged(self, what: str, step: int) -> TrainingError:
        return TrainingError(
            f"Training stopped at step {step}: non-finite {what}. The last good checkpoint, of "
            f"step {self._saved_step}, is intact in {self.run.folder}. Look for extreme values in "
            "the data, or start again with a lower --lr, with --clip 1 or with --precision 32."
        )

    @contextmanager
    def _explaining_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TrainingError(
                f"{error}. Earlier files are intact. Fix that, then resume from step "
                f"{self._saved_step} with: {resume_command(self.run.folder)}"
            ) from error

    @staticmethod
    def _read_clocks() -> tuple[float, float]:
        return time.monotonic(), time.process_time()

    def _add_time(self) -> None:
        before, self._clocks = self._clocks, self._read_clocks()
        self.state.progress.seconds += self._clocks[0] - before[0]
        self.state.progress.cpu_seconds += self._clocks[1] - before[1]


@contextmanager
def _catching_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM, so that the step can finish. A second Ctrl-C stops at once."""
    caught: list[int] = []

    def note(number: int, _frame: object) -> None:
        if number == signal.SIGINT and caught:
            raise KeyboardInterrupt
        caught.append(number)

    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    handlers = {number: signal.signal(number, note) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
