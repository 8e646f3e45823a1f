import inspect
import subprocess
import sys
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import equipact as eq

VECTORS = eq.Contract("O(3)", "vector[atom]", "vector[atom]")
V = jnp.asarray(np.random.default_rng(0).normal(size=(6, 3)))


def audit(model, contract=VECTORS, example=V, **options):
    return eq.audit(model, contract, example, trials=1, **options)


def gated(v):
    assert isinstance(v, jax.Array)
    return v * jnp.tanh(jnp.linalg.norm(v, axis=-1, keepdims=True))


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(i for i, line in enumerate(lines) if text in line)


def test_jax_is_imported_only_by_its_arrays():
    code = (
        "import sys, torch, equipact as eq;"
        "eq.audit(torch.relu, eq.Contract('O(3)', 'vector', 'vector'), torch.randn(4, 3));"
        "assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_sound_model_holds_in_float64_and_the_setting_is_restored(dtype):
    report = audit(jax.jit(gated, donate_argnums=0), example=V.astype(dtype))
    assert report.verdict == "holds"
    assert {result.precision for result in report.results} == {"float64"}
    assert jnp.ones(1).dtype == jnp.float32


def test_an_old_jax_is_named(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 7, 2))
    with pytest.raises(ImportError, match=r"needs JAX 0\.8 or newer"):
        audit(gated)


def test_a_fault_below_float32_shows():
    assert audit(lambda v: gated(v) + 1e-8 * jnp.abs(v), explain=False).verdict == "broken"


def test_float32_constants_and_casts_are_rounding():
    basis = jnp.asarray(np.linalg.qr(np.random.randn(3, 3))[0])
    assert audit(lambda v: gated(v @ basis) @ basis.T).verdict == "holds"
    assert audit(lambda v: v + gated(v.astype(jnp.float32))).verdict == "holds"


@pytest.mark.parametrize("example", [V, np.asarray(V)], ids=["jax", "numpy"])
def test_the_suspect_is_the_line_inside_jit(example):
    @jax.jit
    def model(v):
        v = gated(v)
        v = jax.nn.relu(v)
        return 2 * gated(v)

    suspect = audit(model, example=example).suspect
    assert (suspect.op, suspect.file) == ("relu", __file__)
    assert suspect.line == line_of(model, "relu")


def test_a_model_with_no_jaxpr_still_gets_its_verdict():
    report = audit(lambda v: jnp.abs(v) if float(v.sum()) else v)
    assert (report.verdict, report.suspect) == ("broken", None)


def biased(params, v):
    return gated(v) * params["layer"]["gain"] + params["layer"]["bias"]


def fresh_params():
    return {"layer": {"gain": jnp.array(0.7), "bias": jnp.zeros(3)}}


@pytest.mark.parametrize("held", ["closure", "jit", "filter_jit", "partial", "input"])
def test_zero_weights_hide_no_fault(held):
    params = fresh_params()
    closure = lambda v: biased(params, v)  # noqa: E731
    apply = lambda variables, v: biased(variables["params"], v)  # noqa: E731
    if held == "input":
        contract = eq.Contract("O(3)", ("fixed", "vector"), "vector")
        report = audit(apply, contract, ({"params": params}, V))
    else:
        bound = partial(apply, {"params": params})
        jitted = {"jit": jax.jit(closure), "filter_jit": eqx.filter_jit(closure)}
        report = audit({"closure": closure, "partial": bound, **jitted}[held])
    assert report.verdict == "broken"
    assert report.witness.perturbed
    assert report.suspect.line == line_of(biased, "return")
    assert not params["layer"]["bias"].any()


def test_a_constant_is_no_weight():
    origin = jnp.zeros(3)
    assert audit(lambda v: gated(v - origin)).verdict == "holds"


def test_equinox_weights_are_widened_and_perturbed():
    class Net(eqx.Module):
        convolution: eqx.nn.Conv2d
        dropout: eqx.nn.Dropout
        places: jax.Array | None

        def __call__(self, x):
            x = self.dropout(self.convolution(x))
            return x if self.places is None else x + self.places

    layers = eqx.nn.Conv2d(1, 2, 1, key=jax.random.key(0)), eqx.nn.Dropout()
    contract, x = eq.Contract("D(4)", "image", "image"), jnp.asarray(np.random.rand(1, 6, 6))
    report = audit(Net(*layers, None), contract, x)
    assert (report.verdict, report.method["weights"]) == ("holds", "as given and perturbed")
    faulty = Net(*layers, jnp.zeros((6, 6)))
    report = audit(faulty, contract, x)
    assert report.verdict == "broken"
    assert eq.replay(report.witness, faulty, contract, x) == pytest.approx(report.witness.defect)


def test_flax_weights_are_perturbed_in_a_copy():
    class Linen(linen.Module):
        @linen.compact
        def __call__(self, v):
            return linen.Dense(6, name="mix")(v.T).T

    variables = Linen().init(jax.random.key(0), V)
    report = audit(Linen().bind(variables))
    assert (report.verdict, report.suspect.module) == ("broken", "Linen.mix")

    class Nnx(nnx.Module):
        def __init__(self, bias):
            self.mix = nnx.Linear(6, 6, use_bias=bias, rngs=nnx.Rngs(0))
            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

        def __call__(self, v):
            return self.dropout(self.mix(v.T).T)

    assert audit(Nnx(bias=False)).verdict == "holds"
    model = Nnx(bias=True)
    assert audit(model).verdict == "broken"
    assert audit(model, training=True).cause == "random"
    assert not model.mix.bias[...].any()
    assert not model.dropout.deterministic
    assert model.dropout.rngs.count[...] == 0


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_a_key_among_the_inputs_is_drawn_afresh(make_key):
    @jax.jit
    def sample(key, v, widths):
        return v + widths * jax.random.normal(key, v.shape)

    contract = eq.Contract("SO(3)", ("fixed", "vector", "fixed"), "vector")
    isotropic, wide = ((make_key(0), V, jnp.array([1.0, 1.0, z])) for z in (1, 2))
    assert audit(sample, contract, isotropic).verdict == "inconclusive"
    assert audit(sample, contract, isotropic, samples=50).verdict == "approximate"
    assert audit(sample, contract, wide, samples=50).verdict == "broken"


def test_indices_keep_their_type():
    def messages(v, edges):
        assert isinstance(edges, jax.Array) and edges.dtype == jnp.int32
        return jnp.zeros_like(v).at[edges[1]].add(v[edges[0]])

    laws = {"v": "vector[atom]", "edges": "index(atom)"}
    contract = eq.Contract("O(3) * S(atom)", laws, "vector[atom]")
    edges = jnp.asarray(np.random.randint(6, size=(2, 12)))
    assert audit(messages, contract, {"v": V, "edges": edges}).verdict == "holds"


def test_discover():
    found = eq.discover(lambda v: jnp.cross(gated(v), v[0]), "vector", V, group="O(3)")
    assert found.contract == eq.Contract("O(3)", "vector", "pseudovector")


@pytest.mark.parametrize(
    ("wrapper", "group"), [(eq.GroupAverage, "C(4, axis=z)"), (eq.FrameAverage, "E(3)")]
)
def test_wrappers_pass_and_return_jax_arrays(wrapper, group):
    contract = eq.Contract(group, "point[atom]", "point[atom]")
    averaged = wrapper(lambda pos: gated(pos).at[:, 0].multiply(2), contract)
    turn = jnp.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])
    result = averaged(V)
    assert isinstance(result, jax.Array) and result.dtype == jnp.float32
    np.testing.assert_allclose(averaged(V @ turn.T), result @ turn.T, atol=1e-5)


def test_check_data_gives_the_labeller_jax_arrays():
    contract = eq.Contract("O(3)", "vector", "vector")
    data = jnp.asarray(np.random.randn(60, 3))
    exact = eq.check_data(contract, data, gated(data), relabel=gated)
    assert (
        exact.to_dict()
        == eq.check_data(
            contract,
            np.asarray(data),
            np.asarray(gated(data)),
            relabel=lambda v: gated(jnp.asarray(v)),
        ).to_dict()
    )
