"""Charged particles in a uniform field: which symmetry is left, and what relaxing gains.

One network is trained strictly E(3)-equivariant, and again with a learnt, capped free path. That is
done with the field on and off, and the auditor then checks the bound of each relaxed model.

    python examples/field_relaxation.py [--steps 400] [--cost]
"""

import argparse

import torch
from torch import nn

import equipact as eq
from equipact.dynamics import NBody
from equipact.models import EGNN, Dense

FIELD = (0.0, 0.0, 1.0)
INPUTS = {"x": "point[atom]", "v": "vector[atom]", "charge": "scalar[atom]"}
ONE_SYSTEM = eq.Contract("E(3) * S(atom)", INPUTS, "point[atom]")
BATCH = eq.Contract(
    "E(3)", {name: law.replace("[", "[_, ") for name, law in INPUTS.items()}, "point[_, atom]"
)
CAP = 0.5
PENALTY = 0.003


class Strict(nn.Module):
    def __init__(self):
        super().__init__()
        options = {"species": 0, "edge_features": 1, "velocities": True}
        self.network = Dense(EGNN(outputs={"x": "point[atom]"}, features=32, layers=2, **options))

    def forward(self, x, v, charge):
        products = charge[:, :, None, None] * charge[:, None, :, None]
        return self.network(x, vel=v, edge_attr=products)["x"]


class Free(nn.Module):
    """Any map at all. It does not know the direction of the field."""

    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(7, 32), nn.SiLU(), nn.Linear(32, 3))

    def forward(self, x, v, charge):
        return self.mlp(torch.cat([x, v, charge[..., None]], -1))


def simulate(field, count, seed):
    data = NBody(dt=0.005, softening=0.5, field=field).sample(
        count, warmup=0, horizon=100, seed=seed
    )
    tensors = {name: torch.tensor(values).float() for name, values in data.items()}
    return {name: tensors[name] for name in INPUTS}, tensors["y"]


def train(model, inputs, targets, steps):
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for rows in torch.randint(len(targets), (steps, 64)):
        loss = (model(**{k: v[rows] for k, v in inputs.items()}) - targets[rows]).square().mean()
        if isinstance(model, eq.Relaxed):
            loss = loss + PENALTY * model.weight
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimiser.step()
        schedule.step()
    return model.eval()


def compare(field, steps=400):
    """Return held-out errors, and the relaxed model's weight, bound and audit."""
    training, (inputs, targets) = simulate(field, 2000, 0), simulate(field, 500, 1)
    found = {}
    for name in ("strict", "relaxed"):
        torch.manual_seed(0)
        model = Strict()
        if name == "relaxed":
            model = eq.Relaxed(model, BATCH, residual=Free(), weight="learnt", cap=CAP)
        train(model, *training, steps)
        found[name] = (model(**inputs) - targets).square().mean().item()
    example = {name: values[:32] for name, values in inputs.items()}
    audit = eq.audit(
        model.requires_grad_(False),
        BATCH,
        example,
        tolerance=eq.Tolerance(absolute=model.bound),
        trials=2,
        explain=False,
    )
    return found | {"weight": model.weight.item(), "bound": model.bound, "audit": audit}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--cost", action="store_true", help="Also ask for a recommendation.")
    options = parser.parse_args()
    if options.cost:
        print(eq.symmetry_cost(ONE_SYSTEM, *simulate(FIELD, 2000, 0), steps=options.steps), "\n")
    for name, field in (("on", FIELD), ("off", None)):
        found = compare(field, options.steps)
        audit = found["audit"]
        largest = max(result.absolute or 0 for result in audit.results)
        print(
            f"field {name}: MSE {found['strict']:.2g} strict, {found['relaxed']:.2g} relaxed; "
            f"weight {found['weight']:.2g}, bound {found['bound']:.2g}; "
            f"audited defect {largest:.2g} ({audit.verdict}, status {audit.status})"
        )


if __name__ == "__main__":
    main()
