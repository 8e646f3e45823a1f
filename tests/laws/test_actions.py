"""Every law is a group action, and acts as an independent formula says."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import equipact as eq
from equipact.groups import Domain, parse_group
from equipact.laws import BatchedElements, parse_law

MOTIONS = "E(3) * Scale * S(atom) * S(edge)"
CASES = [
    *((MOTIONS, law, (5, 3)) for law in ("scalar[atom]", "pseudoscalar", "point[atom]", "vector")),
    (MOTIONS, "pseudovector(degree=-1)[atom]", (5, 3)),
    (MOTIONS, "vector[atom, xyz, _]", (5, 3, 2)),
    (MOTIONS, "scalar[_, atom, atom]", (2, 5, 5)),
    (MOTIONS, "tensor(3)[atom]", (5, 3, 3, 3)),
    (MOTIONS, "voigt", (6,)),
    (MOTIONS, "cell", (3, 3)),
    (MOTIONS, "(point + 4*scalar + tensor(2))[atom]", (5, 16)),
    (MOTIONS, "index(atom, edge)", (2, 7)),
    (MOTIONS, "batch(atom)", (5,)),
    (MOTIONS, "fixed", (4,)),
    ("O(3)", 'irreps("2x0e+1x0o+1x1e+1x2e+1x5o")', (2, 22)),
    ("E(5)", "point", (4, 5)),
    ("D(6)", "2*regular + quotient(D(1)) + irrep(2) + irrep(3, parity=-1)", (33,)),
    ("C(5)", "regular + irrep(2)", (3, 7)),
    ("D(1)", "labels(flip=[1, 0, 2])", (4, 3)),
    ("D(4) * Shift(1)", "image", (2, 1, 6, 6)),
    ("D(4)", "image(vector)", (2, 5, 7)),
    ("D(4) * Shift(2)", "image(2*regular)", (1, 16, 6, 6)),
    ("generated(lie=[[[0, 1], [1, 0]]])", "tensor(2)", (2, 2)),
    ("SE(3) * Scale * S(atom)", "pose[atom]", (5, 4, 4)),
    ("SE(2)", "pose", (3, 3)),
    ("SE(3)", "rotation", (2, 3, 3)),
    ("SE(3)", "rotation[xyz, xyz, _]", (3, 3, 2)),
    ("SE(3) * S(atom)", "quaternion[atom]", (5, 4)),
    ("Cube(24)", "quaternion(order=xyzw)", (4,)),
    ("SE(3)", "point + quaternion + pose + 2*scalar", (2, 25)),
    ("D(4) * Shift(1)", "box", (3, 4)),
    ("D(4) * S(atom)", "(box(format=cxcywh, units=relative) + scalar)[atom]", (5, 5)),
    ("Cube(48) * Shift(1, dim=3)", "box(format=xywh)", (3, 6)),
    ("D(4) * Shift(1)", "keypoint(pairs=[[0, 2]])", (2, 3, 2)),
    ("O(2)", "keypoint", (3, 2)),
    ("D(4) * Shift(2)", "tokens(prefix=2)", (2, 11, 4)),
    ("Cube(48)", "tokens", (27, 2)),
    ("D(4) * Shift(1, margin=1)", "image(vector, layout=hwc)", (3, 6, 6, 2)),
    ("O(1) * Shift(1, dim=1)", "image(scalar + vector)", (3, 2, 6)),
    ("Cube(48) * Shift(2, dim=3)", "image(pseudovector)", (3, 6, 6, 6)),
    ("Cube(24)", "regular + quotient(C(4, axis=z))", (30,)),
    ("S(atom)", "mask(real=0)[_, atom]", (2, 5)),
    ("Lorentz * T(4)", "point + tensor(2)", (20,)),
    ("D(1)", "representation(D(1), order=[[1, 0, 2]], signs=[[-1, -1, 1]]) + vector", (2, 5)),
    ("C(3)", "representation(C(3), [[[0, -1], [1, -1]]])", (2,)),
]


def random_element(group, rng):
    canvas = (6,) * (group.dim or 2)
    domain = Domain({"atom": np.zeros(5, int), "edge": np.zeros(7, int)}, canvas=canvas)
    element = eq.Element(group=group, canvas=canvas)
    for factor in group.factors:
        probes = factor.probes(rng, domain, 2)
        element = element @ probes[rng.integers(len(probes))].element
    return element


@pytest.mark.parametrize(("group", "law", "shape"), CASES)
@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 2**32), as_numpy=st.booleans())
def test_identity_composition_and_inverse(group, law, shape, seed, as_numpy):
    rng, group, whole = (
        np.random.default_rng(seed),
        parse_group(group),
        law.startswith(("ind", "bat")),
    )
    parsed = parse_law(law)
    act = parsed.act
    value = rng.integers(5, size=shape) if whole else rng.normal(size=shape)
    value = value if as_numpy else torch.from_numpy(value)
    g, h = random_element(group, rng), random_element(group, rng)
    for found, expected in (
        (act(eq.Element(group=group), value), value),
        (act(g, act(h, value)), act(g @ h, value)),
        (act(g.inverse(), act(g, value)), value),
    ):
        assert type(found) is type(value)
        if "quaternion" in law:  # an action up to sign, which the outer product does not see
            found, expected = (
                parsed.embedding(torch.as_tensor(x), group) for x in (found, expected)
            )
        np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize(("group", "law"), [case[:2] for case in CASES])
def test_text_and_file_read_back(group, law, tmp_path):
    assert parse_law(str(parse_law(law))) == parse_law(law)
    needs_image = "box" in law or "keypoint" in law
    contract = eq.Contract(group, ("image",) * needs_image + (law,), law)
    contract.save(tmp_path / "contract.toml")
    assert eq.Contract.load(tmp_path / "contract.toml") == contract


@pytest.mark.parametrize(
    ("group", "law", "shape"),
    [case for case in CASES if not re.search("box|keypoint|image|index|batch|mask", case[1])],
)
def test_the_batched_action_is_the_action(group, law, shape):
    rng, group, law = np.random.default_rng(0), parse_group(group), parse_law(law)
    elements = [random_element(group, rng) for _ in range(3)]
    elements = [eq.Element(g.matrix, g.translation, g.scale, group=group) for g in elements]
    values = torch.from_numpy(rng.normal(size=(3, *shape)))
    batch = BatchedElements.linear(group, torch.tensor(np.array([g.matrix for g in elements])))
    batch = replace(batch, scale=torch.tensor([g.scale for g in elements], dtype=torch.float64))
    if group.translates:
        batch = replace(
            batch, translation=torch.tensor(np.array([g.translation for g in elements]))
        )
    expected = torch.stack([law.act(g, value) for g, value in zip(elements, values, strict=True)])
    torch.testing.assert_close(law.with_sample_axis().transform_batch(batch, values), expected)


@pytest.mark.parametrize("seed", range(3))
def test_irreps_agree_with_e3nn(seed):
    from e3nn import o3

    rng, text = np.random.default_rng(seed), "2x0e+1x0o+1x1o+1x1e+2x2e+1x3o+1x4o"
    g, value = eq.O(3).sample(rng), torch.from_numpy(rng.normal(size=(4, 35)))
    theirs = o3.Irreps(text).D_from_matrix(torch.from_numpy(g.matrix))
    # e3nn's own generators are float32.
    torch.testing.assert_close(eq.irreps(text).act(g, value), value @ theirs.T, atol=2e-5, rtol=0)


def test_voigt_is_ases_stress():
    from ase.stress import full_3x3_to_voigt_6_stress as pack

    rng = np.random.default_rng(0)
    g, half = eq.O(3).sample(rng), rng.normal(size=(3, 3))
    stress = half + half.T
    np.testing.assert_allclose(eq.voigt.act(g, pack(stress)), pack(g.matrix @ stress @ g.matrix.T))


def test_an_edge_list_follows_its_atoms():
    pos, edges = torch.randn(4, 3), torch.tensor([[0, 1, 3], [2, 2, 0]])
    g = eq.Element(permutations={"atom": [2, 0, 3, 1]})
    assert torch.equal(eq.point["atom"].act(g, pos)[eq.index("atom").act(g, edges)], pos[edges])


def test_a_positive_angle_turns_right_towards_down():
    right = torch.zeros(3, 3).index_put((torch.tensor(1), torch.tensor(2)), torch.tensor(1.0))
    assert eq.image.act(eq.C(4).elements()[1], right)[2, 1] == 1


def test_an_off_grid_turn_matches_the_turned_function():
    y, x = np.mgrid[-20:21, -20:21]
    g = eq.C(8).elements()[1]
    cx, cy = g.matrix @ [5, 2]
    blob = np.exp(-((x - 5) ** 2 + (y - 2) ** 2) / 30)
    expected = np.exp(-((x - cx) ** 2 + (y - cy) ** 2) / 30)
    np.testing.assert_allclose(eq.image.act(g, blob), expected, atol=1e-3)


def test_whole_labels_swap_in_a_mirror():
    targets = torch.tensor([0, 1, 2, -100])
    assert eq.labels([1, 0, 2]).act(eq.D(1).elements()[1], targets).tolist() == [1, 0, 2, -100]
    assert eq.labels([1, 0, 2]).act(eq.D(2).elements()[1], targets).tolist() == targets.tolist()
