"""One f32 Nesterov step of ResNet-9 on 512 CIFAR images: crop, flip and cutout on the device, batch norm, pooling."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from _ml import KEY_DATA, Size, Tree, Workload, linen_variables, normal

# TF32 changes the winner of some pooling windows, which alone gives 0.06. In true f32 the error is 2e-6.
TOLERANCE: float = 1e-1
FULL_TOLERANCE: float = 0.2


class ResNet9(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def unit(x: jax.Array, factor: int) -> jax.Array:
            x = nn.Conv(factor * self.width, (3, 3), use_bias=False)(x)
            return nn.gelu(nn.BatchNorm(use_running_average=False, momentum=0.9)(x))

        x = unit(x, 1)
        for factor in (2, 4, 8):
            x = nn.max_pool(unit(x, factor), (2, 2), (2, 2))
            if factor != 4:
                x = x + unit(unit(x, factor), factor)
        return 0.125 * nn.Dense(10)(x.max((1, 2)))


def augment(key: jax.Array, image: jax.Array) -> jax.Array:
    crop_key, flip_key, hole_key = jax.random.split(key, 3)
    padded = jnp.pad(image.astype(jnp.float32) / 64 - 2, ((4, 4), (4, 4), (0, 0)), mode="reflect")
    image = jax.lax.dynamic_slice(padded, (*jax.random.randint(crop_key, (2,), 0, 9), 0), image.shape)
    image = jnp.where(jax.random.bernoulli(flip_key), image[:, ::-1], image)
    return jax.lax.dynamic_update_slice(image, jnp.zeros((4, 4, 3)), (*jax.random.randint(hole_key, (2,), 0, 29), 0))


def build(size: Size) -> Workload:
    model, batch = {"small": (ResNet9(4), 8), "full": (ResNet9(64), 512)}[size]
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(batch, 32, 32, 3), dtype=np.uint8)
    labels = rng.integers(10, size=batch, dtype=np.int32)
    variables = linen_variables(rng, model, images.astype(np.float32))
    optimizer = optax.chain(optax.add_decayed_weights(5e-4), optax.sgd(0.1, momentum=0.9, nesterov=True))

    def train_step(variables: Tree, state: Tree, key_data: jax.Array, images: jax.Array, labels: jax.Array) -> Tree:
        images = jax.vmap(augment)(jax.random.split(jax.random.wrap_key_data(key_data), batch), images)

        def loss_fn(params: Tree) -> tuple[jax.Array, Tree]:
            logits, stats = model.apply(variables | {"params": params}, images, mutable="batch_stats")
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), stats

        (loss, stats), grads = jax.value_and_grad(loss_fn, has_aux=True)(variables["params"])
        updates, state = optimizer.update(grads, state, variables["params"])
        return {"params": optax.apply_updates(variables["params"], updates), **stats}, state, loss

    shapes = jax.eval_shape(optimizer.init, variables["params"])
    state = jax.tree.map(lambda leaf: normal(rng, *leaf.shape, std=1e-3), shapes)
    return train_step, (variables, state, KEY_DATA, images, labels)
