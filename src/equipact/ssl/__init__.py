"""Learn invariant and equivariant image features without labels, and evaluate any encoder."""

from equipact.ssl.augment import Augment
from equipact.ssl.distributed import synchronised_batch_norm
from equipact.ssl.encoders import Encoder, SmallEncoder
from equipact.ssl.heads import Embeddings, Experts, Head, Predictor, Router
from equipact.ssl.learner import Learner
from equipact.ssl.losses import info_nce

__all__ = [
    "Augment",
    "Embeddings",
    "Encoder",
    "Experts",
    "Head",
    "Learner",
    "Predictor",
    "Router",
    "SmallEncoder",
    "info_nce",
    "synchronised_batch_norm",
]
