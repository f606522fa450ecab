"""The cross product, as a primitive of its own that keeps a pending sum pending.

For ``a`` and ``b`` of shape (17, 3) with their rows split alike, ``cross(a, b)`` moves nothing.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jshard.array.dispatch import accepts_shard_arrays
from jshard.ops.primitive import AnyArray, Kernel


@accepts_shard_arrays
def cross(a: AnyArray, b: AnyArray, axis: int = -1) -> Any:
    """``jnp.cross`` of the vectors along ``axis``, each computed on the device that holds it.

    ``a`` and ``b`` broadcast, and must then be aligned; either may be a plain array. The vectors
    have 3 components, or 2, which stand for a zero third one.

    >>> a = jshard.shard(np.tile([1.0, 0.0, 0.0], (17, 1)), rows)
    >>> jshard.ops.cross(a, np.array([0.0, 1.0, 0.0]))[16]
    Array([0., 0., 1.], dtype=float32)
    """
    dtype = jnp.result_type(jnp.asarray(a), jnp.asarray(b))
    vectors = [jnp.moveaxis(jnp.asarray(x, dtype), axis, -1) for x in (a, b)]
    counts = [x.shape[-1] for x in vectors]
    if not set(counts) <= {2, 3}:
        raise ValueError(
            f"cross needs 2 or 3 components along axis {axis}, got shapes {jnp.shape(a)} and "
            f"{jnp.shape(b)}. Pass the `axis` that holds the components."
        )
    spatial = [
        x if n == 3 else jnp.concatenate([x, jnp.zeros_like(x[..., :1])], -1)
        for x, n in zip(vectors, counts)
    ]
    product = _KERNEL(*jnp.broadcast_arrays(*spatial))
    return product[..., 2] if counts == [2, 2] else jnp.moveaxis(product, -1, axis)


def cross_blocks(a: jax.Array, b: jax.Array) -> jax.Array:
    """The kernel on one device."""
    (a0, a1, a2), (b0, b1, b2) = jnp.unstack(a, axis=-1), jnp.unstack(b, axis=-1)
    return jnp.stack([a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0], -1)


# Takes two arrays of one shape and dtype, with the three components last.
_KERNEL = Kernel(
    "cross",
    results=lambda a, b: (a if any(a.sharding.spec) else b).update(weak_type=False),
    run=lambda _, a, b: cross_blocks(a, b),
)
ad.defbilinear(_KERNEL.primitive, lambda ct, a, b: _KERNEL(b, ct), lambda ct, a, b: _KERNEL(ct, a))
