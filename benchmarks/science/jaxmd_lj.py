"""JAX MD: a Lennard-Jones crystal under a Nose-Hoover thermostat, with a cell-based neighbour list that is rebuilt."""

import jax
import numpy as np
from _common import Size, Tree, Workload, normal
from jax_md import energy, quantity, simulate, space

TOLERANCE: float = 2e-3


def build(size: Size) -> Workload:
    cells, steps = {"small": (6, 20), "full": (20, 100)}[size]
    lattice = (4 / 0.8442) ** (1 / 3)
    basis = np.array([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]) / 2 + 0.25
    sites = (np.indices((cells,) * 3).reshape(3, -1).T[:, None] + basis).reshape(-1, 3) * lattice
    positions = sites.astype(np.float32) + normal(np.random.default_rng(0), *sites.shape, std=0.03)

    box = np.float32(cells * lattice)
    displacement, shift = space.periodic(box)
    neighbour_fn, energy_fn = energy.lennard_jones_neighbor_list(
        displacement, box, r_onset=2.0, r_cutoff=2.5, dr_threshold=0.3, capacity_multiplier=1.4
    )
    init, apply = simulate.nvt_nose_hoover(energy_fn, shift, dt=5e-3, kT=1.44)
    allocated = neighbour_fn.allocate(positions)  # Eager, as its sizes depend on the data.
    leaves, layout = jax.tree.flatten(allocated)

    def run(key_data: jax.Array, positions: jax.Array, leaves: list[jax.Array]) -> Tree:
        def step(_: jax.Array, carry: Tree) -> Tree:
            state, neighbours = carry
            state = apply(state, neighbor=neighbours)
            return state, neighbours.update(state.position)

        neighbours = layout.unflatten(leaves)
        state = init(jax.random.wrap_key_data(key_data), positions, neighbor=neighbours)
        state, neighbours = jax.lax.fori_loop(0, steps, step, (state, neighbours))
        temperature = quantity.temperature(momentum=state.momentum, mass=state.mass)
        return (
            energy_fn(state.position, neighbor=neighbours),
            temperature,
            state.momentum,
            neighbours.did_buffer_overflow,
        )

    return run, (np.array([0, 42], np.uint32), positions, [np.asarray(leaf) for leaf in leaves])
