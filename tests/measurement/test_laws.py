"""`measure` under each kind of group and law, against errors that are known in closed form."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy.spatial.transform import RigidTransform, Rotation
from torch.nn import functional

import equipact as eq

RNG = np.random.default_rng(0)
TURNS = Rotation.random(30, rng=RNG)
IMAGES = torch.tensor(RNG.random((6, 3, 8, 12)))


def measured(model, contract, examples, targets=None, budget=300, **options):
    contract = eq.Contract(*contract) if isinstance(contract, tuple) else contract
    return eq.measure(model, contract, examples, targets, budget=budget, **options)


def only(*arguments, **options):
    (output,) = measured(*arguments, **options).outputs.values()
    return output


@pytest.mark.parametrize("law", ["rotation", "pose"])
def test_a_frame_that_is_offset_in_the_world_and_not_in_the_body(law):
    offset, side = (
        RigidTransform.from_rotation(Rotation.from_rotvec([0.2, 0, 0])),
        3 + (law == "pose"),
    )
    frames = RigidTransform.from_rotation(TURNS).as_matrix()[:, :side, :side]
    matrix, laws = offset.as_matrix()[:side, :side], ("SO(3)", law, law)
    assert only(lambda r: r @ matrix, laws, frames).symmetry_rmse < 1e-12
    # Over all axes, a rotation by t has the mean (1 + 2 cos t) / 3 times the identity.
    expected = 3 * (1 - ((1 + 2 * np.cos(0.2)) / 3) ** 2) / side**2
    assert only(lambda r: matrix @ r, laws, frames).symmetry_rmse ** 2 == pytest.approx(
        expected, 0.1
    )


def test_a_quaternions_sign_is_no_error_in_outputs_or_labels_but_is_one_in_inputs():
    quaternions, law = TURNS.as_quat(), "quaternion(order=xyzw)"
    positive = only(lambda q: q * np.sign(q[3]), ("SO(3)", law, law), quaternions, -quaternions)
    assert max(positive.symmetry_rmse, positive.label_rmse) < 1e-12
    assert positive.apart["quaternion sign"].rmse < 1e-12
    signed = measured(lambda q: q[3], ("T(3)", law, "scalar"), quaternions)
    assert signed.summary.startswith("Quaternion sign changes")


@pytest.mark.parametrize(("law", "centre"), [("box", [4, 3, 8, 5.0]), ("keypoint", [5.5, 3.5])])
def test_a_fixed_place_beside_the_centre_of_an_image(law, centre):
    centre, laws = np.array([centre]), ("D(2)", "image", law)
    assert only(lambda x: centre, laws, IMAGES).symmetry_rmse < 1e-12
    beside = centre + np.resize([2, 0], centre.shape)
    output = only(lambda x: beside, laws, IMAGES, [centre] * len(IMAGES))
    assert (output.symmetry_rmse**2, output.share) == pytest.approx((2, 1))


def test_tokens_of_an_image_that_is_not_square():
    def tokens(x):
        patches = functional.avg_pool2d(x, 4).flatten(2).mT
        return torch.cat([patches.mean(1, keepdim=True), patches], 1)

    laws, places = ("D(1)", "image", "tokens(prefix=1)"), torch.tensor([9, 1, 0, -1, 0, 0, 0])
    assert only(tokens, ("D(4)", *laws[1:]), IMAGES).symmetry_rmse < 1e-12
    embedded = only(lambda x: tokens(x) + places[:, None], laws, IMAGES)
    assert embedded.symmetry_rmse**2 == pytest.approx(2 / 7)


@pytest.mark.parametrize("group", ["D(4)", "SO(2)"])
def test_channels_last_gives_what_channels_first_does(group):
    def model(x):
        return x * torch.linspace(0, 1, x.shape[-1]).roll(2) ** torch.arange(3)[:, None, None]

    images, classes, last = IMAGES[..., :8], IMAGES[:, 0, :, :8].round().long(), "image(layout=hwc)"
    first = only(model, (group, "image", "image"), images, classes, 50)
    second = only(
        lambda x: model(x.movedim(-1, 1)).movedim(1, -1),
        (group, last, last),
        images.movedim(1, -1),
        classes,
        50,
    )
    assert second.symmetry_rmse == pytest.approx(first.symmetry_rmse)
    assert second.classes == first.classes
    assert first.classes.changed.value > 0


def test_padding_is_not_counted_and_must_not_reach_real_outputs():
    real = np.array([True, True, False, False, False])
    examples = [{"x": 50 + x, "real": real} for x in RNG.normal(size=(20, 5, 3))]
    targets = [np.where(real[:, None], example["x"], np.nan) for example in examples]
    laws = ("O(3) * S(atom)", {"x": "point[atom]", "real": "mask[atom]"}, "point[atom]")

    def biased(x, real):
        return np.where(real[:, None], x + np.array([0.3, 0, 0]), np.nan)

    output = only(biased, laws, examples, targets, budget=500)
    assert output.symmetry_rmse**2 == pytest.approx(0.03, rel=0.05)
    assert output.label_rmse**2 == pytest.approx(0.03)
    assert output.apart["padding"].rmse == 0
    assert output.spread < 1
    leaking = measured(lambda x, real: x + x.mean(0), laws, examples, tolerance=1e-3)
    assert (leaking.status, leaking.summary[:15]) == (1, "Padding changes")


def test_a_padded_batch_is_one_example():
    real = torch.tensor([[True, True, False], [True, False, False]])
    laws = ("O(3)", {"x": "vector[_, atom]", "real": "mask[_, atom]"}, "vector[_, atom]")
    example = {"x": torch.tensor(RNG.normal(size=(2, 3, 3))), "real": real}
    output = only(lambda x, real: x + ~real[..., None], laws, [example], [example["x"]], 30)
    assert max(output.symmetry_rmse, output.label_rmse) < 1e-12


def test_detections_are_matched_whatever_their_order_and_count():
    def detect(x, keep=lambda boxes: slice(None)):
        places = (x[0, 0] > 0.9).nonzero().flip(1).double()
        boxes = torch.cat([places, places + 1], 1)
        kept = keep(boxes)
        return [{"boxes": boxes[kept], "labels": (x[0, 0][x[0, 0] > 0.9] > 0.95).long()[kept]}]

    images = torch.cat([IMAGES, 0 * IMAGES[:1]])
    targets = [[{"boxes": detect(x[None])[0]["boxes"].flip(0) + 0.01}] for x in images]
    sound = measured(detect, "detector", images, targets)
    boxes = sound.outputs["0.boxes"]
    assert (boxes.symmetry_rmse, sound.outputs["0.labels"].symmetry_rmse) == (0, 0)
    assert (boxes.label_rmse, boxes.averaged_rmse) == (pytest.approx(0.01), None)

    # Its one object is on the right, where the model is blind. The flip finds it.
    image = torch.zeros(1, 3, 8, 12)
    image[0, 0, 2, 10] = 1
    blind = measured(
        lambda x: detect(x, lambda b: b[:, 0] < 6), "detector", [image] * 2, targets[:2]
    )
    assert blind.outputs["0.labels"].symmetry_rmse == 0.5
    assert blind.outputs["0.boxes"].label_rmse > 1


@pytest.mark.parametrize("shape", [(1, 12), (1, 2, 3, 4)])
def test_shifts_of_signals_and_volumes_move_every_axis(shape):
    dim = len(shape) - 1
    ramp = torch.arange(shape[1]).reshape(-1, *[1] * (dim - 1))
    laws, fields = (
        (f"Shift(1, dim={dim})", "image", "image"),
        torch.tensor(RNG.random((30, *shape))),
    )
    output = only(lambda x: x + ramp, laws, fields, budget=600)
    assert output.factors["shift"].rmse == pytest.approx(ramp.numpy().std(), 0.05)


def test_a_margin_leaves_out_the_edges_and_does_not_dilute_the_rest():
    signals = torch.tensor(RNG.random((30, 1, 16)))

    def blur(x):
        return functional.avg_pool1d(x, 3, 1, 1)

    def error(model, margin):
        return measured(model, (f"Shift(1, dim=1, margin={margin})", "image", "image"), signals)

    assert error(blur, 0).outputs["output"].symmetry_rmse > 0.01
    assert error(blur, 1).outputs["output"].symmetry_rmse < 1e-12
    striped = error(lambda x: blur(x) + torch.arange(16) % 2, 3)
    assert striped.outputs["output"].symmetry_rmse == pytest.approx(0.5, rel=0.05)
    covered = measured(blur, ("Shift(1, dim=1, margin=8)", "image", "image"), signals, tolerance=1)
    assert (covered.status, covered.summary) == (3, "Nothing could be measured.")


def test_the_cube_takes_each_of_its_elements_once():
    volumes, corner = torch.tensor(RNG.random((2, 1, 2, 2, 2))), torch.eye(8)[0].view(2, 2, 2)
    report = measured(lambda x: x + corner, ("Cube(48)", "image", "image"), volumes, budget=1000)
    assert (report.calls, report.outputs["output"].symmetry_rmse ** 2) == (
        96,
        pytest.approx(7 / 64),
    )


def test_boosts_are_reported_apart():
    momenta = np.c_[np.ones(20), 1e-3 * RNG.normal(size=(20, 3))]
    energy = measured(lambda p: p[0], ("Lorentz", "vector", "scalar"), momenta, tolerance=0.01)
    assert energy.outputs["output"].symmetry_rmse < 1e-12
    assert energy.outputs["output"].apart["boost"].rmse == pytest.approx(np.cosh(1) - 1, rel=0.01)
    assert not energy.notes
    mass = only(lambda p: p[0] ** 2 - p[1:] @ p[1:], ("Lorentz", "vector", "scalar"), momenta)
    assert mass.apart["boost"].rmse < 1e-12


def test_the_users_own_representation():
    joints = eq.representation("D(1)", order=[1, 0], signs=[-1, -1])
    output = only(lambda q: q + np.array([0.2, 0]), ("D(1)", joints, joints), RNG.random((5, 2)))
    assert output.symmetry_rmse == pytest.approx(0.1)


def test_a_jax_model_gets_jax_arrays_and_jax_targets():
    def model(x):
        assert isinstance(x, jnp.ndarray)
        return x.at[0, :, 0].add(1)

    laws, images = ("D(1)", "image", "image"), jnp.asarray(IMAGES.numpy())
    report = measured(lambda x: model(x.swapaxes(2, 3)).swapaxes(2, 3), laws, images, images)
    output = report.outputs["output"]
    assert (output.symmetry_rmse**2, output.label_rmse**2) == pytest.approx((1 / 24, 1 / 12), 1e-5)
