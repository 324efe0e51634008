"""Seeded random mixes of programs, copies, reads, callbacks, donations and failures, from several threads at once.

They run on the mock driver, whose kernels compute nothing. Its copies and its sums over cards are real, so every array
that has passed through nothing else is checked. A mix that hangs ends the process, and prints each thread's stack.
"""

import faulthandler
import functools
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

THREADS, STEPS, HANG_SECONDS = 3, 12, 60
# On both sides of the sizes at which a copy leaves the stream, goes to another thread, and is cut into chunks.
LENGTHS = [4, 4, 20_000, 70_000, 300_000]


def refuse(_):
    raise ValueError("a planned failure")


@functools.cache
def single_card_programs():
    """Each gives its argument back, after a kernel or a callback."""

    def behind_kernel(x):
        return jax.lax.optimization_barrier((x + 1, x))[::-1]

    def calling(function):
        return jax.jit(lambda x: (jax.pure_callback(function, jax.typeof(x), x), x + 1))

    programs = [jax.jit(behind_kernel), jax.jit(behind_kernel, donate_argnums=0)]
    return [*programs, calling(np.asarray), calling(refuse)]


@functools.cache
def summing(cards, has_callback):
    def total(x):
        own = jax.pure_callback(np.asarray, jax.ShapeDtypeStruct(x.shape, x.dtype), x) if has_callback else x
        return jax.lax.psum(own, "cards"), x + 1

    mesh = Mesh(np.array(jax.devices())[list(cards)], "cards")
    function = jax.shard_map(total, mesh=mesh, in_specs=P("cards"), out_specs=P("cards"), check_vma=False)
    return jax.jit(function), NamedSharding(mesh, P("cards"))


class Mixer:
    """One thread's part. It keeps each array with the value that all its elements have."""

    def __init__(self, seed):
        self.random, self.arrays = random.Random(seed), []

    def run(self):
        actions = [self.upload, self.move, self.move, self.compute, self.compute, self.add_up, self.add_up]
        actions += [self.read, self.prefetch, self.fail, self.take]
        for _ in range(STEPS):
            self.random.choice(actions)()
        while self.arrays:
            self.check(*self.take())

    def upload(self):
        value = self.random.randrange(100)
        host = np.full(self.random.choice(LENGTHS), value, np.float32)
        self.arrays.append((jax.device_put(host, self.random.choice(jax.devices())), value))

    def take(self):
        if not self.arrays:
            self.upload()
        return self.arrays.pop(self.random.randrange(len(self.arrays)))

    def pick(self):
        self.arrays.append(self.take())
        return self.arrays[-1]

    def move(self):
        array, value = self.pick()
        self.arrays.append((jax.device_put(array, self.random.choice(jax.devices()), may_alias=False), value))

    def compute(self):
        array, value = self.take()
        self.arrays.append((self.random.choice(single_card_programs()[:3])(array)[0], value))

    def add_up(self):
        count = len(jax.devices())
        cards = self.random.choice([range(count), range(2), range(count // 2 - 1, count)])
        function, sharding = summing(cards, self.random.random() < 0.3)
        array, value = self.pick()
        parts = [jax.device_put(array, card) for card in sharding.mesh.devices]
        whole = jax.make_array_from_single_device_arrays((len(cards) * len(array),), sharding, parts)
        self.arrays.append((self.random.choice(function(whole)[0].addressable_shards).data, value * len(cards)))

    def read(self):
        self.check(*self.pick())

    def prefetch(self):
        self.pick()[0].copy_to_host_async()

    def fail(self):
        with pytest.raises(jax.errors.JaxRuntimeError, match="a planned failure"):
            failed = single_card_programs()[3](self.pick()[0])[0]
            np.asarray(jax.device_put(failed, self.random.choice(jax.devices())))

    def check(self, array, value):
        host = np.asarray(array)
        assert host.min() == host.max() == value, f"an array of {value} holds {np.unique(host)}"


def run(seeds):
    with ThreadPoolExecutor(THREADS) as pool:
        for seed in seeds:
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
            try:
                list(pool.map(Mixer.run, [Mixer(f"{seed} {thread}") for thread in range(THREADS)]))
            except BaseException as error:
                error.add_note(f"The seed is {seed}.")
                raise
    faulthandler.cancel_dump_traceback_later()
