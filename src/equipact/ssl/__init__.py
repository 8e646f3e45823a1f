"""Learn invariant and equivariant image features without labels, and evaluate any encoder."""

from equipact.ssl.augment import Augment
from equipact.ssl.backbones import build_encoder
from equipact.ssl.distributed import synchronised_batch_norm
from equipact.ssl.encoders import Encoder, SmallEncoder
from equipact.ssl.evaluation import evaluate
from equipact.ssl.features import embed
from equipact.ssl.heads import Embeddings, Experts, Head, Predictor, Router
from equipact.ssl.learner import Learner
from equipact.ssl.losses import info_nce
from equipact.ssl.results import Evaluation

__all__ = [
    "Augment",
    "Embeddings",
    "Encoder",
    "Evaluation",
    "Experts",
    "Head",
    "Learner",
    "Predictor",
    "Router",
    "SmallEncoder",
    "build_encoder",
    "embed",
    "evaluate",
    "info_nce",
    "synchronised_batch_norm",
]
