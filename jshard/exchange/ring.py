"""Passes whole blocks from shard to shard. Everything here runs inside `on_shards`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def permute(tree: Any, axes: Sequence[str], pairs: Sequence[tuple[int, int]]) -> Any:
    """``ppermute`` between shards that are numbered with the first of ``axes`` major."""
    mesh = jax.sharding.get_abstract_mesh()
    # JAX numbers the devices in mesh order, whatever the order of the names that it is given.
    ordered = tuple(a for a in mesh.axis_names if a in axes)
    devices = np.arange(lax.axis_size(ordered)).reshape([mesh.shape[a] for a in ordered])
    number = devices.transpose([ordered.index(a) for a in axes]).reshape(-1).tolist()
    return lax.ppermute(tree, ordered, [(number[s], number[d]) for s, d in pairs])


def rotate(tree: Any, axes: Sequence[str], step: int = 1) -> Any:
    """Sends each shard's blocks to the shard ``step`` further round the ring of ``axes``."""
    shards = lax.axis_size(tuple(axes))
    if step % shards == 0:
        return tree
    return permute(tree, axes, [(i, (i + step) % shards) for i in range(shards)])


def scan_shards(
    combine: Callable[[Any, Any], Any], tree: Any, axes: Sequence[str], reverse: bool = False
) -> Any:
    """Gives each shard the combination of its own ``tree`` and those before it, in log steps.

    ``combine(earlier, later)`` is associative. With ``reverse``, the last shard comes first.
    """
    shards = lax.axis_size(tuple(axes))
    index = lax.axis_index(tuple(axes))
    place = shards - 1 - index if reverse else index
    for distance in (1 << k for k in range((shards - 1).bit_length())):
        both = combine(rotate(tree, axes, -distance if reverse else distance), tree)
        tree = jax.tree.map(jax.tree_util.Partial(jnp.where, place >= distance), both, tree)
    return tree
