"""The settings of `nbody` and `autoencoder`."""

from typing import ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from equipact.train.config import Files, Optimizer
from equipact.train.configs.networks import MAX_GENERATED, NetworkConfig


class NBodyConfig(NetworkConfig):
    """Predict where charged particles will be, on simulated systems or on your own."""

    presets: ClassVar = {
        "paper": {
            **{"simulator": "published", "edge_inputs": "paper", "velocity_weight": 0, "huber": 0},
            **{"optimizer": "adam", "lr": 5e-4, "weight_decay": 1e-12, "schedule": "constant"},
            **{"warmup": 0, "clip": 0, "epochs": 10_000, "validations": 2000, "features": 64},
        }
    }

    data: Files | None = None
    """An npz file with x, v, charge and y, and optionally y_velocity and split. Else simulate."""
    simulator: Literal["clean", "published"] = "clean"
    """Without data: the conservative simulator, or the paper's, which clips forces."""
    samples: int | None = Field(None, ge=1, le=MAX_GENERATED)
    """Train on at most this many systems. Without data, this many are simulated, or else 3,000."""
    particles: int = Field(5, ge=2, le=100)
    """Without data: particles in a system."""
    horizon: PositiveInt = 1000
    """Simulator steps of 0.001 between input and label."""
    edge_inputs: Literal["relative", "paper"] = "relative"
    """paper: the charge product and d². relative: also the Coulomb term and the relative motion."""
    velocity_weight: NonNegativeFloat = 0.05
    """Weight of the loss on the later velocities; 0 for a model that gives positions only."""
    huber: NonNegativeFloat = 0.2
    """Error beyond which the loss is linear, as close encounters are chaotic; 0 for plain MSE."""
    features: PositiveInt = 32
    epochs: PositiveInt | None = 60
    batch_size: PositiveInt = 100
    lr: PositiveFloat = 8e-3
    clip: NonNegativeFloat = 0.1
    validations: PositiveInt | None = 10


class AutoencoderConfig(NetworkConfig):
    """Embed graphs so that the distances between nodes give back the edges."""

    presets: ClassVar = {
        "paper": {
            **{"optimizer": "adam", "lr": 1e-4, "weight_decay": 1e-16, "batch_size": 1},
            **{"warmup": 0, "clip": 0, "epochs": 100},
            **{"features": 64, "layers": 4, "radial": 0, "sum_divisor": 1},
        }
    }

    data: Files | None = None
    """An npz file with adjacency (graphs, n, n), and n_nodes if it is padded. Else generate."""
    graphs: Literal["erdos-renyi", "community"] = "erdos-renyi"
    """Without data: the family of random graphs."""
    samples: int | None = Field(None, ge=1, le=MAX_GENERATED // 10)
    """Train on at most this many graphs. Without data, this many are drawn, or else 5,000."""
    dim: PositiveInt = 8
    """Dimensions of the embedding, and of the noise that it starts from."""
    radial: NonNegativeInt = 16
    """Radial basis functions; 0 gives EGNN the paper's bare d², and others their own default."""
    sum_divisor: PositiveFloat = 8.0
    """What summed messages are divided by."""
    features: PositiveInt = 24
    layers: PositiveInt = 6
    epochs: PositiveInt | None = 8
    batch_size: PositiveInt = 16
    optimizer: Optimizer = "soap"
    lr: PositiveFloat = 1e-2
    clip: NonNegativeFloat = 1.0
