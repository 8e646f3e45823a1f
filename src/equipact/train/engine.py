"""Devices, precision and processes, through Lightning Fabric."""

import atexit
import gc
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import torch
import torch.distributed

from equipact.errors import EquipactError, InputError, require
from equipact.train.config import Config

if TYPE_CHECKING:
    from lightning_fabric import Fabric

T = TypeVar("T")


class TrainingError(EquipactError):
    """Training stopped early. With several processes, every one of them raises it."""


class Interrupted(TrainingError):
    """A signal stopped training, after a checkpoint was written."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def launch(config: Config) -> "Fabric":
    """Start the other processes, or join those that torchrun started."""
    lightning = require("lightning_fabric", "train")
    processes, nodes = config.processes, config.nodes
    launched = torch.distributed.is_available() and torch.distributed.is_torchelastic_launched()
    if launched:
        processes = int(os.environ["LOCAL_WORLD_SIZE"])
        nodes = int(os.environ["WORLD_SIZE"]) // processes
    if config.batch_size < processes * nodes:
        raise InputError(
            f"batch_size must be at least the number of processes, {processes * nodes}."
        )
    device, _, first = config.device.partition(":")
    if device == "auto":
        # Apple's GPU lacks the float64 that offsets and audits need, so it is used only on request.
        device = "cuda" if torch.cuda.is_available() else "cpu"
    precision = config.precision
    if precision == "auto":
        precision = "bf16" if _has_fast_bf16(device) else "32"
    if precision == "16" and device == "cpu":
        raise InputError("precision 16 needs a GPU. On a CPU, use bf16.")
    # Fabric expects a SLURM job's tasks to be its processes. It would refuse one process in a job
    # of several tasks, and in a job of one task it would start no others.
    in_one_task = nodes == 1 and not launched and os.environ.get("SLURM_NTASKS") == "1"
    own_launcher = [lightning.plugins.environments.LightningEnvironment()]
    refusal = lightning.utilities.exceptions.MisconfigurationException
    try:
        fabric: Fabric = lightning.Fabric(
            accelerator=device,
            devices=[int(first) + rank for rank in range(processes)] if first else processes,
            num_nodes=nodes,
            strategy="ddp_find_unused_parameters_true" if processes * nodes > 1 else "auto",
            precision=f"{precision}-mixed" if precision in ("16", "bf16") else "32-true",
            plugins=own_launcher if in_one_task or processes * nodes == 1 else None,
        )
        fabric.launch()
    except (RuntimeError, ValueError, refusal) as error:
        where = config.device if first else device
        raise InputError(f"Cannot run {processes} process(es) on {where}: {error}") from error
    if fabric.world_size != processes * nodes:
        raise InputError(
            f"--processes and --nodes ask for {processes * nodes} processes, but the job has "
            f"{fabric.world_size}. Under SLURM, give --ntasks-per-node={processes} and use srun."
        )
    if fabric.world_size > 1:
        atexit.register(_leave_process_group)
    return fabric


def _leave_process_group() -> None:
    """A Gloo thread that frees a tensor while Python shuts down aborts the process."""
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
        gc.collect()  # The threads end with the last reference to their group.


def is_leader() -> bool:
    """Say whether this is the first process, the one that reports."""
    distributed = torch.distributed
    return not (
        distributed.is_available() and distributed.is_initialized() and distributed.get_rank()
    )


def _has_fast_bf16(device: str) -> bool:
    """Emulated bf16 works everywhere, but is several times slower than float32."""
    if device == "cuda":
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return device == "cpu" and torch.cpu._is_avx512_bf16_supported()


def on_all(fabric: "Fabric", action: Callable[[], T]) -> T:
    """Run an action in every process. If it fails in one, all raise, and none is left waiting."""
    if fabric.world_size == 1:
        return action()
    problem = None
    try:
        result = action()
    except (EquipactError, OSError) as error:
        problem = str(error)
    problems: list[str | None] = [None] * fabric.world_size
    torch.distributed.all_gather_object(problems, problem)
    if any(problems):
        raise TrainingError(next(filter(None, problems)))
    return result


def on_leader(fabric: "Fabric", action: Callable[[], T]) -> T:
    """Run an action in the first process alone, and give its result or its failure to all."""
    result = on_all(fabric, lambda: action() if fabric.is_global_zero else None)
    return fabric.broadcast(result)  # type: ignore[return-value]
