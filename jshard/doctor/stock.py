"""Ordinary JAX programs for the doctor to try. Each is its own reference, on one device."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jshard.validation.programs import drawing, running

_RANDOM_PROGRAMS = 8


def _nearest(x: jax.Array, y: jax.Array) -> jax.Array:
    """Rounding must not make any difference from the least of a row negative."""
    d = x @ y.T * 0.3
    return jnp.sqrt(d - d.min(1, keepdims=True) + 1).mean(1) + d.max(0).sum()


def _windows(x: jax.Array, y: jax.Array) -> jax.Array:
    folded = jnp.roll(x.reshape(len(x), 4, -1), 3, 0).transpose(1, 0, 2).reshape(-1, 2)
    return jnp.tanh(folded).reshape(4, len(x), -1).transpose(1, 0, 2).reshape(y.shape) * y


# Functions of two arrays of 24 columns, whose rows are split.
PROGRAMS: dict[str, Callable[[jax.Array, jax.Array], object]] = {
    "pairwise": _nearest,
    "pairwise, softmax": lambda x, y: jax.nn.softmax(x @ y.T) @ y,
    "pairwise, top_k": lambda x, y: jax.lax.top_k(x @ y.T, 8)[0].sum(1),
    "sort": lambda x, y: (jnp.sort(x[:, 0]), y[jnp.argsort(x[:, 1])]),
    "fft": lambda x, y: (jnp.fft.fft(x[:, 0] + 1j * y[:, 0]).real, jnp.fft.rfft2(x).imag),
    "reshape": _windows,
    "indexing": lambda x, y: (y[i := (abs(x[:, 0]) * 99).astype(int) % len(y)], x.at[i].add(y)),
}


def random_programs() -> list[running.Verdict]:
    """The verdicts on a few of the validator's programs, each on a mesh that this machine has."""
    programs = (_fitted(drawing.draw(seed)) for seed in range(_RANDOM_PROGRAMS))
    with jax.default_matmul_precision("highest"):
        return list(map(running.judge, programs))


def _fitted(program: drawing.Program) -> drawing.Program:
    mesh = list(program.mesh)
    while math.prod(mesh) > jax.local_device_count():
        mesh[int(np.argmax(mesh))] -= 1

    def merged(split: drawing.Split) -> drawing.Split:
        shards = math.prod(mesh["xyz".index(axis)] for axis in split.axes)
        return split._replace(
            sizes=tuple(int(s.sum()) for s in np.array_split(split.sizes, shards))
        )

    # A TPU only emulates 64 bits.
    x64 = program.x64 and jax.default_backend() != "tpu"
    splits = tuple(map(merged, program.splits))
    return dataclasses.replace(program, mesh=tuple(mesh), splits=splits, x64=x64, optimised=True)
