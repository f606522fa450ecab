"""How a whole array is split, and what shape its padded storage then has.

>>> layout = jshard.Layout(mesh, (jshard.Partition("x", (5, 0, 9, 3)), None))
>>> layout.block_shape((17, 3)), layout.padded_shape((17, 3))
((9, 3), (36, 3))
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jshard.layout.compound import Compound
from jshard.layout.partition import DimLayout, Partition

REDUCTIONS = ("sum", "mean", "max", "min")


class Pending(Mapping[str, str]):
    """A hashable ``{mesh axis: reduction}``."""

    def __init__(self, kinds: Mapping[str, str]) -> None:
        self._kinds = dict(kinds)

    def __getitem__(self, axis: str) -> str:
        return self._kinds[axis]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kinds)

    def __len__(self) -> int:
        return len(self._kinds)

    def __hash__(self) -> int:
        return hash(frozenset(self._kinds.items()))

    def __repr__(self) -> str:
        return repr(self._kinds)


_NOTHING_PENDING = Pending({})


def check_axes(mesh: Mesh | AbstractMesh, axes: Sequence[str]) -> None:
    """Raises unless ``axes`` are distinct axes of ``mesh``."""
    for axis in axes:
        if axis not in mesh.axis_names:
            raise ValueError(f"Unknown mesh axis {axis!r}. Use one of {mesh.axis_names}.")
        if axes.count(axis) > 1:
            raise ValueError(
                f"Mesh axis {axis!r} is used twice. An axis can split one dim or hold one "
                "pending reduction."
            )


def entry_axes(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def shard_count(mesh: Mesh | AbstractMesh, axes: Iterable[str]) -> int:
    """How many shards ``axes`` make."""
    return math.prod(mesh.shape[a] for a in axes)


def all_auto(mesh: Any) -> Any:
    """The same mesh with every axis left to XLA."""
    return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def same_mesh(a: Mesh | AbstractMesh, b: Mesh | AbstractMesh) -> bool:
    """Whether two meshes agree in all that is known of both."""
    concrete = isinstance(a, Mesh) and isinstance(b, Mesh)
    return a == b if concrete else (a.shape_tuple, a.axis_types) == (b.shape_tuple, b.axis_types)


@dataclasses.dataclass(frozen=True, init=False)
class Layout:
    """A mesh, a ``Partition`` or ``None`` for each dim, and any pending reductions.

    ``partial`` maps a mesh axis to "sum", "mean", "max" or "min": each device along it holds a
    contribution, and the value is their reduction. Mixed kinds apply from the last mesh axis in.

    >>> layout = jshard.Layout(mesh, (jshard.Partition("x", (5, 0, 9, 3)), None))
    >>> jshard.shard(np.ones((17, 3)), layout).sizes(0)
    (5, 0, 9, 3)
    """

    mesh: Mesh | AbstractMesh
    # Inside a program an entry may also be a `Compound`, which raises if it is asked for sizes.
    partitions: tuple[Partition | None, ...]
    partial: Mapping[str, str]

    def __init__(
        self,
        mesh: Mesh | AbstractMesh,
        partitions: Sequence[DimLayout | None],
        partial: Mapping[str, str] | None = None,
    ) -> None:
        kinds = dict(partial or {})
        check_axes(mesh, [*(a for p in partitions if p for a in p.axes), *kinds])
        for p in filter(None, partitions):
            if p.shards != shard_count(mesh, p.axes):
                raise ValueError(
                    f"{p} has {p.shards} sizes, but its mesh axes make "
                    f"{shard_count(mesh, p.axes)} shards. Give one size a shard."
                )
        for axis, kind in kinds.items():
            if kind not in REDUCTIONS:
                raise ValueError(f"Unknown reduction {kind!r} over {axis!r}. Use {REDUCTIONS}.")
        ordered = {a: kinds[a] for a in mesh.axis_names if a in kinds}
        vars(self).update(
            mesh=mesh,
            partitions=tuple(partitions),
            partial=Pending(ordered) if ordered else _NOTHING_PENDING,
        )

    def __hash__(self) -> int:
        return hash((self.partitions, self.partial or None))

    @functools.cached_property
    def axes(self) -> tuple[str, ...]:
        """The mesh axes that split a dim, then those with a pending reduction."""
        return (*(a for p in self.partitions if p for a in p.axes), *self.partial)

    @functools.cached_property
    def sharded(self) -> dict[int, Partition]:
        """The partition of each sharded dim."""
        return {d: p for d, p in enumerate(self.partitions) if p}

    @property
    def compounds(self) -> dict[int, Any]:
        """The `Compound` of each dim whose shards do not hold consecutive rows."""
        return {d: p for d, p in self.sharded.items() if isinstance(p, Compound)}

    @property
    def spec(self) -> PartitionSpec:
        """The mesh axes of each dim."""
        entries = (p and (p.axes[0] if len(p.axes) == 1 else p.axes) for p in self.partitions)
        return PartitionSpec(*entries)

    @property
    def stored_spec(self) -> PartitionSpec:
        """The spec of the padded array, which has a last dim more for each pending reduction."""
        return PartitionSpec(*self.spec, *self.partial)

    @property
    def stored_sharding(self) -> NamedSharding:
        """The sharding of the padded array."""
        spec = list(self.stored_spec)
        # `P("x")` and `P("x", None)` compare unequal, and the short form is what users write.
        while spec and spec[-1] is None:
            spec.pop()
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def padded_shape(self, shape: Sequence[Any]) -> tuple[int, ...]:
        """The shape of the padded array that holds an array of logical ``shape``."""
        dims = (p.padded_length if p else n for n, p in zip(shape, self.partitions))
        return (*dims, *(self.mesh.shape[a] for a in self.partial))

    def block_shape(self, shape: Sequence[Any]) -> tuple[int, ...]:
        """The shape of one device's block of an array of logical or padded ``shape``."""
        return tuple(p.capacity if p else n for n, p in zip(shape, self.partitions))

    def with_partitions(self, changes: Mapping[int, DimLayout | None]) -> Layout:
        """The same layout with the partitions of some dims replaced."""
        partitions = [changes.get(d, p) for d, p in enumerate(self.partitions)]
        return Layout(self.mesh, partitions, self.partial)

    def with_partial(self, partial: Mapping[str, str] | None) -> Layout:
        """The same partitions with other pending reductions."""
        same = not partial and not self.partial
        return self if same else Layout(self.mesh, self.partitions, partial)

    def declared(self) -> Layout:
        """The same layout without derived marks."""
        return self._declared or self

    @functools.cached_property
    def _declared(self) -> Layout | None:
        marked = {d: p.declared() for d, p in self.sharded.items() if p.derived}
        return self.with_partitions(marked) if marked else None

    def contiguous(self) -> Layout:
        """The same layout with balanced, consecutive rows in place of interleaved ones."""
        merged = {d: p.balanced() for d, p in self.compounds.items()}
        return self.with_partitions(merged) if merged else self

    def adding(self, partitions: Mapping[int, DimLayout | None]) -> Layout:
        """The same layout with those of ``partitions`` whose dim and mesh axes are still free."""
        layout = self
        for dim, p in partitions.items():
            if p and not layout.partitions[dim] and set(p.axes).isdisjoint(layout.axes):
                layout = layout.with_partitions({dim: p})
        return layout
