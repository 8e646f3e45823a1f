import csv
import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import equipact as eq
from equipact.errors import InputError
from equipact.train import train
from equipact.train.batches import Plan
from equipact.train.engine import Interrupted, TrainingError
from equipact.train.optimizers import learning_rate
from tests.train.toy import Toy, ToyConfig

pytestmark = pytest.mark.usefixtures("toy_recipe", "no_curve")
ROOT = Path(__file__).parents[2]


def command(*arguments, launcher=(), **environment):
    path = os.pathsep.join([str(ROOT / "tests/train/plugin"), str(ROOT / "src")])
    return subprocess.run(
        [sys.executable, *launcher, "-m", "tests.train.toy", "train", *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )


def assert_same_run(folder, other, tolerance=0.0):
    """Compare the last weights, the optimizer's state, the kept weights and the history."""
    for name in ("checkpoint.safetensors", "weights.safetensors"):
        torch.testing.assert_close(
            load_file(folder / name), load_file(other / name), rtol=0, atol=tolerance
        )
    for key in ("step", "lr", "train_loss", "validation_mse"):
        np.testing.assert_allclose(column(folder, key), column(other, key), atol=1e-6)


def column(folder, key):
    return [float(row[key]) for row in csv.DictReader((folder / "metrics.csv").read_text().split())]


def test_the_loop_matches_one_written_out_in_plain_torch(tmp_path):
    settings = {"noisy": False, "optimizer": "sgd", "weight_decay": 0.01, "clip": 0.5, "warmup": 0}
    train("toy", tmp_path, seed=3, **settings)

    config = ToyConfig(**settings)
    samples = Toy.prepare(config).train.tensors
    torch.manual_seed(3)
    model = Toy(config, {}).build_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 16)
    for epoch in range(4):
        for chosen in torch.tensor(np.random.default_rng([3, epoch]).permutation(25)).split(8):
            optimizer.zero_grad()
            (model(samples["x"][chosen]) - samples["y"][chosen]).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            schedule.step()
    stored = load_file(tmp_path / "checkpoint.safetensors")
    for name, value in model.state_dict().items():
        torch.testing.assert_close(stored[f"model/{name}"], value)


def test_the_weights_kept_are_the_best_on_validation_and_give_the_test_metrics(tmp_path):
    metrics = train("toy", tmp_path, lr=0.5, schedule="constant", epochs=5)
    errors = column(tmp_path, "validation_mse")
    assert min(errors) < errors[-1]
    data, model = Toy.prepare(ToyConfig()), eq.load(tmp_path)
    for split, expected in ((data.validation, min(errors)), (data.test, metrics["test"]["mse"])):
        error = (model(split.tensors["x"]) - split.tensors["y"]).square().mean()
        assert error.item() == pytest.approx(expected, rel=1e-5)
    assert json.loads((tmp_path / "metrics.json").read_text()) == metrics


def test_a_killed_and_resumed_run_ends_as_an_unbroken_one(tmp_path):
    train("toy", tmp_path / "unbroken", ema=0.9)
    out = tmp_path / "killed"
    killed = command("toy", "--out", out, "--ema", 0.9, TOY_FAULT="SIGKILL@11")
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert column(out, "step") == [4, 8]
    train(None, out, resume=True)
    assert_same_run(out, tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SIGINT", {"optimizer": "sgd"}),
        ("SIGTERM", {"precision": "bf16"}),
        ("SIGTERM", {"optimizer": "soap", "epochs": 8}),
    ],
)
def test_a_signal_checkpoints_in_mid_epoch(tmp_path, monkeypatch, name, settings):
    train("toy", tmp_path / "unbroken", **settings)
    handler = signal.getsignal(getattr(signal, name))
    with monkeypatch.context() as patch:
        patch.setenv("TOY_FAULT", f"{name}@6")
        with pytest.raises(Interrupted, match=r"after step 6 of .*--resume"):
            train("toy", tmp_path / "stopped", **settings)
    assert signal.getsignal(getattr(signal, name)) is handler
    train("toy", tmp_path / "stopped", resume=True)
    assert_same_run(tmp_path / "stopped", tmp_path / "unbroken")


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    train("toy", tmp_path / "unbroken")
    write_bytes, checkpoints = Path.write_bytes, []

    def fill_up(path, content):
        checkpoints.append("checkpoint" in path.name)
        if sum(checkpoints) < 4:
            return write_bytes(path, content)
        write_bytes(path, content[:100])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill_up)
        with pytest.raises(TrainingError, match=r"No space.*checkpoint.safetensors.*from step 8"):
            train("toy", tmp_path / "full")
    assert not list((tmp_path / "full").glob(".partial*"))
    train("toy", tmp_path / "full", resume=True)
    assert_same_run(tmp_path / "full", tmp_path / "unbroken")


def test_a_time_budget_gives_usable_results_and_can_be_resumed(tmp_path):
    train("toy", tmp_path / "unbroken")
    stopped = train("toy", tmp_path / "short", max_minutes=1e-9)
    assert (stopped["finished"], stopped["steps"]) == (False, 1)
    assert stopped["test"]["mse"] > 0
    assert train(None, tmp_path / "short", resume=True)["finished"]
    assert_same_run(tmp_path / "short", tmp_path / "unbroken")


def test_a_non_finite_loss_stops_with_the_checkpoint_intact(tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_FAULT", "nan@7")
    with pytest.raises(TrainingError, match=r"step 7: non-finite loss.*of step 6, is intact"):
        train("toy", tmp_path, checkpoint_seconds=0)
    assert all(v.isfinite().all() for v in load_file(tmp_path / "checkpoint.safetensors").values())
    assert eq.load(tmp_path)(torch.ones(1, 3)).isfinite().all()


@pytest.mark.parametrize(
    ("launcher", "flags"),
    [
        ((), ("--processes", 2)),
        (("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"), ()),
    ],
    ids=["fabric", "torchrun"],
)
def test_two_processes_match_one(tmp_path, launcher, flags):
    train("toy", tmp_path / "one", noisy=False, precision="64")
    if launcher:
        from lightning_fabric.plugins.environments.lightning import find_free_network_port

        launcher = (*launcher, f"--master-port={find_free_network_port()}")
    # Under `sbatch --ntasks=1`, Fabric alone would take the one task for all the processes.
    job = {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "fit", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
    flags = ("--no-noisy", "--precision", 64, "--device", "cpu", *flags)
    done = command("toy", "--out", tmp_path / "two", *flags, launcher=launcher, **job)
    assert done.returncode == 0, done.stderr
    assert "on 2 cpu" in done.stderr
    assert done.stdout.count("test mse") == 1
    assert_same_run(tmp_path / "two", tmp_path / "one", tolerance=1e-12)


def test_one_process_trains_in_a_slurm_job_of_several_tasks(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    monkeypatch.setenv("SLURM_JOB_NAME", "fit")
    assert train("toy", tmp_path / "one", steps=1)["finished"]
    with pytest.raises(InputError, match=r"Cannot run 2 process.*--ntasks-per-node"):
        train("toy", tmp_path / "two", processes=2, device="cpu")


@pytest.mark.parametrize(
    ("device", "processes", "asked"), [("cuda", 2, 2), ("cuda:0", 1, [0]), ("CUDA:1", 2, [1, 2])]
)
def test_a_numbered_gpu_is_the_first_one_used(tmp_path, monkeypatch, device, processes, asked):
    def refuse(accelerator, devices, **_):
        assert (accelerator, devices) == ("cuda", asked)
        raise RuntimeError("no such GPU")

    monkeypatch.setattr("lightning_fabric.Fabric", refuse)
    with pytest.raises(InputError, match=f"on {device.lower()}: no such GPU"):
        train("toy", tmp_path, device=device, processes=processes)


def test_an_unknown_device_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"'gpu'.*such as cuda:1"):
        train("toy", tmp_path, device="gpu")


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes).*")
def test_workers_do_not_change_the_result(tmp_path):
    train("toy", tmp_path / "none")
    train("toy", tmp_path / "one", workers=1)
    assert_same_run(tmp_path / "one", tmp_path / "none")


def test_training_leaves_the_global_generator_alone(tmp_path):
    before = torch.get_rng_state()
    train("toy", tmp_path)
    eq.load(tmp_path)
    assert torch.equal(torch.get_rng_state(), before)


def test_mixed_precision_does_not_round_the_inputs(tmp_path, monkeypatch):
    seen, loss = set(), Toy.loss

    def spy(self, model, batch):
        seen.add((batch["x"].dtype, model(batch["x"]).dtype))
        return loss(self, model, batch)

    monkeypatch.setattr(Toy, "loss", spy)
    train("toy", tmp_path, precision="bf16")
    assert seen == {(torch.float32, torch.bfloat16)}


def test_a_run_is_replaced_only_when_asked_and_other_files_stay(tmp_path):
    train("toy", tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    weights = (tmp_path / "weights.safetensors").read_bytes()
    for options, message in [
        ({}, "already holds a run"),
        ({"overwrite": True, "lr": -1, "clip": -1}, "cannot be -1"),
        ({"resume": True, "lr": 0.5}, "cannot change lr from 0.02 to 0.5"),
        ({"resume": True, "epochs": 2}, "past the 8 steps"),
    ]:
        with pytest.raises(InputError, match=message):
            train("toy", tmp_path, **options)
        assert (tmp_path / "weights.safetensors").read_bytes() == weights
        assert (tmp_path / "metrics.json").exists()
    train("toy", tmp_path, overwrite=True, seed=1)
    assert (tmp_path / "weights.safetensors").read_bytes() != weights
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_folder_with_a_file_of_the_same_name_is_refused(tmp_path):
    (tmp_path / "metrics.csv").write_text("mine")
    with pytest.raises(InputError, match=r"has metrics\.csv"):
        train("toy", tmp_path, resume=True)


def test_two_runs_cannot_share_a_folder(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="Another process"):
        train("toy", tmp_path)


def test_a_finished_run_can_be_resumed_as_it_is_or_made_longer(tmp_path):
    first = train("toy", tmp_path)
    assert train(None, tmp_path, resume=True)["test"] == first["test"]
    train(None, tmp_path, resume=True, epochs=6)
    assert column(tmp_path, "step") == [4, 8, 12, 16, 20, 24]


def test_tensorboard_holds_the_history(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train("toy", tmp_path, tensorboard=True)
    logged = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    values = [event.value for event in logged.Scalars("validation/mse")]
    assert values == pytest.approx(column(tmp_path, "validation_mse"))


def test_each_epoch_sees_every_sample_once_in_a_new_order():
    plan = Plan.of(ToyConfig(epochs=2), 25, drop_last=False)
    first, second = np.concatenate(list(plan.indices(0))).reshape(2, 25)
    assert sorted(first) == sorted(second) == list(range(25))
    assert first.tolist() != second.tolist()
    assert {len(part) for part in Plan.of(ToyConfig(), 25, drop_last=True).indices(0)} == {8}


def test_the_learning_rate_warms_up_then_falls():
    config = ToyConfig(lr=1, warmup=0.2, schedule="linear")
    rates = [learning_rate(config, step, 10) for step in range(10)]
    assert rates == [0.5, 1, 1, 0.875, 0.75, 0.625, 0.5, 0.375, 0.25, 0.125]


def test_a_batch_that_does_not_fit_in_memory_names_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(Toy, "loss", lambda *_: torch.empty(2**60))
    with pytest.raises(InputError, match="lower --batch-size"):
        train("toy", tmp_path)
