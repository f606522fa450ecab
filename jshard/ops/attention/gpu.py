"""Arranges a block of queries and one of keys as cuDNN's and tokamax's kernels take them.

A query of shape `[2, 3, 17, k, g, d]`, with two batch dims, becomes `[6, 17, k * g, d]`. What a
kernel gives is arranged back, and merged into the running sums.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jshard.ops.attention.operands import is_always, live_rows
from jshard.ops.derivatives import Arrays


class GpuBlock:
    """The arrays with one batch dim, one of heads, and zeros in dead rows.

    Attributes:
      attends: which queries see some key of this block. What a kernel gives for others is dropped.
      is_whole: whether every query and key is known to count.
    """

    def __init__(self, x: Arrays) -> None:
        self.x, self.queries, self.keys = x, x["query"].shape[-4], x["key"].shape[-3]
        self.attends, self._live_keys = live_rows(x)
        limits = (x["query_limit"], self.queries), (x["key_limit"], self.keys)
        self.is_whole = all(is_always(*pair) for pair in limits)

    def inputs(self) -> list[jax.Array]:
        """Query, key and value, each `[batch, length, heads, features]`."""
        keys = (jnp.where(self._live_keys[..., None], self.x[name], 0) for name in ("key", "value"))
        return [self.of_queries("query"), *(lax.collapse(a, 0, -3) for a in keys)]

    def of_queries(self, name: str) -> jax.Array:
        a = jnp.where(self.attends[..., None], self.x[name], 0)
        return lax.collapse(lax.collapse(a, -3, -1), 0, -3)

    def of_rows(self, a: jax.Array) -> jax.Array:
        """A number for each query, as `[batch, heads, t]`."""
        return lax.collapse(lax.collapse(jnp.where(self.attends, a, 0), -2), 0, -2).mT

    def of_pairs(self, a: jax.Array) -> jax.Array:
        """`[*batch, k, g, t, s]` as `[batch or 1, heads or 1, t, s]`."""
        *batch, _, heads, groups, _ = self.x["query"].shape
        batch = batch if math.prod(a.shape[:-4]) > 1 else [1] * len(batch)
        both = (heads, groups) if a.shape[-4:-2] != (1, 1) else (1, 1)
        full = jnp.broadcast_to(a, (*batch, *both, *a.shape[-2:]))
        return full.reshape(-1, both[0] * both[1], *a.shape[-2:])

    def merged(self, sums: Arrays, out: jax.Array, peak: jax.Array, total: jax.Array) -> Arrays:
        """The running sums, with a kernel's normalized `out` and its rows' `[batch, heads, t]`."""
        rows = sums["peak"].shape
        out = out[:, : self.queries, :, : sums["out"].shape[-1]].reshape(sums["out"].shape)
        ours, total = (a.mT[:, : self.queries].reshape(rows) for a in (peak, total))
        attends = self.attends & (total != 0)
        ours = jnp.where(attends, ours, -jnp.inf)
        peak = jnp.maximum(sums["peak"], ours)
        decay = jnp.exp(sums["peak"] - peak)
        weight = jnp.where(attends, total * jnp.exp(ours - peak), 0)
        out = jnp.where(attends[..., None], out, 0)
        out = sums["out"] * decay[..., None] + out * weight[..., None]
        return {"out": out, "peak": peak, "total": sums["total"] * decay + weight}

    def added(self, sums: Arrays, cotangents: list[jax.Array]) -> Arrays:
        """`sums`, with a kernel's cotangents of `inputs`."""

        def add(name: str, total: jax.Array) -> jax.Array:
            a = cotangents[("d_query", "d_key", "d_value").index(name)]
            live, rows = (
                (self.attends, self.queries) if name == "d_query" else (self._live_keys, self.keys)
            )
            a = a[:, :rows, :, : total.shape[-1]].reshape(total.shape)
            return total + jnp.where(live[..., None], a, 0)

        return {name: add(name, total) for name, total in sums.items()}
