"""Seeded random programs of a field of rows by features, which make arrays of their own."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def noise(key, h):
    return jax.random.normal(key, h.shape)


def masked_mean(key, h, _):
    mask = jax.random.bernoulli(key, 0.7, h.shape)
    return h * mask - (h * mask).sum(0) / mask.sum(0)


def coordinates(_, h, __):
    rows = jnp.linspace(0, 1, len(h))[:, None]
    waves = jnp.sin(rows * jnp.arange(h.shape[1]))
    return h * waves / jnp.abs(waves).mean()


def drifting_noise(key, h, _):
    e = jax.random.normal(key, (len(h) - 1, h.shape[1]))
    for _ in range(3):
        e = jnp.tanh(e + jnp.pad(e[1:], [(0, 1), (0, 0)]))
    return h[1:] * e


def noise_from_a_loop(key, h, _):
    return h * lax.fori_loop(0, 3, lambda _, e: jnp.sin(e + jnp.roll(e, 1, 0)), noise(key, h))


def strided(key, h, _):
    return h[::2] + 0.1 * noise(key, h[::2])


def joined(key, h, _):
    return jnp.concatenate([h[-3:], jnp.tanh(h), noise(key, h[:5])])


def differenced(_, h, __):
    return jnp.tanh(jnp.diff(jnp.pad(h, [(1, 1), (0, 0)], "edge"), axis=0))


def dense(key, h, _):
    return jnp.tanh(h @ jax.random.normal(key, (h.shape[1],) * 2) / 4)


def looped(key, h, _):
    def step(h, key):
        return jnp.sin(h + jnp.roll(h, 1, 0)) * jax.random.uniform(key, h.shape), None

    return lax.scan(step, h, jax.random.split(key))[0]


def branched(key, h, inner):
    other = lambda: jnp.cos(h) * jnp.tri(*h.shape)
    return lax.cond(h[:, 0].mean() < 9, lambda: same_rows(inner, key, h), other)


def rematerialised(key, h, inner):
    return jax.checkpoint(lambda h: inner(key, jnp.sin(h), dense))(h)


def differentiated(key, h, inner):
    return h + 0.1 * jax.grad(lambda h: jnp.sin(inner(key, h, dense)).sum())(h)


def same_rows(step, key, h):
    return jnp.tanh(h * jnp.cos(step(key, h, dense)).mean())


SIMPLE = [masked_mean, coordinates, drifting_noise, noise_from_a_loop, strided, joined]
SIMPLE += [differenced, dense, looped]
STEPS = [*SIMPLE, branched, rematerialised, differentiated]


def program(seed, depth=3):
    """A function of a key and a field, for a loss and its gradient; and its steps' names."""
    rng = np.random.default_rng(seed)
    steps = [(rng.choice(STEPS), rng.choice(SIMPLE)) for _ in range(depth)]

    def loss(key, h):
        for i, (step, inner) in enumerate(steps):
            h = step(jax.random.fold_in(key, i), h, inner)
        return jnp.cos(h).mean()

    return jax.value_and_grad(loss, 1), [(a.__name__, b.__name__) for a, b in steps]
