"""A batch of samples of different sizes, and `shard_samples`, which makes one.

On a mesh of 2 by 4 devices, a batch may have 101 points on the first four and 30 on the others.
Each leaf is stored as one padded array, with the samples along a new first dim.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef

from jshard.array import ShardArray, sources
from jshard.array.packed import Packed, on_mesh
from jshard.array.processes import from_every_process, together, without_mesh
from jshard.array.validate import common_sizes
from jshard.compat import hooks
from jshard.exchange.routing import routed
from jshard.layout.layout import same_mesh
from jshard.layout.request import mesh_and_axes
from jshard.source import Site
from jshard.transform import executable
from jshard.transform.samples.groups import Groups

_Item = TypeVar("_Item")


class Batch:
    """Samples of different sizes, each on one group of devices. Make one with `shard_samples`.

    ``len(batch)`` counts the samples, and ``batch[i]`` is one of them, on the mesh of its group. It
    passes through ``jax.jit`` with one compilation for all sizes, and is a leaf to ``jax.tree``.
    """

    def __init__(
        self, arrays: Sequence[Any], sizes: Mapping[str, jax.Array], tree: PyTreeDef, groups: Groups
    ) -> None:
        _register()
        # Each leaf of a sample, plain or `Packed`, and the sizes of each name. All have the samples
        # along a new first dim, which the layouts leave out.
        self._arrays, self._sizes, self._tree, self._groups = arrays, sizes, tree, groups

    def __len__(self) -> int:
        return len(jax.tree.leaves(self._arrays)[0])

    def __getitem__(self, sample: int) -> Any:
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(self._arrays)):
            raise TypeError("Under jit or grad, reach a Batch's samples with jshard.map_samples.")
        number = range(len(self))[operator.index(sample)]
        group, place = divmod(number, len(self) // self._groups.count)
        mesh = self._groups[group]
        if not mesh.local_devices:
            raise ValueError(f"Sample {number} is on the devices of other processes. Use it there.")

        def part(x: jax.Array) -> jax.Array:
            spec = self._groups.within(_of_one(x))
            x = jax.device_put(x, NamedSharding(self._groups.mesh, _led(self._groups.axes, spec)))
            own = [s.data[place] for s in x.addressable_shards if s.device in mesh.local_devices]
            sharding = NamedSharding(mesh, spec)
            return jax.make_array_from_single_device_arrays(x.shape[1:], sharding, own)

        with without_mesh():
            arrays, counts = jax.tree.map(part, (self._arrays, self._sizes))
        sizes = {name: tuple(np.asarray(x).tolist()) for name, x in counts.items()}
        return self._tree.unflatten(
            executable.unpack(x, sizes) if isinstance(x, Packed) else x
            for x in on_mesh(arrays, mesh)
        )

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise TypeError(f"{self} is no array. Use `batch[i]`, or jshard.map_samples.")

    def block_until_ready(self) -> Batch:
        """Waits for the data, and returns the batch."""
        jax.block_until_ready(self._arrays)
        return self

    def __repr__(self) -> str:
        count = np.shape(jax.tree.leaves(self._arrays)[0])[:1] or ("?",)
        return f"Batch({count[0]} samples over {self._groups.axes})"


@functools.cache
def _register() -> None:
    hooks.register_for_transformations(
        Batch,
        lambda x: ((x._arrays, x._sizes), (x._tree, x._groups)),
        lambda static, children: Batch(*children, *static),
    )


def shard_samples(
    load: Callable[[_Item, Mesh], Any],
    items: Iterable[_Item],
    sharding: NamedSharding | PartitionSpec,
) -> Batch:
    """Makes a batch of one sample for each of ``items``, shared out among groups of devices.

    Args:
      load: ``load(item, mesh)`` gives one sample, as a pytree of ``ShardArray``s on ``mesh`` and of
        plain arrays and numbers. ``mesh`` has one group's devices, and lacks the batch axis. A
        process loads only the samples of its own groups. Lengths that differ between samples need
        `Dynamic` sizes. Routes get the largest ``ghost_capacity`` that any sample's has.
      items: anything that tells the samples apart, such as file names. Each group takes as many,
        in order.
      sharding: a ``NamedSharding``, or a ``PartitionSpec`` under ``jax.set_mesh``, whose only entry
        is the batch axis.

    >>> def load(n, mesh):
    ...     points = jshard.Dynamic("points", capacity=8)
    ...     return jshard.shard(np.arange(n), NamedSharding(mesh, P("x")), points)
    >>> grid = jax.make_mesh((2, 4), ("batch", "x"))
    >>> batch = jshard.shard_samples(load, [5, 17], NamedSharding(grid, P("batch")))
    >>> batch[1].sizes(0), jshard.map_samples(jnp.mean)(batch).tolist()
    ((5, 4, 4, 4), [2.0, 8.0])
    """
    mesh, (axes,) = mesh_and_axes(sharding, 1)
    if not isinstance(mesh, Mesh) or not 0 < len(axes) < len(mesh.axis_names):
        raise ValueError(
            f"Got {sharding}. Give a mesh of devices, and a spec that names its batch axis and "
            "leaves another to split each sample."
        )
    groups, items = Groups(mesh, axes), list(items)
    each, extra = divmod(len(items), groups.count)
    if extra or not each:
        raise ValueError(
            f"Got {len(items)} samples for the {groups.count} groups of devices along {axes}. Give "
            "each group as many. To fill a last batch, repeat a sample and give it no weight."
        )
    with together(mesh):
        loaded = {}
        for group in range(groups.count):
            if (own := groups[group]).local_devices:
                numbers = range(group * each, (group + 1) * each)
                with together(own), jax.set_mesh(own):
                    loaded[own] = {i: _checked(load(items[i], own), own, i) for i in numbers}
    needs = [_ghost_capacities(x) for samples in loaded.values() for x in samples.values()]
    needs = [need for theirs in from_every_process(needs, mesh).values() for need in theirs]
    capacities = {label: max(need.get(label, 0) for need in needs) for label in needs[0]}
    with together(mesh):
        first: dict[str, str] = {}
        stacks = []
        for own in list(loaded):
            with together(own), jax.set_mesh(own):
                samples = {i: _with_capacities(x, capacities) for i, x in loaded.pop(own).items()}
                parts = [_taken_apart(sample, mesh) for sample in samples.values()]
            for number, sample in samples.items():
                first = first or _described(sample) | {"": str(number)}
                _check_alike(first, _described(sample) | {"": str(number)})
            tree, inner = jax.tree.structure(sample), jax.tree.structure(parts[0])
            stacks.append(_stacked(list(map(jax.tree.leaves, parts)), own))
    described = list(from_every_process(first, mesh).values())
    for other in described[1:]:
        _check_alike(described[0], other)

    def joined(*parts: jax.Array) -> jax.Array:
        spec = _led(axes, _of_one(parts[0]))
        own = [s.data for x in parts for s in x.addressable_shards]
        shape = (len(items), *parts[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, spec), own)

    arrays, sizes = jax.tree.unflatten(inner, map(joined, *stacks))
    return Batch(arrays, sizes, tree, groups)


def _ghost_capacities(sample: Any) -> dict[str, int]:
    routes = (
        (_label(path), getattr(x, "_route", None)) for path, x in jax.tree.leaves_with_path(sample)
    )
    return {
        label: r.plan.ghost_capacity
        for label, r in routes
        if r and r.plan.ghost_capacity is not None
    }


def _with_capacities(sample: Any, capacities: Mapping[str, int]) -> Any:
    """``sample`` with routes of the largest ghost capacities that any sample has."""
    own = _ghost_capacities(sample)

    def leaf(path: Any, x: Any) -> Any:
        capacity = capacities.get(label := _label(path), 0)
        is_short = own.get(label, capacity) < capacity
        return routed(x, x._route.plan.into, x._sizes, capacity) if is_short else x

    return jax.tree.map_with_path(leaf, sample)


def _taken_apart(sample: Any, mesh: Mesh) -> tuple[list[Any], dict[str, jax.Array]]:
    """A sample's leaves, with ``mesh`` in their layouts, and the sizes of each name."""
    labelled = {_label(path): x for path, x in jax.tree.leaves_with_path(sample)}
    sizes = common_sizes(labelled, Site.here("shard_samples"))
    arrays = [x._packed if isinstance(x, ShardArray) else x for x in labelled.values()]
    return on_mesh(arrays, mesh), {name: jnp.asarray(s, np.int32) for name, s in sizes.items()}


def _label(path: Any) -> str:
    return f"`sample{jax.tree_util.keystr(path)}`"


def _of_one(stacked: jax.Array) -> PartitionSpec:
    """The spec of one sample of a stack."""
    assert isinstance(stacked.sharding, NamedSharding)
    return PartitionSpec(*stacked.sharding.spec[1:])


def _led(axes: tuple[str, ...] | None, spec: PartitionSpec) -> PartitionSpec:
    """``spec`` after one more entry, in the one spelling that makes all batches compile alike."""
    entries = [axes, *spec]
    while entries and entries[-1] is None:
        entries.pop()
    return PartitionSpec(*entries)


def _checked(sample: Any, mesh: Mesh, number: int) -> Any:
    """``sample`` with its plain leaves as arrays, once all are known to be fit for a batch."""

    def leaf(path: Any, x: Any) -> Any:
        where = f"{_label(path)} of sample {number}"
        if isinstance(x, ShardArray):
            if not x._is_concrete or not same_mesh(x.layout.mesh, mesh):
                raise ValueError(
                    f"{where} is not on the devices of its group. Split it over the mesh that "
                    "`load` is given."
                )
            return x
        if not isinstance(x, jax.Array | np.ndarray | np.generic | int | float | complex):
            raise TypeError(f"{where} is a {type(x).__name__}. Give only arrays and numbers.")
        return x if isinstance(x, jax.Array) else jnp.asarray(sources.narrowed(x, where))

    if not jax.tree.leaves(sample):
        raise ValueError(f"`load` returned {sample!r} for sample {number}. Return its arrays.")
    return jax.tree.map_with_path(leaf, sample)


def _described(sample: Any) -> dict[str, str]:
    """All that a compiled program depends on, in words, for each array of a sample."""

    def words(x: Any) -> str:
        if not isinstance(x, ShardArray):
            return f"{x.dtype}{list(x.shape)}"
        dims = [p or n for n, p in zip(x.padded.shape, x.layout.partitions)]
        text = f"{x.dtype}{dims}" + f" pending {x.layout.partial}" * bool(x.layout.partial)
        if plan := x._route and x._route.plan:
            # With a ghost capacity, the rounds follow from it.
            rounds = "" if plan.ghost_capacity else f" and the rounds {plan.rounds}"
            if plan.ghost_capacity is None and not plan.bounded:
                rounds += ", with indices out of range"
            text += (
                f" with a route into {plan.into} of ghost_capacity={plan.ghost_capacity}{rounds}"
            )
        return text

    leaves = jax.tree.leaves_with_path(sample)
    found = {_label(path): words(x) for path, x in leaves}
    return {"The tree": str(jax.tree.structure(sample)), **found}


def _check_alike(first: dict[str, str], other: dict[str, str]) -> None:
    for key, ours in first.items():
        if key and other.get(key) != ours:
            raise ValueError(
                f"{key} is {ours} in sample {first['']}, but {other.get(key)} in sample "
                f"{other['']}. Samples may differ only in run-time sizes and values: shard each "
                "with the same jshard.Dynamic name and capacity, and give each route a "
                "ghost_capacity."
            )


def _stacked(samples: list[list[jax.Array]], mesh: Mesh) -> list[jax.Array]:
    """The leaves of one group's samples, stacked on its devices."""

    def placed(x: jax.Array) -> jax.Array:
        here = isinstance(x.sharding, NamedSharding) and x.sharding.mesh == mesh
        return x if here else jax.device_put(x, NamedSharding(mesh, PartitionSpec()))

    with jax.set_mesh(mesh):
        samples = jax.tree.map(placed, samples)
        specs = tuple(_led(None, x.sharding.spec) for x in samples[0])
        return list(jax.jit(_stack, out_shardings=specs)(samples))


def _stack(samples: list[list[jax.Array]]) -> tuple[jax.Array, ...]:
    return tuple(map(jnp.stack, zip(*samples)))
