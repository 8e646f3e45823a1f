"""Inputs as people bring them: each gets the true verdict, or a refusal that names the cause."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytest
import scipy.sparse
import torch
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from torch import nn
from torch_geometric.data import Batch, Data

import equipact as eq
from equipact.errors import ContractError
from tests.auditor.parts import quick


@pytest.mark.parametrize("shape", [(16, 16, 3), (1, 16, 12, 1)])
def test_channels_last_images_are_refused(shape):
    def left_half(x):
        return x[..., :6, :].mean()

    contract = eq.presets.image_classifier("D(1)")
    with pytest.raises(ContractError, match="layout=hwc"):
        quick(left_half, contract, torch.rand(shape))
    channels_first = torch.rand(shape).movedim(-1, -3)
    assert quick(lambda x: left_half(x.movedim(-3, -1)), contract, channels_first).status == 1


@pytest.mark.parametrize("form", [torch.Tensor.to_sparse, torch.Tensor.long])
def test_an_adjacency_matrix_is_no_edge_list(form):
    example = {"x": torch.randn(5, 2), "edge_index": form(torch.ones(5, 5).triu())}
    with pytest.raises(ContractError, match=r"scalar\[node, node\]"):
        quick(lambda x, edge_index: x, "graph", example)


def test_a_scipy_matrix_is_refused_by_its_place():
    contract = eq.Contract("S(n)", {"a": "scalar[n, n]"}, "scalar")
    with pytest.raises(ContractError, match=r'inputs\["a"\].* needs an array'):
        quick(lambda a: a.sum(), contract, {"a": scipy.sparse.csr_matrix(np.eye(4))})


@pytest.mark.parametrize(("order", "verdict"), [(2, "holds"), (1, "broken")])
def test_rows_of_unequal_length(order, verdict):
    def earlier(pos):
        return [[float((a - b).norm(order)) for b in pos[:i]] for i, a in enumerate(pos)][1:]

    assert (
        quick(earlier, eq.Contract("E(3)", "point", "scalar"), torch.randn(4, 3)).verdict == verdict
    )


@dataclass
class Centred:
    pos: torch.Tensor

    def __post_init__(self):
        self.offsets = self.pos - self.pos.mean(0)


@dataclass
class Cached:
    pos: torch.Tensor

    @cached_property
    def offsets(self):
        return self.pos - self.pos.mean(0)


@pytest.mark.parametrize(("axes", "verdict"), [(3, "holds"), (2, "broken")])
@pytest.mark.parametrize(("kind", "more"), [(Centred, {"offsets": "vector"}), (Cached, {})])
def test_what_a_dataclass_derives_moves_with_it(kind, more, axes, verdict):
    def model(cloud):
        return torch.pdist(cloud.pos).sum() + cloud.offsets[:, :axes].square().sum()

    cloud = kind(torch.randn(6, 3))
    model(cloud)
    contract = eq.Contract("E(3)", {"pos": "point", **more}, "scalar")
    assert quick(model, contract, cloud).verdict == verdict


def test_a_derived_attribute_needs_a_law():
    contract = eq.Contract("E(3)", {"pos": "point"}, "scalar")
    with pytest.raises(ContractError, match=r"offsets.*no law"):
        quick(lambda cloud: cloud.offsets.norm(), contract, Centred(torch.randn(6, 3)))


@pytest.mark.parametrize(("power", "verdict"), [(2, "holds"), (1, "broken")])
@pytest.mark.parametrize(("padding", "slots"), [(999, 8), (1e6, 8), (1e5, 24)])
def test_masked_points_that_are_parked_far_away(padding, slots, power, verdict):
    def pulled(pos, mask):
        offsets = pos[:, None] - pos
        weights = torch.exp(-offsets.abs().pow(power).sum(-1)) * (mask[:, None] & mask)
        return pos + 0.1 * (weights[..., None] * offsets).sum(1)

    mask = torch.arange(slots) < 6
    example = {"pos": torch.randn(slots, 3).masked_fill(~mask[:, None], padding), "mask": mask}
    contract = eq.Contract("E(3) * S(n)", {"pos": "point[n]", "mask": "scalar[n]"}, "point[n]")
    assert quick(pulled, contract, example).verdict == verdict


def test_two_molecules_far_apart():
    other = molecule("N2")
    other.translate([500, 0, 0])
    assert quick(EMT(), "potential", molecule("N2") + other).verdict == "holds"


def test_a_cell_of_one_atom_has_no_forces_to_test():
    report = quick(EMT(), "potential", bulk("Cu"))
    assert (report.verdict, report.cause) == ("inconclusive", "degenerate")
    assert "supercell" in report.reason
    assert {claim.verdict for claim in report.claims} == {"holds"}
    assert all(claim.defect < 1e-8 for claim in report.claims)


def test_edges_stay_with_their_graph():
    def summed(graphs):
        return torch.stack([g.x[g.edge_index[0]].sum() for g in graphs.to_data_list()])

    graphs = [Data(x=torch.randn(n, 2), edge_index=torch.randint(n, (2, 6))) for n in (4, 5)]
    assert quick(summed, eq.presets.graph("scalar"), Batch.from_data_list(graphs)).status == 0


def test_a_transformer_with_padded_tokens_runs_as_it_does_for_its_user():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    padded = torch.arange(6) >= torch.tensor([[6], [4]])
    example = {"src": torch.randn(2, 6, 4), "src_key_padding_mask": padded}
    contract = eq.Contract("S(n)", dict.fromkeys(example, "scalar[_, n]"), "scalar[_, n]")
    assert quick(model, contract, example).verdict == "holds"


@pytest.mark.parametrize("law", ["index(target)[query]", "index(target, query)"])
@pytest.mark.parametrize(("shift", "verdict"), [(0, "holds"), (1, "broken")])
def test_a_match_for_each_query_keeps_its_place(law, shift, verdict):
    def match(queries, targets):
        return torch.cdist(queries, targets).argmin(1).roll(shift)

    contract = eq.Contract("E(3) * S(query) * S(target)", ("point[query]", "point[target]"), law)
    assert quick(match, contract, (torch.randn(9, 3), torch.randn(12, 3))).verdict == verdict


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("shape", [(6, 8, 3), (1, 48, 3)])
def test_nearly_equal_frames_in_a_model_that_has_only_float32(shape, seed):
    def energy(frames):
        points = np.asarray(frames, dtype="float32")
        offsets = points[:, :, None] - points[:, None]
        return np.exp(-(offsets**2).sum(-1) / 4).sum((1, 2))

    start, drift = np.random.default_rng(seed).normal(size=(2, 8, 3))
    frames = 1.5 * start + 0.001 * drift * np.arange(6)[:, None, None]
    contract = eq.Contract("E(3)", "point", "scalar")
    assert quick(energy, contract, frames.reshape(shape).astype("float32")).verdict == "holds"


def test_far_padding_among_packed_columns():
    def pulled(columns):
        pos, mask = columns[:, :3], columns[:, 3]
        offsets = pos[:, None] - pos
        weights = torch.exp(-offsets.abs().sum(-1)) * mask[:, None] * mask
        return pos + 0.1 * (weights[..., None] * offsets).sum(1)

    columns = torch.cat([torch.randn(8, 3), torch.ones(8, 1)], 1)
    columns[6:] = torch.tensor([1e6, 1e6, 1e6, 0])
    contract = eq.Contract("E(3)", "(point + scalar)", "point")
    assert quick(pulled, contract, columns).verdict == "broken"
