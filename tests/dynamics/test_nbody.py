import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.spatial.transform import Rotation

from equipact.dynamics import NBody
from equipact.dynamics.integrators import INTEGRATORS
from equipact.errors import InputError

TURN = Rotation.from_rotvec([0.3, -0.8, 0.5]).as_matrix()


def systems(count=6):
    data = NBody().sample(count, warmup=0, horizon=0)
    return data["x"], data["v"], data["charge"]


def coulomb(x, charge, softening, field):
    force = np.outer(charge, field)
    for i in range(len(x)):
        for j in range(len(x)):
            r = x[i] - x[j]
            force[i] += charge[i] * charge[j] * r / (r @ r + softening**2) ** 1.5
    return force


def test_agrees_with_an_adaptive_solver():
    x, v, charge = (a[0] for a in systems())
    field = (0.1, 0.0, 0.4)

    def rate(_, state):
        return np.r_[state[15:], coulomb(state[:15].reshape(5, 3), charge, 0.1, field).ravel()]

    exact = solve_ivp(rate, (0, 0.5), np.r_[x.ravel(), v.ravel()], rtol=1e-10, atol=1e-10).y[:, -1]
    moved = NBody(field=field).advance(x, v, charge, 500)
    np.testing.assert_allclose(np.ravel(moved), exact, atol=1e-4)


def test_the_clean_form_conserves_and_is_equivariant():
    x, v, charge = systems()
    clean = NBody()
    y, w = clean.advance(x, v, charge)
    np.testing.assert_allclose(clean.energy(y, w, charge), clean.energy(x, v, charge), atol=2e-3)
    np.testing.assert_allclose(w.sum(1), v.sum(1), atol=1e-10)
    np.testing.assert_allclose(np.cross(y, w).sum(1), np.cross(x, v).sum(1), atol=1e-10)
    turned, _ = clean.advance(x @ TURN.T + 1, v @ TURN.T, charge)
    np.testing.assert_allclose(turned, y @ TURN.T + 1, atol=1e-8)


def test_energy_includes_the_field():
    x, v, charge = systems()
    driven = NBody(field=(0, 0, 1))
    after = driven.energy(*driven.advance(x, v, charge, 300), charge)
    np.testing.assert_allclose(after, driven.energy(x, v, charge), atol=2e-3)


def test_the_published_form_clips_each_component():
    close = np.array([[0.0, 0.0, 0.0], [0.04, 0.003, 0.0]])
    force = NBody.published().forces(close, [1, 1])
    np.testing.assert_allclose(force[1], [100, 0.003 / np.hypot(0.04, 0.003) ** 3, 0])


def test_advance_leaves_its_arguments_alone():
    x, v, charge = systems()
    before = x.copy()
    NBody().advance(x, v, charge, 3)
    np.testing.assert_array_equal(x, before)


@pytest.mark.parametrize(
    ("name", "order"), [("euler", 1), ("kick-drift", 1), ("velocity-verlet", 2), ("rk4", 4)]
)
def test_integrators_converge_at_their_order(name, order):
    def error(steps):
        x, _ = INTEGRATORS[name](lambda x: -x, np.ones(1), np.zeros(1), 1 / steps, steps)
        return abs(x[0] - np.cos(1))

    assert np.log2(error(50) / error(100)) == pytest.approx(order, abs=0.1)


def test_bad_arguments_are_named():
    x, v, charge = systems()
    with pytest.raises(InputError, match=r"charge must have shape \(6, 5\)"):
        NBody().advance(x, v, charge[:, :4])
    with pytest.raises(InputError, match="Did you mean 'velocity-verlet'"):
        NBody(integrator="velocity_verlet")
