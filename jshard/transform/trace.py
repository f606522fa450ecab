"""Traces a user's function at logical shapes, which gives a `Program`.

Each ``ShardArray`` stands in as an unsharded array. A dim with run-time sizes gets one of JAX's
symbolic lengths, named after its ``Dynamic``:

>>> x = jshard.shard(np.ones((7, 3)), rows, jshard.Dynamic("points", 2))
>>> _ = jshard.jit(lambda x: print(x.shape)).trace(x)
(points, 3)
"""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jshard.array import dispatch, markers
from jshard.array.packed import Packed
from jshard.array.processes import without_mesh
from jshard.layout import Partition, shape_guards
from jshard.layout.request import ShardingLike
from jshard.layout.shape_guards import Ledger
from jshard.layout.symbols import Length, symbol
from jshard.plan.policies import Policies
from jshard.source import Site
from jshard.transform import failures
from jshard.transform.arguments import Args, Kwargs, Skeleton, labelled_leaves
from jshard.transform.program import Program, mesh_of

_T = TypeVar("_T")
_NO_MESH = AbstractMesh((), ())


class Function:
    """A user's function of arrays alone, for calls with the `Skeleton` of these arguments.

    It returns the arrays of its result, split as ``out_shardings`` asks, and the rest of it.
    """

    def __init__(
        self, fn: Callable[..., Any], args: Args, kwargs: Kwargs, out_shardings: Any = None
    ) -> None:
        self.__name__ = getattr(fn, "__name__", "jshard.jit")
        self.site, self.skeleton = Site(self.__name__), Skeleton.of((args, kwargs))[1]
        self.labels = self.skeleton.arrays_of(name for name, _ in labelled_leaves(fn, args, kwargs))
        self._fn, self._out_shardings = fn, out_shardings

    def __call__(self, *arrays: jax.Array) -> tuple[list[jax.Array], Skeleton]:
        args, kwargs = self.skeleton.filled(arrays)
        before = labelled_leaves(self._fn, args, kwargs)
        with dispatch.inside_program(True):
            out = self._fn(*args, **kwargs)
            _check_unchanged(before, labelled_leaves(self._fn, args, kwargs), out, self.site)
            return Skeleton.of(_placed(out, self._out_shardings))

    def trace(
        self,
        inputs: Sequence[Any],
        options: Policies,
        ledger: Ledger,
        lengths: Mapping[str, int] = {},
    ) -> tuple[Program, Skeleton]:
        """The program for these `Packed` and plain arrays, and the rest of its result.

        ``ledger`` gets what the function asks about run-time lengths. Their present ``lengths``
        only serve to explain an error.
        """
        mesh = mesh_of(inputs, self.labels, self.site)
        partitions = [p for x in inputs if isinstance(x, Packed) for p in x.layout.sharded.values()]
        is_symbolic = any(p.name for p in partitions)

        def traced(ledger: Ledger, length: Callable[[Partition], Length]) -> Any:
            def trace(meshless: bool) -> Any:
                types = [_logical_type(x, meshless, length) for x in inputs]
                return jax.make_jaxpr(self, return_shape=True)(*types)

            with shape_guards.recording(ledger if is_symbolic else None):
                return _either_way(trace, inputs, mesh)

        def passes(length: Callable[[Partition], Length]) -> bool:
            with contextlib.suppress(Exception):
                return bool(traced(Ledger(), length))
            return False

        try:
            jaxpr, (_, result) = traced(ledger, lambda p: symbol(p.name) if p.name else p.length)
        except Exception as error:
            failures.restate(error, partitions, lengths, passes)
            raise
        return Program(jaxpr, options, self.site, self.labels, ledger=ledger), result


def inline(fn: Callable[..., _T], arrays: Sequence[jax.Array]) -> _T:
    """``fn(*arrays)`` as a part of a program that JAX is tracing."""

    def call(meshless: bool) -> _T:
        return jax.jit(fn)(*(_without_mesh(x) if meshless else x for x in arrays))

    return _either_way(call, arrays, None)


def _placed(out: Any, out_shardings: Any) -> Any:
    def place(sharding: ShardingLike | None, part: Any) -> Any:
        def leaf(x: Any) -> Any:
            is_array = hasattr(x, "dtype") or isinstance(x, numbers.Number)
            return markers.state(x, sharding, None) if is_array else x

        return part if sharding is None else jax.tree.map(leaf, part)

    return jax.tree.map(place, out_shardings, out, is_leaf=lambda x: x is None)


def _logical_type(
    x: Any, meshless: bool, length: Callable[[Partition], Length]
) -> jax.ShapeDtypeStruct:
    """The type under which a traced function sees ``x``: a ``ShardArray`` looks unsharded."""
    aval = jax.typeof(x.padded if isinstance(x, Packed) else x)
    # A NumPy array has no mesh, and gets the ambient one: some of JAX's rules compare meshes.
    sharding = NamedSharding(jax.sharding.get_abstract_mesh(), PartitionSpec())
    if not (isinstance(x, Packed) or meshless or aval.sharding.mesh.empty):
        sharding = aval.sharding
    shape = aval.shape
    if isinstance(x, Packed):
        shape = tuple(length(p) if p else n for n, p in zip(shape, x.layout.partitions))
    return jax.ShapeDtypeStruct(shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def _without_mesh(x: jax.Array) -> jax.Array:
    aval = jax.typeof(x)
    if aval.sharding.mesh.empty or jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended):
        return x
    nowhere = NamedSharding(_NO_MESH, PartitionSpec())
    return lax.convert_element_type_p.bind(
        x, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=nowhere
    )


def _either_way(
    trace: Callable[[bool], _T], inputs: Sequence[Any], mesh: Mesh | AbstractMesh | None
) -> _T:
    """``trace(whether the inputs' types are to name no mesh)``, with a mesh set or with none.

    Much code that runs on one device fails once types name a mesh: it evaluates at compile time, or
    compares a type with one that it made. Other code needs the mesh, for a bare ``PartitionSpec``.
    So a function is traced as its caller would see it, and if that fails, the other way.
    """
    ambient = jax.sharding.get_abstract_mesh()
    plain = [jax.typeof(x).sharding for x in inputs if not isinstance(x, Packed)]
    split = any(any(sharding.spec) for sharding in plain)
    ways = [(mesh.abstract_mesh if mesh else ambient, False), (_NO_MESH, not split)]
    if mesh and ambient.empty and not split:
        ways.reverse()
    elif ways[0][0].empty and (split or all(sharding.mesh.empty for sharding in plain)):
        ways.pop()
    errors = []
    for context, meshless in ways:
        try:
            with _only_mesh(context):
                return trace(meshless)
        except Exception as error:
            errors.append(error)
    raise max(errors, key=_progress)


def _progress(error: Exception) -> list[int]:
    """How far each function on the stack had run when it raised."""
    offsets, entry = [], error.__traceback__
    while entry:
        offsets.append(entry.tb_lasti)
        entry = entry.tb_next
    return offsets


@contextlib.contextmanager
def _only_mesh(mesh: AbstractMesh) -> Iterator[None]:
    """Sets ``mesh``. An empty one hides ``jax.set_mesh`` too, or constants would be typed by it."""
    with contextlib.ExitStack() as stack:
        if mesh.empty and not jax.sharding.get_abstract_mesh().empty:
            stack.enter_context(without_mesh())
        stack.enter_context(jax.sharding.use_abstract_mesh(mesh))
        yield


def _check_unchanged(
    before: Sequence[tuple[str, Any]], after: Sequence[tuple[str, Any]], out: Any, site: Site
) -> None:
    """Raises if the function stored something in an argument, and did not return its container."""
    unchanged = {(label, id(x)) for label, x in before}
    returned: dict[int, tuple[str, ...]] = {}
    for path, x in jax.tree.leaves_with_path(out):
        returned[id(x)] = (*returned.get(id(x), ()), *map(str, path[-1:]))
    for label, x in after:
        if (label, id(x)) not in unchanged and not label.endswith(returned.get(id(x), ())):
            raise ValueError(
                f"{site} mutated its argument {label}, and under jshard.jit that update would be "
                "lost. Use jshard.nn.jit, which keeps nnx's in-place updates, or return the "
                "argument."
            )
