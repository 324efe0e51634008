"""A sample of the random programs that `python -m differential` compares with XLA's CPU back end."""

import jax
import pytest
from differential.check import excess, fault, reference
from differential.programs import generate

pytestmark = pytest.mark.kernels

# The simulator is slower. Each device takes other seeds, so that CI covers more of them.
SEEDS = {"cpu": range(40), "sim": range(40, 60)}.get(jax.devices()[0].device_kind, range(100))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_agrees_with_xla(seed):
    program = generate(seed)
    assert fault(program, seed, jax.devices()) is None, program.description


@pytest.mark.parametrize(("mode", "error"), [("int32", 0.01), ("highest", 0.001), ("bfloat16", 0.25)])
def test_the_bound_catches_a_wrong_result(mode, error):
    seed = next(seed for seed in range(100) if generate(seed).mode == mode)
    results, bounds = reference(generate(seed), seed)
    assert excess(results, results, bounds) is None
    assert excess([result * (1 + error) for result in results], results, bounds) is not None
