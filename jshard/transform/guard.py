"""Reads the inputs' seals inside a program, and stops it if the caller could not check them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jshard.array import ShardArray, seal
from jshard.array.validate import different_sizes
from jshard.errors import RunTimeSizeError, ShardAlignmentError
from jshard.exchange import route
from jshard.layout import Layout, Partition, symbols
from jshard.layout.questions import Question
from jshard.source import Site
from jshard.transform import wide

Sealed = tuple[str, Layout, seal.Seal]
# Whether a check passed, and a function that makes its error.
_Check = tuple[seal.Array, Callable[..., Exception]]


def open_seals(
    inputs: Sequence[Sealed],
    site: Site,
    guarded: bool,
    routes: Sequence[tuple[str, jax.Array]] = (),
) -> tuple[dict[str, jax.Array], jax.Array | None]:
    """The sizes of each ``Dynamic`` name, and a flag that exists once all checks pass.

    ``routes`` has, for each labelled input with a route, whether that still fits its indices.
    """
    where, layouts = str(site), [item[:2] for item in inputs]
    seals = lax.stop_gradient([item[2] for item in inputs])
    sizes, checks = _read(layouts, seals, where)
    labels, intact = [label for label, _ in routes], [flag for _, flag in routes]
    if not guarded or not (checks or routes):
        return sizes, None

    def explain(seals: list[seal.Seal], intact: list[jax.Array]) -> np.ndarray:
        for label, flag in zip(labels, intact):
            if not np.asarray(flag):
                raise ValueError(route.STALE.format(where, label))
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


def after(passed: jax.Array | None, x: jax.Array) -> jax.Array:
    """``x``, once the checks have passed."""
    return x if passed is None else jnp.where(passed, x, jnp.zeros_like(x))


def _dynamic(arrays: Sequence[object]) -> list[tuple[str, Partition, ShardArray]]:
    sharded = (x for x in arrays if isinstance(x, ShardArray))
    return [(n, p, x) for x in sharded for n, p in seal.dynamic_partitions(x.layout).items()]


def most_rows(arrays: Sequence[object]) -> dict[str, int]:
    """The greatest length that the capacities of ``arrays`` allow each ``Dynamic`` name."""
    return dict(sorted((name, p.padded_length) for name, p, _ in _dynamic(arrays)))


def check_answers(
    answers: Mapping[Question, bool], arrays: Sequence[object], mesh: Mesh | AbstractMesh
) -> None:
    """Stops the program unless what its Python code was told of lengths is true of ``arrays``."""
    if not answers:
        return
    sealed = {name: (p, x._seal.sizes[name]) for name, p, x in _dynamic(arrays) if x._seal}
    most, places = most_rows(arrays), {question: str(question.site) for question in answers}

    def refuse(totals: Mapping[str, jax.Array]) -> None:
        lengths = {name: int(np.asarray(total)) for name, total in totals.items()}
        for question, answer in answers.items():
            if question.is_unusual(lengths) == (answer == question.usual):
                sample = " and ".join(
                    f"{lengths[name]} rows of {name!r}" + ("" if lengths[name] else ", so is empty")
                    for name in symbols.names_in(question.expression)
                )
                raise RunTimeSizeError(
                    f"{places[question]} was decided while tracing, and is wrong for this sample, "
                    f"which has {sample}. The sizes could not be read beforehand, as under an "
                    "outer jax.jit or jax.grad. Make jshard.jit the outermost transformation, or "
                    "compute on arrays, with jnp.where, jnp.maximum and floats."
                )

    def on_each_device(codes: Mapping[str, jax.Array]) -> None:
        totals = {n: seal.read_sizes(code, sealed[n][0])[0].sum() for n, code in codes.items()}
        right = [
            q.holds(wide.evaluate(q.expression, totals.__getitem__, most, np.float32)) == answer
            for q, answer in answers.items()
        ]
        lax.cond(jnp.stack(right).all(), lambda: None, lambda: jax.debug.callback(refuse, totals))

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        check = jax.shard_map(on_each_device, in_specs=PartitionSpec(), out_specs=None)
        check(lax.stop_gradient({name: code for name, (_, code) in sealed.items()}))


def _read(
    layouts: Sequence[tuple[str, Layout]], seals: Sequence[seal.Seal], where: str
) -> tuple[dict[str, Any], list[_Check]]:
    """The sizes of each name, and the checks."""
    first: dict[str, tuple[str, Any]] = {}
    checks: list[_Check] = []
    for (label, layout), leaves in zip(layouts, seals):
        for name, partition in seal.dynamic_partitions(layout).items():
            sizes, readable = seal.read_sizes(leaves.sizes[name], partition)
            checks.append((readable, lambda n=name: ValueError(seal.LOST_SIZES.format(where, n))))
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
            error = ValueError(seal.LOST_PENDING.format(where, layout.partial))
            checks.append((seal.probe_intact(leaves.probe, layout), lambda e=error: e))
    return {name: sizes for name, (_, sizes) in first.items()}, checks
