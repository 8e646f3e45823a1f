import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import cosine_similarity

import equipact as eq
from equipact.ssl import Augment, Experts, Head, Learner, Predictor, SmallEncoder, info_nce
from equipact.ssl.model.exports import write_export
from equipact.ssl.model.heads import METHODS
from equipact.ssl.model.learner import TrainedEncoder
from tests.tutorial import run_python


def naive_info_nce(first, second, temperature=0.2):
    rows, total = [*first, *second], 0
    for i, anchor in enumerate(rows):
        scores = [(cosine_similarity(anchor, row, dim=0) / temperature).exp() for row in rows]
        partner = scores[(i + len(first)) % len(rows)]
        total = total - (partner / sum(s for k, s in enumerate(scores) if k != i)).log()
    return total / len(rows)


def test_info_nce_and_its_gradient_match_a_loop():
    pair = torch.randn(2, 5, 7, dtype=torch.float64, requires_grad=True)
    ours, naive = info_nce(*pair, 0.3), naive_info_nce(*pair, 0.3)
    torch.testing.assert_close(ours, naive)
    torch.testing.assert_close(torch.autograd.grad(ours, pair), torch.autograd.grad(naive, pair))


def test_info_nce_is_lightlys_nt_xent(monkeypatch):
    monkeypatch.setenv("LIGHTLY_DID_VERSION_CHECK", "True")
    from lightly.loss import NTXentLoss

    pair = torch.randn(2, 33, 128)
    torch.testing.assert_close(info_nce(*pair), NTXentLoss(temperature=0.2)(*pair))


def test_info_nce_keeps_float32_under_autocast():
    pair = torch.randn(2, 16, 32)
    with torch.autocast("cpu"):
        inside = info_nce(*pair)
    assert inside == info_nce(*pair)


def test_equal_embeddings_give_the_logs_of_the_row_counts():
    learner = Learner(SmallEncoder(2), Augment(8), "equimod")
    nn.init.zeros_(learner.head.experts.weights[2])
    for parameter in learner.predictor.phi[-1].parameters():
        nn.init.zeros_(parameter)
    losses = learner(torch.rand(6, 3, 8, 8))
    assert losses["invariant"].item() == pytest.approx(math.log(2 * 6 - 1))
    assert losses["equivariant"].item() == pytest.approx(math.log(4 * 6 - 1))


def plain_expert(experts, k):
    """Expert k as an ordinary perceptron."""
    width = experts.weights[0].shape[1]
    layers = [nn.Linear(width, len(weight[k]), bias=False) for weight in experts.weights]
    for layer, weight in zip(layers, experts.weights, strict=True):
        layer.weight = nn.Parameter(weight[k].detach())
    layers[2].bias = nn.Parameter(experts.bias[k, :, 0].detach())
    hidden = [part for layer in layers[:2] for part in (layer, nn.BatchNorm1d(width), nn.ReLU())]
    return nn.Sequential(*hidden, layers[2])


def test_batched_experts_are_separate_perceptrons_in_training_and_after():
    experts, features = Experts(12, 3), torch.randn(9, 12)
    plain = nn.ModuleList(plain_expert(experts, k) for k in range(3))
    for training in (True, False):
        expected = torch.stack([expert(features) for expert in plain.train(training)], dim=1)
        torch.testing.assert_close(experts.train(training)(features), expected)


def test_mmoe_routed_in_halves_is_half_of_star_ss():
    shared, routed = Head("star-ss", 12), Head("star-mmoe", 12, experts=3)
    routed.experts.load_state_dict(shared.experts.state_dict())
    for router, halves in zip(routed.routers, ([0.5, 0.5, 0], [0, 0.5, 0.5]), strict=True):
        router.load_state_dict({"weight": torch.zeros(3, 12), "bias": torch.tensor(halves).log()})
    features = torch.randn(9, 12)
    own, common, other = (plain_expert(shared.experts, k)(features) for k in range(3))
    torch.testing.assert_close(shared(features)[:2], (own + common, other + common))
    torch.testing.assert_close(routed(features)[:2], tuple(z / 2 for z in shared(features)[:2]))


def test_routers_weigh_the_experts_for_each_image():
    head, features = Head("star-mmoe", 12, experts=4), torch.randn(9, 12)
    outputs = [plain_expert(head.experts, k)(features) for k in range(4)]
    for router, embedding in zip(head.routers, head(features)[:2], strict=True):
        weights = (features @ router.weight.T + router.bias).softmax(1)
        expected = sum(weights[:, k, None] * output for k, output in enumerate(outputs))
        torch.testing.assert_close(embedding, expected)


def test_the_two_predictors():
    def widths(predictor):
        return [tuple(m.weight.T.shape) for m in predictor.modules() if isinstance(m, nn.Linear)]

    star, published = Predictor(), Predictor(residual=False)
    assert widths(star) == [(11, 128), (256, 512), (512, 512), (512, 128)]
    assert widths(published) == [(11, 128), (256, 128)]
    z, a = 5 + torch.randn(9, 128), torch.randn(9, 11)
    torch.testing.assert_close(star(z, a), z + star.phi(torch.cat([z, star.psi(a)], 1)))
    assert published(z, a).mean(0).abs().max() < 1e-4
    assert Head("equimod-published", 128)(z).equivariant.mean(0).abs().max() < 1e-4


@pytest.mark.parametrize("method", METHODS)
def test_a_learners_loss_and_gradient_follow_the_formula(method):
    augment = Augment(8)
    learner = Learner(SmallEncoder(2), augment, method, equivariant_weight=0.7, source=(3, 12, 10))
    learner, images = learner.double(), torch.rand(3, 3, 12, 10, dtype=torch.float64)
    views, drawn = zip(*(augment(images) for _ in range(2)), strict=True)
    first, second, original = (
        learner.head(learner.encoder(x)) for x in (*views, augment.original(images))
    )
    expected = naive_info_nce(first.invariant, second.invariant)
    if method != "simclr":
        mean, deviation = augment.statistics(12, 10)
        scores = [(a.double() - mean) / deviation for a in drawn]
        predicted = [learner.predictor(original.equivariant, score) for score in scores]
        targets = torch.cat([first.equivariant, second.equivariant])
        expected = expected + 0.7 * naive_info_nce(targets, torch.cat(predicted))
    loss = learner(images, torch.stack(drawn))["loss"]
    torch.testing.assert_close(loss, expected)
    gradients = (torch.autograd.grad(x, [*learner.parameters()]) for x in (loss, expected))
    torch.testing.assert_close(*gradients)


def test_a_learner_takes_any_module_and_leaves_its_modes_and_statistics_alone():
    encoder = nn.Sequential(nn.Conv2d(1, 5, 3), nn.BatchNorm2d(5), nn.Dropout().eval())
    learner = Learner(encoder, Augment(8), source=(1, 8, 8))
    assert [layer.training for layer in encoder] == [True, True, False]
    assert encoder[1].num_batches_tracked == 0
    with torch.autocast("cpu"):
        assert learner(torch.rand(4, 1, 8, 8))["loss"].isfinite()
    assert encoder[1].num_batches_tracked == 3
    with pytest.raises(eq.InputError, match="source="):
        learner(torch.rand(4, 1, 9, 9))


def test_mistakes_are_named():
    with pytest.raises(eq.InputError, match="Did you mean 'star-mmoe'"):
        Head("star_moe", 8)
    with pytest.raises(eq.InputError, match=r"\(4, 8\) and \(3, 8\)"):
        info_nce(torch.ones(4, 8), torch.ones(3, 8))
    with pytest.raises(eq.ModelError, match="cannot take 3 x 8 x 8"):
        Learner(nn.Linear(5, 5), Augment(8))


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained = TrainedEncoder(Learner(eq.ssl.build_encoder("resnet18"), Augment(16), "simclr"))
    write_export(Path("encoder.safetensors"), trained, "resnet18", None)
    names = run_python("self-supervised")
    assert torch.equal(names["model"].conv1.weight, trained.learner.encoder.backbone.conv1.weight)
    assert all(weight.grad.any() for weight in names["learner"].encoder.parameters())
