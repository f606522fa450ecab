"""The one alignment checker: operands that share a factor must share its boundaries."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jshard.array import ShardArray, dispatch
from jshard.array.shard_array import reject
from jshard.errors import AlignmentAssertionError, ShardAlignmentError
from jshard.layout import Layout, Merged, Partition
from jshard.layout.layout import same_mesh
from jshard.layout.symbols import is_symbolic, symbol
from jshard.source import Site

Factor = Hashable
Dims = int | Sequence[int | Sequence[int]] | None


class Operand(NamedTuple):
    """What the checker reads of an operand. A dim whose factor is ``None`` is not checked."""

    label: str
    shape: tuple[Any, ...]
    layout: Layout | None
    factors: Sequence[Factor | None]

    def __str__(self) -> str:
        return f"{self.label}, of shape {self.shape}"


def validate_aligned_sharding(*operands: Any, dims: Dims = None, op: str | None = None) -> None:
    """Raises `ShardAlignmentError` unless the operands are split at the same boundaries.

    It reads metadata only, so it raises while tracing and adds nothing to the compiled program.
    Plain arrays, dims of length 1 that broadcast, and derived boundaries adapt, and so pass.

    Args:
      *operands: arrays, or pytrees of them.
      dims: by default all dims, matched from the right. An int or a tuple of ints checks those
        dims of every array. A list with one tuple for each operand matches the tuples' entries.
      op: the operation's name, for the message.

    >>> a = jshard.shard(np.ones((17, 3)), rows)
    >>> jshard.validate_aligned_sharding(a, {"mask": a > 0}, np.ones(3))
    """
    labels, arrays, factors = [], [], []
    for i, (operand, chosen) in enumerate(zip(operands, _dims_of_each(dims, len(operands)))):
        for path, leaf in jax.tree.leaves_with_path(operand, is_leaf=dispatch.is_sharded):
            if getattr(leaf, "ndim", 0):
                labels.append(f"operand {i}{jax.tree_util.keystr(path)}")
                arrays.append(leaf)
                factors.append(_factors(labels[-1], leaf.ndim, chosen))
    name = op or "validate_aligned_sharding"
    if dispatch.inside_program.value:
        arrays = [reject(x) if isinstance(x, ShardArray) else jnp.asarray(x) for x in arrays]
        check_p.bind(*arrays, labels=tuple(labels), factors=tuple(factors), op=name)
        return
    site = Site.here(name)
    described = [
        Operand(label, logical_shape(x), x.layout if isinstance(x, ShardArray) else None, f)
        for label, x, f in zip(labels, arrays, factors)
    ]
    align_factors(with_broadcasting(described, site), site)
    sealed = [x for x in arrays if isinstance(x, ShardArray) and x._seal_is_concrete]
    check_run_time_sizes(sealed, site, lambda: list(zip(labels, arrays)))


def logical_shape(x: Any) -> tuple[Any, ...]:
    """The shape that a traced function sees: symbolic where the sizes are run-time data."""
    if not isinstance(x, ShardArray):
        return tuple(x.shape)
    dims = zip(x.padded.shape, x.layout.partitions)
    return tuple(n if p is None else symbol(p.name) if p.name else p.length for n, p in dims)


def _dims_of_each(dims: Dims, count: int) -> list[tuple[int, ...] | None]:
    if dims is None:
        return [None] * count
    entries: list[Any] = [dims] if isinstance(dims, int | np.integer) else list(dims)
    if not any(isinstance(e, Sequence) for e in entries):
        return [tuple(entries)] * count
    if len(entries) != count:
        raise ValueError(
            f"dims={dims} has {len(entries)} entries. Give one for each of {count} operands."
        )
    return [tuple(e) if isinstance(e, Sequence) else (e,) for e in entries]


def _factors(label: str, ndim: int, chosen: tuple[int, ...] | None) -> tuple[int | None, ...]:
    if chosen is None:
        return tuple(range(-ndim, 0))
    if any(not -ndim <= d < ndim for d in chosen):
        raise ValueError(f"dims {chosen} are out of range for {label}, which has {ndim} dims.")
    named = {d % ndim: i for i, d in enumerate(chosen)}
    return tuple(named.get(d) for d in range(ndim))


def with_broadcasting(operands: Sequence[Operand], site: Site) -> list[Operand]:
    """Drops the factors of dims that broadcast. Other unequal lengths of a sharded factor raise."""
    longest: dict[Factor, tuple[Operand, Any]] = {}
    sharded = {o.factors[d] for o in operands if o.layout for d in o.layout.sharded}
    for operand in operands:
        for length, factor in zip(operand.shape, operand.factors):
            if factor is None or length == 1:
                continue
            other, known = longest.setdefault(factor, (operand, length))
            # Two run-time lengths are told apart by their names, which gives the better message.
            both_symbolic = is_symbolic(known) and is_symbolic(length)
            if factor in sharded and known != length and not both_symbolic:
                raise ValueError(
                    f"{site} got incompatible shapes: {other}, and {operand}, have lengths "
                    f"{known} and {length} on one dim."
                )
    return [
        o._replace(
            factors=[None if n == 1 and f in longest else f for n, f in zip(o.shape, o.factors)]
        )
        for o in operands
    ]


def check_meshes(layouts: Sequence[tuple[str, Layout]], site: Site) -> None:
    """Raises unless all the labelled layouts are on one mesh."""
    for label, layout in layouts[1:]:
        first, ours = layouts[0]
        if layout.mesh is not ours.mesh and not same_mesh(layout.mesh, ours.mesh):
            raise _error_type(site)(
                f"{site} got arrays on different meshes.\n  {first}: {_mesh(ours.mesh)}\n"
                f"  {label}: {_mesh(layout.mesh)}\n"
                "Move one with jshard.align(x, like=other), or jshard.reshard(x, sharding)."
            )


def _error_type(site: Site | str) -> type[ShardAlignmentError]:
    asserting = isinstance(site, Site) and site.op == "assert_aligned"
    return AlignmentAssertionError if asserting else ShardAlignmentError


def _mesh(mesh: Any) -> str:
    devices = (
        f" of devices {mesh.device_ids.tolist()}" if isinstance(mesh, jax.sharding.Mesh) else ""
    )
    return f"{mesh}{devices}"


def different_sizes(site: Site | str, name: str, *found: tuple[str, Any]) -> ShardAlignmentError:
    """The error for one ``Dynamic`` name with two sets of sizes."""
    lines = "".join(f"  {label} has sizes {tuple(map(int, sizes))}\n" for label, sizes in found)
    return _error_type(site)(
        f"{site} got different run-time sizes under the name {name!r}.\n{lines}"
        "Split both at the same boundaries, with jshard.align(x, like=other), or give each its "
        "own name."
    )


def check_run_time_sizes(
    arrays: Sequence[ShardArray], site: Site, labelled: Callable[[], Sequence[tuple[str, Any]]]
) -> None:
    """Raises if arrays with concrete seals disagree on the sizes of a ``Dynamic`` name."""
    first: dict[str, ShardArray] = {}
    for x in arrays:
        for name, sizes in x._run_time_sizes.items():
            other = first.setdefault(name, x)
            if other._run_time_sizes[name] != sizes:
                labels = {id(leaf): label for label, leaf in labelled()}
                found = ((labels[id(a)], a._run_time_sizes[name]) for a in (other, x))
                raise different_sizes(site, name, *found)


def align_factors(
    operands: Sequence[Operand], site: Site, lenient: bool = False
) -> dict[Factor, Partition]:
    """The partition that the operands agree on for each sharded factor.

    Derived boundaries yield to declared ones. Declared ones that differ raise, unless ``lenient``
    lets the first of them win.
    """
    check_meshes([(o.label, o.layout) for o in operands if o.layout], site)
    uses: dict[Factor, list[tuple[Operand, int, Partition]]] = {}
    for operand in operands:
        for dim, partition in operand.layout.sharded.items() if operand.layout else ():
            if operand.factors[dim] is not None:
                uses.setdefault(operand.factors[dim], []).append((operand, dim, partition))
    agreed = {}
    for factor, found in uses.items():
        declared = [use for use in found if not use[2].derived]
        for use in declared[1:]:
            movable = lenient and not use[2].is_dynamic and not declared[0][2].is_dynamic
            if not movable and not use[2].same_boundaries(declared[0][2]):
                raise _misaligned(site, declared[0], use)
        agreed[factor] = declared[0][2] if declared else _least_exchange([p for *_, p in found])
    return agreed


def _least_exchange(derived: Sequence[Partition]) -> Partition:
    """The one of several derived partitions to which the others have the fewest rows to move."""
    if all(p == derived[0] for p in derived):
        return derived[0]

    def cost(p: Partition) -> tuple[int, bool, int]:
        peers = [q for q in derived if q.axes == p.axes and not isinstance(q, Merged)]
        pairs = (pair for q in peers for pair in zip(p.intervals, q.intervals))
        staying = sum(max(min(a[1], b[1]) - max(a[0], b[0]), 0) for a, b in pairs)
        return -staying, not any(map(p.same_boundaries, p.origins)), p.capacity

    contiguous = [p for p in derived if not isinstance(p, Merged) and not p.is_dynamic]
    best = min(contiguous, key=cost) if contiguous else derived[0]
    if isinstance(best, Merged) and not all(map(best.same_boundaries, derived)):
        best = best.balanced()
    return best.descending_from(*derived)


def describe_split(p: Partition) -> str:
    """A partition, as alignment errors name it."""
    sizes = f"the run-time sizes {p.name!r}" if p.name else f"sizes {p.sizes}"
    return f"{sizes} over mesh axes {p.axes}"


def _misaligned(site: Site, *uses: tuple[Operand, int, Partition]) -> ShardAlignmentError:
    lines = "".join(f"  {operand}: dim {dim} has {describe_split(p)}\n" for operand, dim, p in uses)
    remedy = (
        "Give dims that go together the same jshard.Dynamic name and mesh axes."
        if any(p.name for *_, p in uses)
        else "Move one with jshard.align(x, like=other) or jshard.reshard, or let jshard.jit do "
        'it with on_misaligned="reshard".'
    )
    return _error_type(site)(
        f"{site} needs its operands split at the same boundaries.\n{lines}{remedy}"
    )


# Inside `jshard.jit` the operands are plain tracers, so the check waits in the traced program
# until their layouts are known.
check_p = core.Primitive("jshard_check")
check_p.multiple_results = True


@functools.cache
def _debug_effects() -> Any:
    """An effect keeps the check from being removed as dead code. JAX allows this one everywhere."""
    return jax.make_jaxpr(lambda: jax.debug.callback(lambda: None))().effects


def _check_batch(args: Any, dims: Any, **params: Any) -> tuple[Any, Any]:
    moved = (x if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(args, dims))
    return check_p.bind(*moved, **params), []


check_p.def_impl(lambda *args, **params: [])
check_p.def_effectful_abstract_eval(lambda *args, **params: ([], _debug_effects()))
mlir.register_lowering(check_p, lambda ctx, *args, **params: [])
ad.primitive_jvps[check_p] = lambda primals, _, **params: (check_p.bind(*primals, **params), [])
batching.primitive_batchers[check_p] = _check_batch
