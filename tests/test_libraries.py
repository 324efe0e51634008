"""Libraries built on JAX, used as their users would. Each test is skipped if its library is not installed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_agrees_with_xla, assert_identical, owner, random


def test_a_flax_model_trains():
    nn = pytest.importorskip("flax.linen")

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Embed(11, 8)(tokens)
            x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x = nn.Dropout(0.2, deterministic=False)(nn.RNN(nn.GRUCell(8))(x))
            return nn.Dense(11)(nn.BatchNorm(use_running_average=False)(x))

    def step(variables, tokens):
        def loss(params):
            rngs = {"dropout": jax.random.key(1)}
            logits, state = Model().apply(variables | {"params": params}, tokens, rngs=rngs, mutable="batch_stats")
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, ::-1]).mean(), state

        (value, state), gradient = jax.value_and_grad(loss, has_aux=True)(variables["params"])
        return value, state, jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(gradient)])

    tokens = np.arange(18, dtype=np.int32).reshape(3, 6) % 11
    assert_agrees_with_xla(step, jax.jit(Model().init)(jax.random.key(0), tokens), tokens, tolerance=1e-4)


def test_diffrax_solves_a_neural_ode_and_differentiates_it():
    diffrax, equinox = pytest.importorskip("diffrax"), pytest.importorskip("equinox")

    def loss(field, start):
        term = diffrax.ODETerm(lambda t, y, _: field(y) - y)
        solution = diffrax.diffeqsolve(
            term,
            diffrax.Tsit5(),
            *(0.0, 2.0, 0.1, start),
            saveat=diffrax.SaveAt(ts=jnp.linspace(0, 2, 5)),
            stepsize_controller=diffrax.PIDController(rtol=1e-6, atol=1e-6),
            max_steps=64,
        )
        return jnp.square(solution.ys).sum(), solution.ys

    def solve(weights, start):
        return equinox.filter_value_and_grad(loss, has_aux=True)(equinox.combine(weights, rest), start)

    field = equinox.nn.MLP(3, 3, 8, 1, activation=jnp.tanh, key=jax.random.key(0))
    weights, rest = equinox.partition(field, equinox.is_array)
    assert_agrees_with_xla(solve, weights, random(3), tolerance=1e-3)


def test_equinox_raises_errors_from_compiled_code():
    equinox = pytest.importorskip("equinox")
    root = equinox.filter_jit(lambda x: jnp.sqrt(equinox.error_if(x, x < 0, "a negative argument")))
    assert root(jnp.float32(4)) == 2
    with pytest.raises(Exception, match="a negative argument"):
        root(jnp.float32(-4)).block_until_ready()


def lorenz_ensemble(solver, limit=np.inf):
    diffrax, equinox = pytest.importorskip("diffrax"), pytest.importorskip("equinox")

    def field(_, y, rho):
        if limit < np.inf:
            y = equinox.error_if(y, y[2] > limit, "out of range")
        return jnp.stack([10 * (y[1] - y[0]), y[0] * (rho - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]])

    def solve(rho):
        solution = diffrax.diffeqsolve(
            *(diffrax.ODETerm(field), getattr(diffrax, solver)(), 0.0, 0.5, 0.01, jnp.ones(3), rho),
            saveat=diffrax.SaveAt(ts=jnp.linspace(0, 0.5, 30)),
            stepsize_controller=diffrax.PIDController(rtol=1e-9, atol=1e-9),
        )
        return solution.ys

    return jax.vmap(solve), np.linspace(1.0, 28.0, 40)


@pytest.mark.parametrize(("solver", "limit"), [("Tsit5", np.inf), ("Tsit5", 1e3), ("Kvaerno5", np.inf)])
def test_each_member_of_a_diffrax_ensemble_takes_its_own_steps(solver, limit):
    with jax.enable_x64():
        assert_agrees_with_xla(*lorenz_ensemble(solver, limit), tolerance=1e-6)


def test_an_error_in_one_member_of_a_diffrax_ensemble_is_raised():
    with jax.enable_x64():
        solve, rhos = lorenz_ensemble("Tsit5", limit=30)
        with pytest.raises(Exception, match="out of range"):
            jax.jit(solve)(rhos).block_until_ready()
        assert jax.jit(solve)(rhos / 4).max() < 30


def test_numpyro_samples_a_known_posterior():
    numpyro = pytest.importorskip("numpyro")
    observed = random(24) + 3

    def model():
        mean = numpyro.sample("mean", numpyro.distributions.Normal(0, 1))
        numpyro.sample("x", numpyro.distributions.Normal(mean, 1), obs=observed)

    chain = numpyro.infer.MCMC(numpyro.infer.NUTS(model), num_warmup=100, num_samples=300, progress_bar=False)
    chain.run(jax.random.key(0))
    samples = chain.get_samples()["mean"]
    assert owner(samples) == "ferrox"
    # The posterior is normal, with precision 25. The bounds are four standard errors of 100 effective samples.
    assert samples.mean() == pytest.approx(observed.sum() / 25, abs=0.08)
    assert samples.std() == pytest.approx(0.2, abs=0.06)


def test_orbax_saves_and_restores_a_checkpoint(tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint")
    state = {"weights": jnp.asarray(random(5, 7)), "scales": jnp.ones(3, jnp.bfloat16) / 3, "step": jnp.int32(7)}
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        with_target = checkpointer.restore(tmp_path / "state", jax.tree.map(jnp.zeros_like, state))
        without = checkpointer.restore(tmp_path / "state")
    for restored in (with_target, without):
        assert {owner(array) for array in restored.values()} == {"ferrox"}
        jax.tree.map(assert_identical, restored, state)
