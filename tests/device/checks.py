"""What must also work on a GPU, run on a simulated one: pytest tests/device/checks.py"""

import copy
import inspect
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import equipact as eq
from equipact.dynamics import ForceStep
from tests.auditor.parts import VECTORS, Wired, chain, gated
from tests.device import simulator
from tests.device.simulator import DEVICE
from tests.models.test_graph_suite import CASES as GRAPH_CASES
from tests.models.test_image_networks import CASES as IMAGE_CASES
from tests.suite import call, flat, perturb

FORCES = eq.Contract("E(3)", "point[atom]", ("scalar", "vector[atom]"))


def there(values):
    return tree_map_only(Tensor, lambda tensor: tensor.to(DEVICE), values)


def test_the_simulator_keeps_a_gpus_rules():
    x, threads = torch.ones(3, device=DEVICE, requires_grad=True), []
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises(TypeError):
        x.detach().numpy()
    state = torch.get_rng_state()
    assert torch.rand(3, device=DEVICE).cpu().std() > 0
    assert torch.equal(state, torch.get_rng_state())
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    (2 * x).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]
    assert threads != [threading.get_ident()]


def test_tf32_is_no_defect():
    def wiring(m, v):
        hidden = m.second(m.first(v))
        return m.third(hidden * (30 * hidden.norm(dim=-1, keepdim=True)).cos())

    sizes = {"first": (4, 1450), "second": (1450, 1450), "third": (1450, 4)}
    model = Wired(wiring, **{k: nn.Conv1d(*size, 1, bias=False) for k, size in sizes.items()})
    model, v = model.to(DEVICE), torch.randn(4, 3, device=DEVICE)
    turn = torch.linalg.qr(torch.randn(3, 3))[0].to(DEVICE)
    with simulator.arithmetic("tf32"):
        assert eq.audit(model, VECTORS, v, trials=2).verdict == "holds"
        assert (model(v @ turn) - model(v) @ turn).norm() > 1e-3 * model(v).norm()


def test_sums_in_any_order_are_no_defect():
    def wiring(m, x, edge_index):
        for layer in m.layers:
            summed = torch.zeros_like(x).index_add(0, edge_index[0], x[edge_index[1]])
            with torch.autocast(DEVICE.type, torch.bfloat16):
                x = layer(summed / 2).sin().float()
        return x

    model = Wired(wiring, layers=nn.ModuleList(nn.Linear(128, 128) for _ in range(4))).to(DEVICE)
    graph = there({"x": torch.randn(300, 128), "edge_index": torch.randint(300, (2, 6000))})
    with simulator.arithmetic("atomics"):
        assert eq.audit(model, "graph", graph, trials=1).verdict == "holds"
        assert not torch.equal(model(**graph), model(**graph))


def flat_gradient(offsets):
    return torch.cat([offsets[..., :1].detach(), offsets[..., 1:]], -1)


def test_a_fault_on_the_backward_thread_has_its_module_and_line():
    def wiring(m, pos):
        energy = m.fault(pos.requires_grad_()[:, None] - pos).square().sum(-1).cos().sum()
        return energy, -torch.autograd.grad(energy, pos)[0]

    model = Wired(wiring, fault=chain(inner=flat_gradient))
    suspect = eq.audit(model, FORCES, torch.randn(5, 3, device=DEVICE), trials=1).suspect
    line = inspect.getsourcelines(flat_gradient)[1] + 1
    assert (suspect.module, suspect.file, suspect.line) == ("fault.inner", __file__, line)


def test_a_fault_and_a_draw_are_found_and_the_generator_is_restored():
    v, generator = torch.randn(5, 3, device=DEVICE), torch.get_device_module(DEVICE)
    state = generator.get_rng_state()
    faulty = chain(sound=gated, fault=nn.Linear(3, 3)).to(DEVICE)
    assert eq.audit(faulty, VECTORS, v, trials=2).suspect.module == "fault"
    random = eq.audit(chain(sound=gated, noise=F.dropout), VECTORS, v, trials=2)
    assert (random.cause, random.suspect.module) == ("random", "noise")
    assert torch.equal(state, generator.get_rng_state())


@pytest.mark.parametrize("case", [*GRAPH_CASES, *IMAGE_CASES], ids=str)
def test_each_model_gives_the_cpus_outputs_and_gradients(case):
    model, example = perturb(case.build()).eval(), case.example()
    results = []
    for twin, inputs in ((copy.deepcopy(model).to(DEVICE), there(example)), (model, example)):
        outputs = flat(call(twin, inputs))
        if outputs.requires_grad:
            outputs.square().mean().backward()
        gradients = [p.grad.cpu() for p in twin.parameters() if p.grad is not None]
        results.append([outputs.detach().cpu(), *gradients])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() <= 1e-3 * expected.norm() + 1e-5


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: eq.GroupAverage(net, eq.Contract("D(4, axis=z)", "vector[n]", "vector[n]")),
        lambda net: eq.FrameAverage(net, eq.Contract("E(3)", "point[n]", "vector[n]")),
    ],
)
def test_wrappers_give_the_cpus_outputs_under_tf32(wrap):
    model, points = wrap(nn.Tanh()), torch.randn(6, 3)
    expected, before = model(points), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        with simulator.arithmetic("tf32"):
            found = model.to(DEVICE)(there(points))
    finally:
        torch.set_float32_matmul_precision(before)
    assert_close(found.cpu(), expected, atol=1e-5, rtol=1e-5)


def test_masses_on_the_device():
    x, masses = torch.ones(2, 3), torch.tensor([1.0, 4.0])
    found = ForceStep(torch.neg, 0.1, masses=there(masses))(there(x), there(0 * x))
    assert_close(found[0].cpu(), x - 0.005 / masses[:, None])


def test_the_data_check_takes_samples_and_groups_on_the_device():
    data = [x := torch.randn(200, 2), 2 * x, torch.arange(200) // 2]
    contract = eq.Contract("C(4)", "vector", "vector")
    found, expected = (eq.check_data(contract, a, b, groups=c) for a, b, c in (there(data), data))
    assert found.to_dict() == expected.to_dict()


def test_the_cost_of_a_symmetry_seeds_the_devices_generator():
    x = np.random.default_rng(0).normal(size=(80, 2))

    def cost():
        torch.rand(3, device=DEVICE)
        contract = eq.Contract("C(2)", "vector", "vector")
        model = lambda: nn.Linear(2, 2, device=DEVICE)  # noqa: E731
        return eq.symmetry_cost(contract, x, 2 * x, model, seeds=2, steps=2).to_dict()

    assert cost() == cost()


def test_a_periodic_graph_waits_no_more_for_many_graphs_than_for_one():
    def waits(graphs):
        pos, cell = torch.rand(4 * graphs, 3), 2 * torch.eye(3).repeat(graphs, 1, 1)
        pos, cell, batch = there([pos, cell, torch.arange(graphs).repeat_interleave(4)])
        return simulator.waits(lambda: eq.nn.periodic_graph(pos, cell, cutoff=1.5, batch=batch))

    assert 0 < waits(2) == waits(16)


def test_tiles_of_a_volume_go_to_the_models_device():
    model = eq.models.Tiled(eq.models.UNet("Cube(48)", "scalar", depth=1, width=2).eval(), 4)
    expected = model(x := torch.randn(1, 1, 6, 4, 3))
    assert_close(model.to(DEVICE)(x), expected, atol=1e-3, rtol=1e-3)
