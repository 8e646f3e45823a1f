import multiprocessing
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from equipact.nn import FieldBatchNorm2d, GroupConv2d
from equipact.ssl import Augment, Learner, SmallEncoder

ENCODERS = {
    "small": lambda: SmallEncoder(2),
    "group": lambda: torch.nn.Sequential(
        GroupConv2d("C(4)", "3*scalar", "2*regular + vector", 3),
        FieldBatchNorm2d("C(4)", "2*regular + vector"),
        torch.nn.Tanh(),
    ),
}
SHARES = {"even": [slice(0, 4), slice(4, 8)], "uneven": [slice(0, 5), slice(5, 8)]}
CASES = {
    "small": ("small", "even", True),
    "uneven": ("small", "uneven", True),
    "group": ("group", "even", True),
    "apart": ("small", "even", False),
}


def step(encoder, rows=slice(0, 8), gather=True):
    """Return the gradients and running statistics after one step on these rows of a batch."""
    torch.manual_seed(0)
    learner = Learner(ENCODERS[encoder](), Augment(8), experts=2, gather=gather)
    learner, images = learner.double(), torch.rand(8, 3, 8, 8, dtype=torch.float64)[rows]
    model, weight = learner, 1
    if dist.is_initialized():
        torch.rand(dist.get_rank())  # The processes' random states differ.
        model, weight = DistributedDataParallel(learner), 2 * len(images) / 8
    (model(images)["loss"] * weight).backward()
    gradients = {name: value.grad for name, value in learner.named_parameters()}
    return (
        gradients
        | {k: v for k, v in learner.named_buffers() if k.endswith("running_mean")}
        | {k: v for k, v in learner.head.named_buffers() if k.endswith("running_var")}
    )


def work(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    found = {k: step(name, SHARES[kind][rank], gather) for k, (name, kind, gather) in CASES.items()}
    torch.save(found, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def two_processes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    workers = [
        multiprocessing.get_context("spawn").Process(target=work, args=(rank, folder), daemon=True)
        for rank in range(2)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(300)
    assert [worker.exitcode for worker in workers] == [0, 0]
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


@pytest.mark.parametrize("case", ["small", "uneven", "group"])
def test_two_processes_give_the_gradient_of_one(two_processes, case):
    expected = step(CASES[case][0])
    for found in two_processes:
        torch.testing.assert_close(found[case], expected, atol=1e-8, rtol=1e-7)


def test_processes_that_share_nothing_give_another_gradient(two_processes):
    key = "encoder.0.weight"
    expected = step("small")[key]
    assert (two_processes[0]["apart"][key] - expected).norm() > 0.1 * expected.norm()
