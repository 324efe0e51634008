"""NumPyro's NUTS on a linear regression, with vectorised chains. Only pooled moments are returned, since a rounding
difference sends a chain down another path."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from _common import Size, Tree, Workload, normal
from numpyro.infer.hmc import hmc
from numpyro.infer.util import potential_energy

TOLERANCE: float = 5e-2


def model(x: jax.Array, y: jax.Array) -> None:
    weights = numpyro.sample("weights", dist.Normal(jnp.zeros(x.shape[1])).to_event(1))
    noise = numpyro.sample("noise", dist.HalfNormal(1.0))
    numpyro.sample("y", dist.Normal(x @ weights, noise), obs=y)


def build(size: Size) -> Workload:
    chains, rows, features, draws = {"small": (8, 64, 4, 60), "full": (32, 500, 8, 200)}[size]

    def sample(key_data: jax.Array, x: jax.Array, y: jax.Array) -> Tree:
        def run_chain(key: jax.Array) -> Tree:
            start, step = hmc(lambda point: potential_energy(model, (x, y), {}, point), algo="NUTS")
            state = start({"weights": jnp.zeros(features), "noise": jnp.zeros(())}, num_warmup=draws, rng_key=key)
            return jax.lax.scan(lambda state, _: (step(state), state.z), state, length=2 * draws)[1]

        points = jax.vmap(run_chain)(jax.random.split(jax.random.wrap_key_data(key_data), chains))
        return jax.tree.map(lambda values: values[:, draws:].mean((0, 1)), points)

    rng = np.random.default_rng(0)
    x = normal(rng, rows, features)
    return sample, (np.array([0, 42], np.uint32), x, x @ normal(rng, features) + normal(rng, rows, std=0.3))
