"""Learn invariant and equivariant image features without labels, and evaluate any encoder."""

from equipact.ssl.augment.views import Augment
from equipact.ssl.evaluation.features import embed
from equipact.ssl.evaluation.pipeline import evaluate
from equipact.ssl.evaluation.results import Evaluation
from equipact.ssl.model.backbones import build_encoder
from equipact.ssl.model.distributed import synchronised_batch_norm
from equipact.ssl.model.encoders import Encoder, SmallEncoder
from equipact.ssl.model.heads import Embeddings, Experts, Head, Predictor, Router
from equipact.ssl.model.learner import Learner
from equipact.ssl.model.losses import info_nce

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
