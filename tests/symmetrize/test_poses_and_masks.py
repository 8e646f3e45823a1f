"""The wrappers take orientations, masks, places in an image, signals and volumes."""

import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from torch import nn

import equipact as eq


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, outputs)).double()


def matrices(xyzw):
    return torch.from_numpy(Rotation.from_quat(xyzw.detach()).as_matrix())


@pytest.mark.parametrize(
    ("wrapper", "group"), [(eq.FrameAverage, "SE(3)"), (eq.GroupAverage, "Cube(24) * T(3)")]
)
def test_a_policy_on_packed_quaternions(wrapper, group):
    net, law = mlp(7, 7), "(point + quaternion(order=xyzw))[_]"

    def policy(x):
        y = x + 0.3 * net(x)
        return torch.cat([y[:, :3], F.normalize(y[:, 3:])], 1)

    model = wrapper(policy, eq.Contract(group, law, law))
    turn = Rotation.from_rotvec([0, 90, 0] if "Cube" in group else [20, 50, 70], degrees=True)
    a, pos, given = (
        torch.tensor(turn.as_matrix()),
        torch.randn(3, 3).double(),
        Rotation.random(3, 0),
    )
    before = model(torch.cat([pos, torch.tensor(given.as_quat())], 1))
    after = model(torch.cat([pos @ a.T + 1, -torch.tensor((turn * given).as_quat())], 1))
    torch.testing.assert_close(after[:, :3], before[:, :3] @ a.T + 1)
    torch.testing.assert_close(matrices(after[:, 3:]), a @ matrices(before[:, 3:]))
    torch.testing.assert_close(before[:, 3:].norm(dim=1), torch.ones(3).double())
    before.sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in net.parameters())


def test_a_mean_pose_is_a_pose():
    net = mlp(32, 3)

    def policy(hand, goal):
        step = torch.eye(4).double()
        step[:3, 3] = net(torch.cat([hand, goal]).flatten())
        return step @ goal

    hand, goal, g = torch.eye(4).double().repeat(3, 1, 1)
    for pose, turn in zip((hand, goal, g), Rotation.random(3, 0), strict=True):
        pose[:3, :3], pose[:3, 3] = torch.tensor(turn.as_matrix()), torch.randn(3)
    model = eq.FrameAverage(policy, eq.Contract("SE(3)", ("pose", "pose"), "pose"))
    torch.testing.assert_close(model(g @ hand, g @ goal), g @ model(hand, goal))
    torch.testing.assert_close(model(hand, goal)[:, :3], goal[:, :3])


@pytest.mark.parametrize("fill", [0.0, 50.0, torch.nan])
@pytest.mark.parametrize(
    ("wrapper", "group"),
    [(eq.FrameAverage, "E(3) * S(atom)"), (eq.GroupAverage, "Cube(48) * T(3) * S(atom)")],
)
def test_padding_reaches_nothing(wrapper, group, fill):
    """The model ignores its mask, and every place has weights of its own."""
    net, real = mlp(21, 21), torch.arange(7) < torch.tensor([[7], [5]])
    laws = {"pos": "point[_, atom]", "real": "mask[_, atom]"}
    contract = eq.Contract(group, laws, "vector[_, atom]")
    model = wrapper(lambda pos, real: net(pos.flatten(1)).view(-1, 7, 3), contract)
    pos, order = torch.randn(2, 7, 3).double(), torch.randperm(7)
    a = torch.tensor([[0, 1, 0], [0, 0, -1], [1, 0, 0.0]]).double()
    moved = (pos @ a.T + 2).masked_fill(~real[..., None], fill).requires_grad_()
    after = model(moved[:, order], real[:, order])[:, order.argsort()][real]
    torch.testing.assert_close(after, (model(pos, real) @ a.T)[real])
    assert torch.autograd.grad(after.square().sum(), moved)[0].isfinite().all()


def test_a_padded_cloud_gets_the_frames_of_the_cloud_alone():
    net, pos = mlp(3, 3), torch.randn(1, 4, 3).double()
    contract = eq.Contract("E(3)", ("point[_, atom]", "mask[_, atom]"), "vector[_, atom]")
    model = eq.FrameAverage(lambda pos, real: net(pos), contract)
    padded = model(F.pad(pos, (0, 0, 0, 3)), (torch.arange(7) < 4)[None])
    torch.testing.assert_close(padded[:, :4], model(pos, torch.ones(1, 4, dtype=torch.bool)))


def test_keypoints_and_tokens_of_an_oblong_image():
    conv = nn.Conv2d(1, 6, 4, 4)

    def encode(x):
        patches = conv(x).flatten(2).mT
        return patches[:, 0].view(-1, 3, 2), torch.cat([patches[:, :1], patches], 1)

    contract = eq.Contract("D(4)", "image", ("keypoint(pairs=[[0, 1]])", "tokens(prefix=1)"))
    model, x = eq.GroupAverage(encode, contract), torch.rand(2, 1, 8, 12)
    (points, tokens), (turned, others) = model(x), model(x.mT)
    torch.testing.assert_close(turned, points[:, [1, 0, 2]].flip(-1))
    torch.testing.assert_close(
        others[:, 1:].view(2, 3, 2, 6).transpose(1, 2).flatten(1, 2), tokens[:, 1:]
    )
    torch.testing.assert_close(model(x.flip(3))[0][:, 2, 0], 11 - points[:, 2, 0])


def test_signals_and_volumes():
    contract = eq.Contract("O(1) * Shift(1, dim=1)", "image", "image")
    line, u = eq.GroupAverage(nn.Conv1d(2, 2, 3, padding=1), contract), torch.rand(3, 2, 8)
    torch.testing.assert_close(line(u.flip(2).roll(3, 2)), line(u).flip(2).roll(3, 2))
    assert line.exact
    cube = eq.GroupAverage(nn.Conv3d(1, 2, 3, padding=1), eq.presets.segmentation(dim=3))
    x = torch.rand(1, 1, 3, 4, 5)
    torch.testing.assert_close(cube(x.rot90(1, (2, 4))), cube(x).rot90(1, (2, 4)))


def test_the_users_own_matrices():
    legs = eq.representation("D(1)", order=[1, 0], signs=[-1, -1])
    model, x = eq.GroupAverage(mlp(2, 2), eq.Contract("D(1)", legs, legs)), torch.randn(2).double()
    torch.testing.assert_close(model(-x.flip(0)), -model(x).flip(0))


@pytest.mark.parametrize(
    ("wrapper", "contract", "message"),
    [
        (eq.GroupAverage, eq.presets.detector(), "no order, so they have no mean"),
        (eq.GroupAverage, eq.presets.keypoints("Shift(1)"), "wraps around"),
        (eq.GroupAverage, eq.Contract("Lorentz", "vector", "scalar"), "no uniform distribution"),
        (eq.FrameAverage, eq.Contract("Lorentz", "vector", "scalar"), r"needs SO\(n\)"),
        (eq.Relaxed, eq.Contract("SE(3)", "pose", "pose"), "is no rotation"),
    ],
)
def test_what_has_no_mean_is_refused(wrapper, contract, message):
    with pytest.raises(eq.ContractError, match=message):
        wrapper(torch.sin, contract)


def test_orientations_that_cancel_are_refused():
    model = eq.GroupAverage(lambda v: torch.eye(3), eq.Contract("Cube(24)", "vector", "rotation"))
    with pytest.raises(eq.InputError, match="no mean"):
        model(torch.randn(3))
