"""Models from robotics, proteins, detection, volumes and PDEs, each sound and with one fault."""

import linecache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from torch import nn
from torchvision import tv_tensors

import equipact as eq

MODELS = {}
LEGS = eq.representation("D(1)", order=[3, 4, 5, 0, 1, 2], signs=[-1, 1, 1, -1, 1, 1])
PADDED = eq.Contract(
    "E(3) * S(atom)",
    {"pos": "point[_, atom]", "z": "scalar[_, atom]", "real": "mask[_, atom]"},
    ("scalar[_]", "vector[_, atom]"),
)


def model(make):
    """`make(fault)` gives the model, its contract and an example."""
    MODELS[make.__name__] = make
    return make


def quaternions(*shape):
    return F.normalize(torch.randn(*shape, 4), dim=-1)


def poses(count):
    found = torch.eye(4).repeat(count, 1, 1)
    found[:, :3, :3] = torch.from_numpy(Rotation.from_quat(quaternions(count)).as_matrix())
    found[:, :3, 3] = torch.randn(count, 3)
    return found


def smooth(x, mode="circular"):
    return F.avg_pool2d(F.pad(x, (1, 1, 1, 1), mode), 3, 1)


def peaks(x, mode="circular"):
    """(column, row) and height of the local maxima of one (C, H, W) image."""
    heat = smooth(x.mean(0)[None, None], mode)
    is_peak = (heat == F.max_pool2d(F.pad(heat, (1, 1, 1, 1), mode), 3, 1))[0, 0]
    return is_peak.nonzero().flip(1).to(x.dtype), heat[0, 0][is_peak]


@model
def relative_poses(fault):
    """The sound one relies on orthonormal axes, so nearby inputs must have them."""

    def distance(frames):
        axes, origins = frames[:, :3, :3], frames[:, :3, 3]
        local = torch.einsum("nij,nmi->nmj", axes, origins[None] - origins[:, None] * (not fault))
        return torch.einsum("nij,nj->ni", axes, local.tanh().mean(1)) + origins

    return distance, eq.Contract("SE(3) * S(n)", "pose[n]", "point[n]"), poses(5)


@model
def planar_poses(fault):
    def ahead(pose):
        step = pose.new_tensor([[1, 0, 0.5], [0, 1, 0], [0, 0, 1]])
        return step @ pose if fault else pose @ step

    return (
        ahead,
        eq.Contract("SE(2)", "pose", "pose"),
        torch.tensor([[0, -1, 2], [1, 0, 3], [0, 0, 1.0]]),
    )


@model
def angle_between_quaternions(fault):
    def angle(a, b):
        dot = (a * b).sum(-1)
        return (dot if fault else dot.abs()).acos()

    contract = eq.Contract("SO(3)", ("quaternion", "quaternion"), "scalar")
    return angle, contract, (quaternions(), quaternions())


@model
def packed_end_effector(fault):
    """numpy and scipy, which choose their own sign."""

    def reach(state):
        turn = Rotation.from_quat(state[:, 3:7])
        tip = state[:, :3] + turn.apply([0, 0, 0.1], inverse=fault)
        wrist = turn * Rotation.from_rotvec(state[:, 7:] * [1, 0, 0])
        return np.c_[tip, wrist.as_quat(canonical=True), state[:, 7:]]

    law = "point + quaternion(order=xyzw) + scalar"
    state = torch.cat([torch.randn(4, 3), quaternions(4), torch.rand(4, 1)], 1).numpy()
    return reach, eq.Contract("SE(3)", law, law), state


@model
def frames_from_backbone(fault):
    def frames(pos):
        a, b = pos[:, 0] - pos[:, 1], pos[:, 2] - pos[:, 1]
        first, third = F.normalize(a, dim=-1), F.normalize(torch.linalg.cross(a, b), dim=-1)
        return torch.stack([first, torch.linalg.cross(third, first), third], -2 if fault else -1)

    return frames, eq.Contract("SE(3) * S(n)", "point[n]", "rotation[n]"), torch.randn(4, 3, 3)


@model
def quadruped(fault):
    net = nn.Sequential(nn.Linear(6, 16), nn.ELU(), nn.Linear(16, 6))

    def mirrored(x):
        return x.roll(3, -1) * x.new_tensor([1 if fault else -1, 1, 1] * 2)

    return (
        lambda x: net(x) + mirrored(net(mirrored(x))),
        eq.Contract("D(1)", LEGS, LEGS),
        torch.randn(4, 6),
    )


@model
def torchvision_layout(fault):
    """Images of two sizes. The fault gives each box its neighbor's label."""

    def detect(images):
        found = []
        for image in images:
            centres, scores = peaks(image, "replicate")
            boxes = torch.cat([centres - scores[:, None], centres + scores[:, None]], 1) + 0.5
            labels = (1000 * scores).long() % 3
            found.append({"boxes": boxes, "scores": scores, "labels": labels.roll(int(fault))})
        return found

    return detect, eq.presets.detector("D(4)"), ([torch.rand(3, 12, 17), torch.rand(3, 15, 11)],)


@model
def detections_that_get_lost(fault):
    """The fault drops whatever lies in the left third."""

    def detect(x):
        centres, scores = peaks(x[0])
        kept = centres[:, 0] >= (5 if fault else 0)
        return torch.cat([centres - 1, centres + 2, scores[:, None]], 1)[kept]

    contract = eq.Contract("D(1)", "image", "(box + scalar)[found]", unordered="found")
    return detect, contract, torch.rand(1, 1, 15, 15)


@model
def queries(fault):
    """A batch of relative boxes in any order. The fault divides by the wrong side."""

    def detect(x):
        scores, places = smooth(x).flatten(1).topk(4, sorted=False)
        height, width = x.shape[2:]
        centres = torch.stack([places % width, places // width], -1) + 0.5
        size = x.new_tensor([height, width] if fault else [width, height])
        return torch.cat([centres, scores[..., None].expand(-1, -1, 2)], -1) / size.repeat(
            2
        ), scores

    outputs = ("box(format=cxcywh, units=relative)[_, q]", "scalar[_, q]")
    return detect, eq.Contract("D(4)", "image", outputs, unordered="q"), torch.rand(3, 1, 9, 12)


@model
def detector_under_shifts(fault):
    def detect(x):
        centres, scores = peaks(x[0], "constant")
        centres = centres // 2 * 2 if fault else centres
        return {"boxes": torch.cat([centres, centres + 1], 1), "scores": scores}

    return detect, eq.presets.detector("Shift(1, margin=3)"), torch.rand(1, 1, 24, 24)


@model
def left_and_right_eye(fault):
    """Each eye is the other's mirror image, which the fault forgets."""
    eye = nn.Conv2d(1, 1, 3, padding=1, bias=False)

    def find(x):
        other = eye(x).square() if fault else eye(x.flip(3)).flip(3)
        heat = torch.cat([smooth(x), eye(x), other], 1).mul(9).flatten(2).softmax(2)
        rows, columns = torch.meshgrid(*map(torch.arange, x.shape[2:]), indexing="ij")
        return heat @ torch.stack([columns, rows], -1).flatten(0, 1).to(x.dtype)

    return find, eq.presets.keypoints(pairs=[(1, 2)]), torch.rand(2, 1, 8, 11)


@model
def prompted_mask(fault):
    def segment(x, click):
        rows, columns = torch.meshgrid(*map(torch.arange, x.shape[-3:-1]), indexing="ij")
        offsets = torch.stack([columns, rows], -1) - click + 0.5 * fault
        return x.mean(-1, True) * offsets.square().sum(-1, True).div(-9).exp()

    last = "image(layout=hwc)"
    example = (torch.rand(7, 10, 3), torch.tensor([6.2, 2.5]))
    return segment, eq.Contract("D(4)", (last, "keypoint"), last), example


@model
def oblong_tokens(fault):
    def tokens(x):
        patches = F.avg_pool2d(x, 4).tanh()
        patches = (patches.mT if fault else patches).flatten(2).mT
        return torch.cat([patches.mean(1, True), patches.amax(1, True), patches], 1)

    contract = eq.Contract("D(4) * Shift(4)", "image", "tokens(prefix=2)")
    return tokens, contract, torch.rand(2, 3, 8, 12)


@model
def neural_operator(fault):
    weight = nn.Parameter(torch.randn(2, 2, 5, dtype=torch.cfloat))

    def operator(u):
        u = u + fault * torch.linspace(0, 1, u.shape[-1])
        spectrum = torch.fft.rfft(u)[..., :5]
        mixed = torch.einsum("bik,iok->bok", spectrum, weight.detach().to(spectrum))
        return F.gelu(torch.fft.irfft(mixed, u.shape[-1]))

    return operator, eq.Contract("Shift(1, dim=1)", "image", "image"), torch.randn(3, 2, 20)


@model
def strided_signal_with_a_margin(fault):
    net = nn.Sequential(nn.Conv1d(2, 4, 5, 2, 2), nn.Tanh(), nn.Conv1d(4, 2, 3, 1, 1))
    group = f"Shift({1 if fault else 2}, dim=1, margin=6)"
    return net, eq.Contract(group, "image", "image"), torch.randn(1, 2, 40)


@model
def margins_spare_no_rotation(fault):
    def blur(x):
        return F.avg_pool2d(F.pad(x, (1, 1, 1, 1)), 3, 1) + fault * F.pad(x[..., :1], (0, 11))

    return (
        blur,
        eq.Contract("D(4) * Shift(1, margin=1)", "image", "image"),
        torch.rand(1, 1, 12, 12),
    )


@model
def organs(fault):
    def segment(x):
        blurred = F.avg_pool3d(x, 3, 1, 1)
        return (blurred + fault * x.roll(1, 2)).argmax(1)

    return segment, "segmentation", torch.rand(1, 3, 5, 6, 7)


@model
def jet_tagger(fault):
    def tag(p):
        dots = p @ (p * p.new_tensor([1, 1 if fault else -1, -1, -1])).T
        return dots.asinh().mean(), dots.tanh() @ p

    momenta = torch.randn(6, 3)
    jet = torch.cat([momenta.norm(dim=1, keepdim=True), momenta], 1)
    return tag, eq.Contract("Lorentz * S(n)", "vector[n]", ("scalar", "vector[n]")), jet


@model
def masses_of_fast_pions(fault):
    """A step of 5% in the energy alone would make each mass imaginary."""

    def masses(p):
        return (p[:, 0].square() - p[:, 1 : 3 if fault else 4].square().sum(1)).sqrt()

    momenta = 10 * torch.randn(6, 3)
    pions = torch.cat([(momenta.square().sum(1, True) + 0.02).sqrt(), momenta], 1)
    return masses, eq.Contract("Lorentz * S(n)", "vector[n]", "scalar[n]"), pions


@model
def massless_particles(fault):
    """The sound one relies on the energy being the momentum's length."""

    def mass(p):
        energies = p[:, 1 : 3 if fault else 4].norm(dim=1)
        return energies.sum().square() - p[:, 1:].sum(0).square().sum()

    return mass, eq.Contract("Lorentz", "vector", "scalar"), jet_tagger(fault)[2]


@model
def position_inside_a_margin(fault):
    conv, contract = nn.Conv2d(1, 1, 3, padding=1), eq.presets.dense_image("Shift(1, margin=5)")
    return lambda x: conv(x) + fault * torch.arange(13.0) / 1e3, contract, torch.rand(1, 1, 13, 13)


@model
def torchvisions_tensors(fault):
    """They keep their class, and a box's canvas turns with the image."""

    def gaps(image, boxes):
        assert isinstance(image, tv_tensors.Image) and boxes.canvas_size == image.shape[1:]
        far = boxes.new_tensor(boxes.canvas_size[::-1]) - boxes[:, 2:] - 1 * fault
        return torch.minimum(boxes[:, :2], far).amin(1) * image.mean()

    corners = [[1.2, 2, 4, 5.5], [3, 2.3, 10.6, 5]]
    boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=(8, 11))
    example = (tv_tensors.Image(torch.rand(3, 8, 11)), boxes)
    return gaps, eq.Contract("D(4)", ("image", "box"), "scalar"), example


def padded_example(lengths=(7, 4), fill=0.0):
    real = torch.arange(7) < torch.tensor(lengths)[:, None]
    pos = torch.randn(2, 7, 3).masked_fill(~real[..., None], fill)
    return {"pos": pos, "z": torch.randint(1, 5, (2, 7)) * real, "real": real}


def attention(pos, z, real, fault=False):
    """Padded rows come out as NaN. The fault masks the result, but not the softmax."""
    offsets = pos[:, :, None] - pos[:, None]
    logits, pairs = -offsets.norm(dim=-1) * z[:, None], real[:, :, None] & real[:, None]
    weights = logits.softmax(2) * pairs if fault else logits.where(pairs, -torch.inf).softmax(2)
    vectors = (weights[..., None] * offsets.where(pairs[..., None], 0)).sum(2)
    return vectors.norm(dim=-1).where(real, 0).sum(1), vectors


@model
def masked_attention(fault):
    return lambda **x: attention(**x, fault=fault), PADDED, padded_example()


@model
def mask_without_padding(fault):
    return lambda **x: attention(**x, fault=fault), PADDED, padded_example((7, 7))


@model
def transformer_with_its_own_mask(fault):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0).eval()
    laws = {"x": "scalar[n, _]", "padding": "mask(real=0)[_, n]"}
    example = {"x": torch.randn(5, 2, 8), "padding": torch.arange(5) >= torch.tensor([[5], [3]])}

    def encode(x, padding):
        return layer(x, src_key_padding_mask=None if fault else padding)

    return encode, eq.Contract("S(n)", laws, "scalar[n, _]"), example


@pytest.mark.parametrize("fault", [False, True], ids=["sound", "faulty"])
@pytest.mark.parametrize("name", MODELS)
def test_verdict(name, fault):
    report = eq.audit(*MODELS[name](fault))
    assert report.verdict == ("broken" if fault else "holds"), report
    assert "stopped early" not in str(report)
    assert "blind" not in str(report) or "mask" in name


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("masked_attention", "Padding reaches real entries"),
        ("angle_between_quaternions", "same rotation"),
        ("prompted_mask", "0.5 px"),
        ("frames_from_backbone", "vector|world to the body"),
    ],
)
def test_the_cause_is_named_and_the_witness_replays(name, words, tmp_path):
    arguments = MODELS[name](True)
    report = eq.audit(*arguments)
    assert any(option in report.reason for option in words.split("|"))
    report.save(tmp_path / "report.json")
    report.save(tmp_path / "report.html")
    assert eq.replay(eq.Report.load(tmp_path / "report.json").witness, *arguments) > 1e-3


def test_padding_may_hold_nan_and_its_amount_is_not_tested():
    report = eq.audit(attention, PADDED, padded_example(fill=torch.nan))
    assert (report.verdict, "amount of padding" in str(report)) == ("holds", True)


def test_a_subclass_that_keeps_itself_is_traced():
    class Tagged(torch.Tensor):
        """As MONAI's MetaTensor does, every operation returns the subclass."""

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return super().__torch_function__(func, types, args, kwargs)

    def segment(x):
        assert isinstance(x, Tagged)
        return x.tanh().cumsum(2).sin()

    report = eq.audit(segment, "segmentation", torch.rand(1, 1, 4, 5, 6).as_subclass(Tagged))
    assert (report.verdict, report.suspect.op) == ("broken", "cumsum")
    assert "cumsum" in linecache.getline(report.suspect.file, report.suspect.line)


def test_a_margin_that_covers_the_image_proves_nothing():
    contract = eq.Contract("Shift(1, margin=4)", "image", "image")
    report = eq.audit(nn.Conv2d(1, 1, 3, padding=1), contract, torch.rand(1, 1, 8, 8))
    assert (report.verdict, "margin" in report.reason) == ("inconclusive", True)


def test_the_remedy_for_zero_padding_works():
    net, x = nn.Conv2d(1, 2, 5, padding=2), torch.rand(1, 1, 12, 12)
    assert "margin=" in eq.audit(net, eq.Contract("Shift(1)", "image", "image"), x).remedy
    narrow, wide = (eq.audit(net, eq.presets.dense_image(eq.Shift(margin=m)), x) for m in (1, 2))
    assert (narrow.verdict, wide.verdict) == ("broken", "holds")
    assert "widen the margin" in narrow.remedy


@pytest.mark.parametrize(
    ("shape", "words"), [((1, 1, 6, 6, 6), "dim=3"), ((2, 3, 32), "dim=1"), ((3, 8, 8), None)]
)
def test_the_default_shift_says_what_it_did_not_move(shape, words):
    report = eq.audit(torch.tanh, eq.Contract("Shift(1)", "image", "image"), torch.rand(shape))
    for lines in (report.notes, report.untested):
        assert [words in line for line in lines if "Shift(k" in line] == [True] * bool(words)


def test_channels_last_off_the_grid_is_channels_first():
    x, last = torch.rand(1, 2, 24, 24), "image(layout=hwc)"
    first = eq.audit(smooth, eq.Contract("C(8)", "image", "image"), x)
    other = eq.audit(
        lambda x: smooth(x.movedim(3, 1)).movedim(1, 3),
        eq.Contract("C(8)", last, last),
        x.movedim(1, 3),
    )
    assert other.verdict == first.verdict == "approximate"
    assert other.defect == pytest.approx(first.defect, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "group", "outputs"),
    [
        ("relative_poses", "SE(3) * S(n)", "point[n]"),
        ("frames_from_backbone", "SE(3) * Scale * S(n)", "rotation[n]"),
        ("quadruped", "D(1)", LEGS),
        ("packed_end_effector", "SE(3)", "point + quaternion(order=xyzw) + scalar"),
        ("left_and_right_eye", "D(1)", "keypoint(pairs=[[1, 2]])"),
        ("oblong_tokens", "D(4) * Shift(4)", "tokens(prefix=2)"),
        ("neural_operator", "Shift(1, dim=1)", "image"),
        ("organs", "Cube(48)", "image"),
        ("jet_tagger", "Lorentz * S(n)", ("scalar", "vector[n]")),
        ("detections_that_get_lost", "D(4) * Shift(1)", "(box + scalar)[found]"),
        ("masked_attention", "E(3) * S(atom)", ("scalar", "vector[_, atom]")),
    ],
)
def test_discovery(name, group, outputs):
    function, contract, example = MODELS[name](False)
    inputs = getattr(contract, "inputs", "image")
    found = eq.discover(function, inputs, example)
    assert (
        found.contract.to_dict()["outputs"]
        == eq.Contract(group, inputs, outputs).to_dict()["outputs"]
    )
    assert (str(found.contract.group), found.report.verdict) == (group, "holds")


def test_discovery_of_unordered_boxes():
    def detect(x):
        centres, scores = peaks(x[0])
        return {"boxes": torch.cat([centres - 1, centres + 2], 1), "scores": scores}

    found = eq.discover(detect, "image", torch.rand(1, 1, 12, 12)).contract
    outputs = {"boxes": "box[found]", "scores": "scalar[found]"}
    assert found == eq.Contract("D(4) * Shift(1)", "image", outputs, unordered="found")


def test_discovery_of_the_joints_that_a_mirror_swaps():
    policy, _, example = quadruped(False)
    found = eq.discover(lambda x: policy(x)[:, [0, 3, 1, 4]], LEGS, example).contract
    assert found.outputs == eq.representation("D(1)", order=[1, 0, 3, 2], signs=[-1, -1, 1, 1])
