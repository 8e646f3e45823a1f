"""Embed a graph so that distances give back its edges: the autoencoder of arXiv 2102.09844."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from equipact.contracts import Contract
from equipact.data.graphs import Graphs, erdos_renyi, read_graphs, two_communities
from equipact.data.overlap import check_apart, fingerprint
from equipact.data.paths import Sources
from equipact.data.predictions import columns, write_table
from equipact.errors import InputError
from equipact.models import Dense
from equipact.train.batches import InOrder, device_of
from equipact.train.configs.graphs import AutoencoderConfig
from equipact.train.configs.networks import MAX_FULL_GRAPH
from equipact.train.datasets import Subset, TensorSet
from equipact.train.metrics import Means
from equipact.train.recipe import Batch, Data, Dataset, Metrics, Recipe
from equipact.train.splits import TRAIN, split

FAMILIES = {"erdos-renyi": erdos_renyi, "community": two_communities}
GENERATED = 5000


class GraphAutoencoder(nn.Module):
    """`(adjacency, mask, noise) -> (embedding, logits)`, with `logits = w |e_i - e_j|² + b`.

    `adjacency` and `logits` are (graphs, n, n), `mask` is (graphs, n), and `noise` and `embedding`
    are (graphs, n, dim). Noise tells apart nodes that the graph's own symmetry makes alike; it is
    drawn if not given. The plain GNN ignores it, which is why it cannot reconstruct every graph.
    """

    def __init__(self, config: AutoencoderConfig) -> None:
        super().__init__()
        self.dim = config.dim
        moves = config.model not in ("gnn", "schnet")
        law = "point" if moves else f"{config.dim}*scalar"
        network = config.network(
            outputs={"embedding": f"({law})[atom]"},
            dim=config.dim,
            species=0,
            edge_features=1,
            sum_divisor=config.sum_divisor,
            radial=config.radial or None,
            **({"coordinates": False} if config.model == "gnn" else {}),
        )
        self.encoder = Dense(network)
        self.decoder = nn.Parameter(torch.tensor([-0.1, 1.0]))
        pairs = "scalar[_, atom, atom]"
        self.contract = Contract(
            f"E({config.dim}) * S(atom)",
            inputs={"adjacency": pairs, "mask": "scalar[_, atom]", "noise": "point[_, atom]"},
            outputs=("point[_, atom]" if moves else "scalar[_, atom]", pairs),
        )

    def forward(
        self, adjacency: Tensor, mask: Tensor | None = None, noise: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        edges = adjacency.to(self.decoder.dtype)[..., None]
        if noise is None:
            noise = edges.new_empty(*adjacency.shape[:2], self.dim).normal_()
        embedding = self.encoder(noise, mask, edge_attr=edges)["embedding"]
        embedding = embedding.to(noise.dtype).view_as(noise)
        squared = (embedding[:, :, None] - embedding[:, None]).square().sum(-1)
        if mask is not None:
            squared = squared * (mask[:, :, None] * mask[:, None])
        return embedding, self.decoder[0] * squared + self.decoder[1]


class Autoencoder(Recipe[AutoencoderConfig]):
    config_type = AutoencoderConfig
    monitor = "bce"
    model_defaults: ClassVar = {
        "tfn": {"dim": 3, "features": 16, "layers": 4},
        "many_body": {"dim": 3, "features": 16, "layers": 2},
    }

    @classmethod
    def prepare(cls, config: AutoencoderConfig) -> Data:
        if config.data is None:
            samples = config.samples or GENERATED
            held_out = max(1, samples // 10)
            rng = np.random.default_rng(config.split_seed)
            graphs = FAMILIES[config.graphs](2 * (held_out + samples), rng)
            test, validation, train = np.split(np.arange(len(graphs)), [held_out, 2 * held_out])
        else:
            graphs = read_graphs(config.data, MAX_FULL_GRAPH)
            stated = np.full(len(graphs), TRAIN) if graphs.split is None else graphs.split
            train, validation, test = split(stated, config)
            samples = len(train)
        dataset, shapes = _as_dataset(graphs), graphs.fingerprints()
        tested: Dataset = Subset(dataset, test)
        unseen = [shapes[validation], shapes[test]]
        if config.test:
            given = read_graphs(config.test, MAX_FULL_GRAPH)
            tested, unseen[1] = _as_dataset(given), given.fingerprints()
            names = [f"Graph {number + 1} of {config.test}" for number in range(len(given))]
            used = _hashes(graphs, np.concatenate([train, validation]))
            check_apart(
                used, _hashes(given, range(len(given))), names, refuse=not config.legacy_reader
            )
        # Small graphs recur, so a held-out one could otherwise have been trained on.
        train = train[~np.isin(shapes[train], np.concatenate(unseen))][:samples]
        if not len(train):
            raise InputError("Every training graph is a copy of a held-out one. Give more graphs.")
        return Data(Subset(dataset, train), Subset(dataset, validation) or None, tested or None)

    def build_model(self) -> nn.Module:
        return GraphAutoencoder(self.config)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        logits, edges = _pairs(model, batch)
        total = binary_cross_entropy_with_logits(logits, edges.to(logits.dtype), reduction="sum")
        return total / len(batch["mask"])

    def measure(self, model: nn.Module, batches: Iterable[Batch]) -> Metrics:
        means = Means()
        for batch in batches:
            logits, edges = _pairs(model, batch)
            bce = binary_cross_entropy_with_logits(logits, edges.to(logits.dtype), reduction="none")
            means.add(bce=bce, error=(logits > 0) != edges, found=(logits > 0) & edges)
        metrics = means.result()
        found, error = metrics.pop("found"), metrics["error"]
        return {"f1": 2 * found / (2 * found + error) if error else 1.0, **metrics}

    def audit_example(self, batch: Batch) -> Any:
        nodes = int(batch["mask"][0].sum())
        generator = torch.Generator().manual_seed(self.config.seed)
        noise = torch.randn(1, nodes, self.config.dim, generator=generator, dtype=self.dtype)
        return {"adjacency": batch["adjacency"][:1, :nodes, :nodes], "noise": noise}

    def read_dataset(self, path: Sources) -> Dataset:
        return _as_dataset(read_graphs(path, MAX_FULL_GRAPH))

    def predict(self, model: nn.Module, source: Sources, out: Path) -> int:
        def records(done: int, batch: Batch) -> list[dict[str, Any]]:
            embedding = model(**batch)[0].cpu().numpy()
            return [
                {"graph": done + graph + 1, "node": node + 1}
                | columns({"embedding": embedding[graph, node]})
                for graph, node in batch["mask"].nonzero().tolist()
            ]

        graphs = self.read_dataset(source)
        batches = InOrder(graphs, self.config, device_of(model), "Predicting")
        write_table(out, map(records, batches.starts, batches))
        return len(graphs)


def _pairs(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the logit and the truth of every pair of distinct nodes, each pair once."""
    real = (batch["mask"][:, :, None] & batch["mask"][:, None]).triu(1)
    return model(**batch)[1][real], batch["adjacency"][real]


def _hashes(graphs: Graphs, rows: Iterable[int]) -> list[bytes]:
    return [fingerprint(graphs.adjacency[i][np.ix_(graphs.mask[i], graphs.mask[i])]) for i in rows]


def _as_dataset(graphs: Graphs) -> TensorSet:
    return TensorSet({key: torch.from_numpy(getattr(graphs, key)) for key in ("adjacency", "mask")})
