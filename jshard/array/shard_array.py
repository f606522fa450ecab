"""The array type."""

from __future__ import annotations

import copy
import functools
import importlib
import math
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jshard.array import blocks, dispatch, markers, pickling, seal
from jshard.array.methods import ArrayMethods
from jshard.errors import RunTimeSizeError
from jshard.layout import Layout, Partition
from jshard.layout.layout import same_mesh
from jshard.source import running_statement


class _Tail(Layout):
    """A layout from its first sharded dim on: what a ``ShardArray`` has in its tree structure.

    A tracer may know its mesh only in abstract form, and must still match the array it becomes.
    """

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _Tail)
            and (self.partitions, self.partial) == (other.partitions, other.partial)
            and same_mesh(self.mesh, other.mesh)
        )

    __hash__ = Layout.__hash__


@jax.tree_util.register_pytree_with_keys_class
class ShardArray(ArrayMethods):
    """An array whose shards may differ in size. Make one with `shard` or `from_shards`.

    It is a pytree around ``padded``, a ``jax.Array`` in which shard ``i`` of a sharded dim holds
    its rows from ``i * capacity``. ``shape``, ``dtype`` and ``ndim`` are logical. Operators,
    indexing, ``.at[]`` and the usual methods work; anything else goes inside `jshard.jit`.

    >>> x = jshard.shard(np.arange(17.0), rows, sizes=(5, 0, 9, 3))
    >>> x.shape, x.padded.shape, float((x * 2).sum())
    ((17,), (36,), 272.0)
    """

    # Without this, `np.sin(x)` would gather silently.
    __array_ufunc__ = None

    def __init__(
        self, padded: Any, layout: Layout, _seal: seal.Seal | None = None, _route: Any = None
    ) -> None:
        # Leading unsharded dims are left out, so that vmap and scan can add and remove them.
        first, mesh = min(layout.sharded, default=len(layout.partitions)), layout.mesh
        if not isinstance(mesh, Mesh) and _has_values(padded) and hasattr(padded, "sharding"):
            mesh = getattr(padded.sharding, "mesh", mesh)
        if mesh is not layout.mesh or not isinstance(layout, _Tail):
            layout = _Tail(mesh, layout.partitions[first:], layout.partial)
        self._padded, self._tail, self._seal, self._route = padded, layout, _seal, _route

    def tree_flatten(self) -> tuple[tuple[Any, ...], Layout]:
        return (self._padded, self._seal, self._route), self._tail

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Layout]:
        children, layout = self.tree_flatten()
        keys = map(jax.tree_util.GetAttrKey, ("padded", "_seal", "_route"))
        return list(zip(keys, children)), layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, children: Any) -> ShardArray:
        padded, leaves, route = children
        if (leaves or route) and getattr(padded, "shape", None) == ():
            # A map has reduced every leaf, most likely on its way to a sum over the tree.
            if layout.partial and padded.dtype != bool:
                raise ValueError(seal.REDUCED_PENDING.format(running_statement(), layout.partial))
            leaves = route = None
        return cls(padded, layout, leaves, route)

    def __copy__(self) -> ShardArray:
        return jax.tree.map(copy.copy, self)

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardArray:
        return jax.tree.map(lambda leaf: copy.deepcopy(leaf, memo), self)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduced(ShardArray, self._padded, self.layout, self._seal, self._route)

    @property
    def padded(self) -> jax.Array:
        """The array that holds every shard, each padded to its capacity."""
        return self._padded

    @functools.cached_property
    def layout(self) -> Layout:
        """How the array is split."""
        tail, shape = self._tail, np.shape(self._padded)
        lead = len(shape) - len(tail.partitions) - len(tail.partial)
        layout = Layout(tail.mesh, (None,) * lead + tail.partitions, tail.partial)
        if lead < 0 or layout.padded_shape(shape) != shape or self._split_elsewhere(layout):
            raise ValueError(
                f"{running_statement()} got a ShardArray whose padded array has shape {shape}, "
                f"which does not fit its partitions {tail.partitions}. Outside jshard.jit, "
                "jax.vmap and lax.scan can map only a leading unsharded dim, and jax.tree.map only "
                "pointwise functions. Move that step inside jshard.jit. For optax, use "
                "jshard.nn.wrap_optimizer."
            )
        return layout

    def _split_elsewhere(self, layout: Layout) -> bool:
        """Whether a map has moved a sharded dim, in a way that equal lengths hide."""
        padded, lead = self._padded, min(layout.sharded, default=len(layout.partitions))
        mapped = getattr(padded, "batch_dim", None)
        if isinstance(mapped, int) and mapped > lead:
            return True
        traced = isinstance(padded, jax.core.Tracer)
        sharding = getattr(jax.typeof(padded) if traced else padded, "sharding", None)
        spec = sharding.spec if isinstance(sharding, NamedSharding) else ()
        return any(ours is None and a in layout.axes for a, ours in zip(spec, layout.stored_spec))

    @property
    def _is_concrete(self) -> bool:
        return _has_values(self._padded)

    @functools.cached_property
    def _seal_is_concrete(self) -> bool:
        return all(map(_has_values, jax.tree.leaves(self._seal)))

    @functools.cached_property
    def _run_time_sizes(self) -> dict[str, tuple[int, ...]]:
        """The true sizes of each ``Dynamic`` name, once the seal has been found whole."""
        found = {}
        for name, partition in seal.dynamic_partitions(self.layout).items():
            code = self._seal and self._seal.sizes[name]
            if not _has_values(code):
                raise RunTimeSizeError(
                    f"{running_statement()} needs the length of the partition {name!r}, which is "
                    "run-time data and unknown while tracing. Use it inside jshard.jit, where "
                    "`x.shape[dim]` works in array arithmetic, or read it before the traced "
                    "function is called."
                )
            sizes, readable = seal.read_sizes(code, partition)
            if not readable:
                raise ValueError(seal.LOST_SIZES.format(running_statement(), name))
            found[name] = tuple(sizes.tolist())
        probe = self._seal and self._seal.probe
        if _has_values(probe) and not seal.probe_intact(probe, self.layout):
            raise ValueError(seal.LOST_PENDING.format(running_statement(), self.layout.partial))
        return found

    @property
    def _static_layout(self) -> Layout:
        """The layout with today's sizes in place of run-time ones."""
        sizes = self._run_time_sizes
        fixed = {
            dim: Partition(p.axes, sizes[p.name], p.capacity)
            for dim, p in self.layout.sharded.items()
            if p.name
        }
        return self.layout.with_partitions(fixed) if fixed else self.layout

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape."""
        dims = zip(np.shape(self._padded), self._static_layout.partitions)
        return tuple(p.length if p else n for n, p in dims)

    @property
    def dtype(self) -> np.dtype:
        return self._padded.dtype

    @property
    def ndim(self) -> int:
        return len(self.layout.partitions)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes of the logical array, without padding."""
        return self.size * self.itemsize

    @property
    def sharding(self) -> NamedSharding:
        """The mesh, the mesh axes of each dim, and the kind of memory."""
        return blocks.stored_sharding(self.layout.with_partial(None), blocks.memory_kind(self))

    def sizes(self, dim: int) -> tuple[int, ...]:
        """The true row count of each shard along ``dim``; one count if it is not sharded."""
        if not -self.ndim <= dim < self.ndim:
            raise ValueError(f"dim {dim} is out of range for an array with {self.ndim} dims.")
        partition = self.layout.partitions[dim]
        if partition is None:
            return (np.shape(self._padded)[dim % self.ndim],)
        return self._run_time_sizes[partition.name] if partition.name else partition.sizes

    def local_shards(self) -> list[jax.Array]:
        """This process's unpadded pieces, in mesh order, as `from_shards` takes them."""
        pieces = blocks.local_pieces(self._padded, self._static_layout)
        return [jax.device_put(piece, device) for device, (_, piece) in pieces.items()]

    def block_until_ready(self) -> ShardArray:
        """Waits for the data, and returns the array."""
        jax.block_until_ready(self._padded)
        return self

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        if not self._is_concrete:
            return np.asarray(self._padded)  # JAX's own error explains what is wrong.
        layout = self._static_layout
        if layout.partial or not getattr(self._padded, "is_fully_addressable", True):
            static = ShardArray(self._padded, layout, seal.make_seal(layout, {}))
            return np.asarray(dispatch.run(markers.whole, static), dtype)
        whole = np.empty(self.shape, self.dtype)
        for rows, piece in blocks.local_pieces(self._padded, layout).values():
            whole[rows] = piece
        return np.asarray(whole, dtype)

    def __jax_array__(self) -> NoReturn:
        reject(self)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a 0-d array")
        return sum(self.sizes(0))

    def __iter__(self) -> Iterator[Any]:
        if self.layout.partitions[:1] != (None,):
            raise TypeError(
                f"Cannot iterate over {self}: its first dim is sharded or missing. Use "
                "`.local_shards()` for the pieces, or `np.asarray` for the whole array."
            )
        return (self[i] for i in range(len(self)))

    def item(self) -> Any:
        """The only element, as a Python number."""
        return np.asarray(self).item()

    def tolist(self) -> Any:
        """The whole array, as nested lists."""
        return np.asarray(self).tolist()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and not self.ndim else super().__format__(spec)

    def __repr__(self) -> str:
        return str(self._picture() or self)

    def _repr_html_(self) -> str | None:
        picture = self._picture()
        return picture and picture._repr_html_()

    def _picture(self) -> Any:
        """The drawing of the shards, which a higher layer makes from the layout alone."""
        if not hasattr(self._padded, "dtype") or isinstance(self._padded, jax.core.Tracer):
            return None
        return importlib.import_module("jshard.report").Picture.of(self)

    def __str__(self) -> str:
        if not hasattr(self._padded, "dtype"):
            return f"ShardArray({self._padded!r}, {self._tail.partitions})"
        layout = self.layout
        lengths = zip(self._padded.shape, layout.partitions)
        shape = ",".join(str(p.name or p.length) if p else str(n) for n, p in lengths)
        parts = [f"{d}: {p.name or p.sizes} over {p.axes}" for d, p in layout.sharded.items()]
        parts += [f"pending {kind} over {axis!r}" for axis, kind in layout.partial.items()]
        return f"ShardArray({', '.join([f'{self.dtype}[{shape}]', *parts])})"


def _has_values(x: object) -> bool:
    return isinstance(x, np.ndarray | jax.Array) and not isinstance(x, jax.core.Tracer)


def reject(x: ShardArray) -> NoReturn:
    """Raises the error for a ``ShardArray`` that has reached code which knows nothing of it."""
    if dispatch.inside_program.value:
        raise TypeError(
            f"A function under jshard.jit closes over {x}: {running_statement()}. Pass it as an "
            "argument; in an nnx module, keep it in an nnx.Variable."
        )
    raise TypeError(
        f"{x} was passed to a JAX or flax function outside jshard.jit, which would have to "
        f"gather it: {running_statement()}. Wrap the code in jshard.jit (jshard.nn.jit for nnx "
        "modules), or call jshard.unshard for the whole array. With a jax.Array, put the "
        "ShardArray on the left of the operator."
    )
