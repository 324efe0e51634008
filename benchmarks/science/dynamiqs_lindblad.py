"""Dynamiqs: the Lindblad equation of a driven, lossy Kerr oscillator, swept over drive amplitudes, in complex64."""

import dynamiqs as dq
import jax
import jax.numpy as jnp
import numpy as np
from _common import Size, Tree, Workload

TOLERANCE: float = 2e-3


def build(size: Size) -> Workload:
    levels, drives, times = {"small": (8, 3, 5), "full": (48, 128, 51)}[size]

    def sweep(amplitudes: jax.Array, save_times: jax.Array) -> Tree:
        a = dq.destroy(levels)
        kerr = -0.02 * a.dag() @ a.dag() @ a @ a
        drive = dq.modulated(lambda t: amplitudes * jnp.sin(t), a + a.dag())
        result = dq.mesolve(
            kerr + drive,
            [0.5 * a],
            dq.fock_dm(levels, 0),
            save_times,
            exp_ops=[a.dag() @ a, a],
            save_states=False,
            progress_meter=False,
        )
        return result.expects, result.final_state.to_jax()[..., :4, :4]

    return sweep, (np.linspace(0.2, 1.5, drives, dtype=np.float32), np.linspace(0, 5, times, dtype=np.float32))
