"""Sparse products, attention over edges, painting and interpolation: memory, and time on 2 devices.

Each runs with its edge values streamed, and again with them stored.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax
from jax.ops import segment_max, segment_sum
from jax.scipy.ndimage import map_coordinates

import jshard
from benchmarks import harness
from jshard.rules.indexing import streaming

NODES, FEATURES, DEGREE = 20_003, 64, 32
RNG = np.random.default_rng(0)


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, senders: jax.Array, receivers: jax.Array
) -> jax.Array:
    """Dot-product attention over each node's incoming edges."""
    n = q.shape[0]
    scores = jnp.einsum("e...d,e...d->e...", q[receivers], k[senders]) / 8
    highest = lax.stop_gradient(segment_max(scores, receivers, n))
    weights = jnp.exp(scores - highest[receivers])
    weights /= segment_sum(weights, receivers, n)[receivers]
    return segment_sum(weights[..., None] * v[senders], receivers, n)


def paint(positions: jax.Array, grid: jax.Array) -> jax.Array:
    """Adds a unit of mass for each particle to a periodic grid, by cloud in cell."""
    offsets = np.indices((2,) * grid.ndim).reshape(grid.ndim, -1).T
    corners = jnp.floor(positions).astype(int)[:, None] + offsets
    weights = (1 - jnp.abs(positions[:, None] - corners)).prod(-1)
    cells = (corners % np.array(grid.shape)).reshape(-1, grid.ndim)
    return grid.at[tuple(cells.T)].add(weights.ravel())


def advect(field: jax.Array, wind: jax.Array) -> jax.Array:
    i, j = jnp.indices(field.shape)
    return map_coordinates(field, [i + wind, j - wind], order=1, mode="nearest")


def gradient(fn: Callable[..., jax.Array], *argnums: int) -> Callable[..., Any]:
    return jax.grad(lambda *args: jnp.square(fn(*args)).sum(), argnums)


def programs(devices: int) -> Iterator[tuple[str, Callable[..., Any], Sequence[Any]]]:
    rows = jax.NamedSharding(harness.line_mesh(devices), jax.P("x"))
    normal = lambda *shape: RNG.standard_normal(shape, np.float32)
    x = jshard.shard(normal(NODES, FEATURES), rows)
    band = scipy.sparse.diags([1.0] * 27, range(-13, 14), (NODES, NODES), "csr", np.float32)
    yield "CSR product", lambda a, x: a @ x, (jshard.graph.shard_matrix(band, x), x)

    receivers = np.repeat(np.arange(NODES), DEGREE)
    senders = (receivers + RNG.integers(-200, 200, len(receivers))) % NODES
    sizes = [DEGREE * n for n in x.sizes(0)]
    edges = [jshard.shard(i, rows, sizes) for i in (senders, receivers)]
    routed = [jshard.route(i, x) for i in edges]
    yield "attention's gradient", gradient(attention, 0, 1, 2), (x, x, x, *routed)
    passing = gradient(lambda x, s, r: segment_sum(x[s], r, NODES), 0)
    yield "message passing's gradient", passing, (x, *routed)
    yield "the same with no routes", passing, (x, *edges)

    particles = np.indices((64,) * 3, np.float32).reshape(3, -1).T + normal(64**3, 3)
    yield "painting", paint, [jshard.shard(a, rows) for a in (particles, normal(64, 64, 64))]
    yield "map_coordinates", advect, [jshard.shard(normal(1001, 512), rows) for _ in range(2)]


def compiled(fn: Callable[..., Any], args: Sequence[Any], stored: bool) -> jax.stages.Compiled:
    never = mock.patch.dict(streaming.LEAST_CHUNK_BYTES, cpu=2**60)
    with never if stored else contextlib.nullcontext():
        return jshard.jit(lambda *a: fn(*a), on_gather="raise").lower(*args).compile()


def main() -> None:
    harness.simulate_devices()
    for name, fn, args in programs(8):
        ours, stored = (harness.temp_bytes(compiled(fn, args, s)) / 1e6 for s in (False, True))
        print(f"{name}, temp MB on each of 8 devices: {ours:.1f}, against {stored:.1f} if stored")
    for name, fn, args in programs(2):
        calls = {str(s): functools.partial(compiled(fn, args, s), *args) for s in (False, True)}
        times = harness.interleaved(calls, rounds=5, clock=time.process_time)
        harness.report(f"{name}, CPU time over that if stored", times["False"] / times["True"])


if __name__ == "__main__":
    main()
