"""Reads the inputs' seals inside a program, and stops it if the caller could not check them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jshard.array import seal
from jshard.array.alignment import different_sizes
from jshard.errors import ShardAlignmentError
from jshard.exchange import route
from jshard.layout import Layout
from jshard.source import Site

Sealed = tuple[str, Layout, seal.Seal]


def open_seals(
    inputs: Sequence[Sealed], site: Site, guarded: bool, routes: Sequence[tuple[str, Any]] = ()
) -> tuple[dict[str, Any], Any]:
    """The sizes of each ``Dynamic`` name, and a flag that exists once all checks pass.

    ``routes`` has, for each labelled input with a route, whether that still fits its indices.
    """
    where, layouts = str(site), [item[:2] for item in inputs]
    seals = lax.stop_gradient([item[2] for item in inputs])
    sizes, checks = _read(layouts, seals, where)
    labels, intact = [label for label, _ in routes], [flag for _, flag in routes]
    if not guarded or not (checks or routes):
        return sizes, None

    def explain(seals: Any, intact: Any) -> np.ndarray:
        for label, flag in zip(labels, intact):
            if not np.asarray(flag):
                raise ValueError(route.STALE.format(label))
        for passed, error in _read(layouts, jax.tree.map(np.asarray, seals), where)[1]:
            if not passed:
                raise error()
        return np.ones((), bool)

    def on_each_device(passed: jax.Array, *leaves: Any) -> jax.Array:
        def fail() -> jax.Array:
            flag = jax.ShapeDtypeStruct((), bool)
            return jax.pure_callback(explain, flag, *leaves, vmap_method="sequential")

        return lax.cond(passed, lambda: passed, fail)

    # Were only one device to raise, the others would wait for it in the next collective.
    everywhere = PartitionSpec()
    check = jax.shard_map(
        on_each_device, in_specs=everywhere, out_specs=everywhere, check_vma=False
    )
    passed = check(jnp.stack([passed for passed, _ in checks] + intact).all(), seals, intact)
    return {name: after(passed, counts) for name, counts in sizes.items()}, passed


def after(passed: Any, x: jax.Array) -> jax.Array:
    """``x``, once the checks have passed."""
    return x if passed is None else jnp.where(passed, x, jnp.zeros_like(x))


def _read(
    layouts: Sequence[tuple[str, Layout]], seals: Sequence[seal.Seal], where: str
) -> tuple[dict[str, Any], list[tuple[Any, Any]]]:
    """The sizes, and each check with a function that makes its error."""
    first: dict[str, tuple[str, Any]] = {}
    checks: list[tuple[Any, Any]] = []
    for (label, layout), leaves in zip(layouts, seals):
        for name, partition in seal.dynamic_partitions(layout).items():
            sizes, readable = seal.read_sizes(leaves.sizes[name], partition)
            checks.append((readable, lambda n=name: ValueError(seal.LOST_SIZES.format(n))))
            other = first.setdefault(name, (label, sizes))
            if other[1].shape != sizes.shape:
                raise ShardAlignmentError(
                    f"{where} got the name {name!r} with {len(other[1])} shards in {other[0]} and "
                    f"{len(sizes)} in {label}. Use the same mesh axes for both, or two names."
                )
            if other[1] is not sizes:
                found = (where, name, other, (label, sizes))
                checks.append(((sizes == other[1]).all(), lambda f=found: different_sizes(*f)))
        if layout.partial:
            error = ValueError(seal.LOST_PENDING.format(layout.partial))
            checks.append((seal.probe_intact(leaves.probe, layout), lambda e=error: e))
    return {name: sizes for name, (_, sizes) in first.items()}, checks
