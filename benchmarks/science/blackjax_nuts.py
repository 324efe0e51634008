"""BlackJAX: window adaptation and NUTS on a hierarchical regression, vmapped over chains; pooled moments."""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from _common import Size, Tree, Workload, normal
from jax.scipy import stats

# Adaptation is chaotic, so two platforms agree only to within the Monte Carlo error.
TOLERANCE: float = 5e-2


def build(size: Size) -> Workload:
    chains, groups, rows, warmup, draws = {"small": (32, 6, 96, 40, 40), "full": (128, 85, 919, 60, 40)}[size]

    def sample(key_data: jax.Array, starts: Tree, group: jax.Array, x: jax.Array, y: jax.Array) -> Tree:
        def log_density(p: Tree) -> jax.Array:
            prior = sum(stats.norm.logpdf(p[name]).sum() for name in ("mean", "slope", "log_spread", "log_noise"))
            prior += stats.norm.logpdf(p["effect"], p["mean"], jnp.exp(p["log_spread"])).sum()
            return prior + stats.norm.logpdf(y, p["effect"][group] + p["slope"] * x, jnp.exp(p["log_noise"])).sum()

        def chain(key: jax.Array, start: Tree) -> Tree:
            warmup_key, sample_key = jax.random.split(key)
            adaptation = blackjax.window_adaptation(
                blackjax.nuts, log_density, initial_step_size=0.05, max_num_doublings=5
            )
            (state, tuned), _ = adaptation.run(warmup_key, start, num_steps=warmup)
            kernel = blackjax.nuts(log_density, **tuned).step

            def step(state: Tree, key: jax.Array) -> tuple[Tree, Tree]:
                state, info = kernel(key, state)
                return state, (state.position, info.acceptance_rate)

            return jax.lax.scan(step, state, jax.random.split(sample_key, draws))[1]

        positions, accepted = jax.vmap(chain)(jax.random.split(jax.random.wrap_key_data(key_data), chains), starts)
        effect = positions["effect"]
        return effect.mean((0, 1)), effect.std((0, 1)).mean(), positions["slope"].mean(), accepted.mean()

    rng = np.random.default_rng(0)
    group, x, effect = rng.integers(groups, size=rows, dtype=np.int32), normal(rng, rows), 1 + normal(rng, groups)
    y = effect[group] - 0.7 * x + normal(rng, rows, std=0.7)
    starts = {name: normal(rng, chains, std=0.1) for name in ("mean", "slope", "log_spread", "log_noise")}
    starts["effect"] = effect + normal(rng, chains, groups, std=0.2)
    return sample, (np.array([0, 42], np.uint32), starts, group, x, y)
