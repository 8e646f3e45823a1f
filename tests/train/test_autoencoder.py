import itertools

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score

import equipact as eq
from equipact.data.graphs import erdos_renyi, read_graphs, two_communities
from equipact.errors import InputError
from equipact.train import evaluate, predict, train
from equipact.train.recipes import find_recipe

pytestmark = pytest.mark.usefixtures("no_curve")
TINY = {"features": 8, "layers": 2, "samples": 20, "steps": 2, "audit": False, "progress": False}
RING = np.roll(np.eye(5, dtype=int), 1, axis=0) + np.roll(np.eye(5, dtype=int), -1, axis=0)


@pytest.mark.parametrize("model", ["egnn", "radial_field", "schnet", "tfn", "many_body", "gnn"])
def test_noise_tells_the_nodes_of_a_ring_apart_except_in_the_plain_network(tmp_path, model):
    train("autoencoder", tmp_path, model=model, **TINY)
    embedding, logits = eq.load(tmp_path)(torch.tensor(RING[None]))
    assert logits.shape == (1, 5, 5)
    assert (embedding.std(dim=1).max() < 1e-6) == (model == "gnn")


def test_f1_is_scikit_learns_on_the_predicted_embedding(tmp_path):
    run, data = tmp_path / "run", tmp_path / "graphs.npz"
    train("autoencoder", run, **TINY)
    graphs = erdos_renyi(6, np.random.default_rng(5))
    np.savez(data, adjacency=graphs.adjacency, n_nodes=graphs.mask.sum(1))
    predict(run, data, tmp_path / "out.csv")
    table = np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1)
    w, b = eq.load(run).decoder.tolist()
    pairs = [(p, q) for p, q in itertools.combinations(table, 2) if p[0] == q[0]]
    truth = [graphs.adjacency[int(p[0]) - 1, int(p[1]) - 1, int(q[1]) - 1] for p, q in pairs]
    found = [w * np.square(p[2:] - q[2:]).sum() + b > 0 for p, q in pairs]
    f1 = evaluate(run, data, audit=False)["test"]["f1"]
    assert 0 < f1 == pytest.approx(f1_score(truth, found))


def test_no_held_out_graph_is_trained_on_in_any_node_order(tmp_path):
    upper = np.triu(np.random.default_rng(0).random((40, 4, 4)) < 0.5, 1)
    np.savez(tmp_path / "a.npz", adjacency=upper | upper.swapaxes(1, 2))
    recipe = find_recipe("autoencoder")
    data = recipe.prepare(recipe.config_type(data=tmp_path / "a.npz"))

    def shapes(split):
        orders = [list(order) for order in itertools.permutations(range(4))]
        graphs = split.batch(np.arange(len(split)))["adjacency"].numpy()
        return {min(graph[order][:, order].tobytes() for order in orders) for graph in graphs}

    assert shapes(data.train)
    assert not shapes(data.train) & (shapes(data.validation) | shapes(data.test))


def test_the_families_follow_the_papers_protocol():
    graphs = erdos_renyi(2000, np.random.default_rng(0))
    sizes = graphs.mask.sum(1)
    assert set(sizes) == set(range(7, 17))
    assert graphs.adjacency.sum() / (sizes * (sizes - 1)).sum() == pytest.approx(0.25, abs=0.01)
    graphs = two_communities(2000, np.random.default_rng(0))
    assert set(graphs.mask.sum(1)) == set(range(12, 21))
    assert graphs.adjacency[:, 0, 1:6].mean() == pytest.approx(0.7, abs=0.02)
    assert graphs.adjacency[:, :6, 10:12].mean() == pytest.approx(0.01, abs=0.003)


@pytest.mark.parametrize(
    ("adjacency", "message"),
    [
        (np.triu(RING), "graph 1 is not symmetric"),
        (2 * RING, "other than 0 and 1"),
        (RING + np.eye(5), "self-loop"),
        (np.zeros((9, 9)), "limit is 8"),
    ],
)
def test_a_faulty_graph(tmp_path, adjacency, message):
    np.savez(tmp_path / "a.npz", adjacency=adjacency)
    with pytest.raises(InputError, match=message):
        read_graphs(tmp_path / "a.npz", 8)
