"""tinygp: the marginal likelihood of a dense Gaussian process, and its gradient in the hyperparameters, in f64."""

import jax
import jax.numpy as jnp
import numpy as np
from _common import Size, Tree, Workload
from tinygp import GaussianProcess, kernels, transforms

jax.config.update("jax_enable_x64", True)

TOLERANCE: float = 1e-6


def negative_log_likelihood(params: Tree, x: jax.Array, y: jax.Array) -> jax.Array:
    p = jax.tree.map(jnp.exp, params)
    smooth = p["amplitudes"][0] * transforms.Linear(1 / p["scales"], kernels.ExpSquared())
    rough = p["amplitudes"][1] * kernels.Matern32(p["rough_scale"])
    return -GaussianProcess(smooth + rough, x, diag=p["noise"]).log_probability(y)


def build(size: Size) -> Workload:
    points, dim = {"small": (200, 4), "full": (6000, 4)}[size]
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, (points, dim))
    y = np.sin(x).sum(1) + 0.3 * rng.standard_normal(points)
    params = {
        "amplitudes": np.log([1, 0.1]),
        "scales": np.linspace(0, 0.5, dim),
        "rough_scale": np.log(2),
        "noise": np.log(0.1),
    }
    return jax.value_and_grad(negative_log_likelihood), (params, x, y)
