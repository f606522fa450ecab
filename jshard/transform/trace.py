"""Traces a user's function at logical shapes."""

from __future__ import annotations

import contextlib
import inspect
import pathlib
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh

from jshard import compat
from jshard.array import ShardArray, dispatch, markers
from jshard.array.alignment import check_meshes
from jshard.array.shard_array import reject
from jshard.errors import RunTimeSizeError, ShardAlignmentError
from jshard.layout import symbols
from jshard.plan.policies import Policies
from jshard.source import Site, is_library
from jshard.transform import derivative, eager
from jshard.transform.program import Program, logical_type

_KERNELS = pathlib.Path(__file__).parents[1] / "ops"
_SHAPE_ERRORS = (ValueError, NotImplementedError)


def labelled_leaves(fn: Callable[..., Any], args: Any, kwargs: Any) -> list[tuple[str, Any]]:
    """Each leaf of the arguments, with its parameter's name and its path from there."""
    names: list[str] = []
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(fn).parameters.values()
        names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
    leaves = []
    for (side, entry, *path), leaf in jax.tree.leaves_with_path(
        (args, kwargs), dispatch.is_sharded
    ):
        if side.idx == 0 and entry.idx >= len(names):
            name = f"argument {entry.idx - len(names)}"
        else:
            name = f"`{entry.key if side.idx else names[entry.idx]}`"
        leaves.append((name + jax.tree_util.keystr(tuple(path)), leaf))
    return leaves


def run_traced(
    fn: Callable[..., Any], options: Policies, guarded: bool, args: Any, kwargs: Any
) -> Any:
    """``fn(*args, **kwargs)`` through the transform. Leaves that are not traced are static."""
    site = Site.here(getattr(fn, "__name__", "jshard.jit"))
    labels, leaves = zip(*labelled) if (labelled := labelled_leaves(fn, args, kwargs)) else ((), ())
    treedef = jax.tree.structure((args, kwargs), dispatch.is_sharded)
    traced = [i for i, x in enumerate(leaves) if isinstance(x, ShardArray | jax.core.Tracer)]
    layouts = [(labels[i], leaves[i].layout) for i in traced if isinstance(leaves[i], ShardArray)]
    check_meshes(layouts, site)
    mesh = _best_mesh([layout.mesh for _, layout in layouts])
    leaves = tuple(eager.retyped(x, mesh) for x in leaves)

    def logical(*tracers: Any) -> Any:
        given = list((dict(enumerate(leaves)) | dict(zip(traced, tracers))).values())
        args, kwargs = jax.tree.unflatten(treedef, given)
        out = fn(*args, **kwargs)
        for x in filter(dispatch.is_sharded, jax.tree.leaves(out, dispatch.is_sharded)):
            reject(x)
        _check_unchanged(list(zip(labels, given)), labelled_leaves(fn, args, kwargs), out)
        return out

    ambient = mesh.abstract_mesh if mesh else jax.sharding.get_abstract_mesh()
    names = {p.name for _, layout in layouts for p in layout.sharded.values() if p.name}
    inputs = [leaves[i] for i in traced]
    fixed = {p.length for _, layout in layouts for p in layout.sharded.values() if not p.name}
    with dispatch.inside_program(True), _explaining_symbolic_errors(names, fixed):
        jaxpr, out_types = _logical_jaxpr(logical, inputs, ambient)
    mesh = mesh or _best_mesh(list(_stated_meshes(jaxpr, ambient)))
    if mesh is None:
        outputs = core.jaxpr_as_fun(jaxpr)(*inputs)
    else:
        jaxpr, closed_over = compat.hoist_tracers(jaxpr)
        named = ["a closed-over array"] * len(closed_over) + [labels[i] for i in traced]
        program = Program(jaxpr, mesh, options, site, named, guarded=guarded)
        outputs = derivative.call(program, closed_over + inputs)
    return jax.tree.unflatten(jax.tree.structure(out_types), outputs)


def _logical_jaxpr(fn: Callable[..., Any], inputs: Sequence[Any], mesh: AbstractMesh) -> Any:
    """The jaxpr of ``fn`` and the tree of its output types, traced under ``mesh`` if it can be."""
    try:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.make_jaxpr(fn, return_shape=True)(*map(logical_type, inputs))
    except Exception as error:
        # JAX's `dynamic_update_slice` refuses a closed-over constant, whose type has no mesh,
        # beside an array whose type has one. Unless a plain input is sharded, no type needs one.
        plain = [jax.typeof(x).sharding.spec for x in inputs if not isinstance(x, ShardArray)]
        if type(error).__name__ != "ShardingTypeError" or any(map(any, plain)):
            raise
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        return jax.make_jaxpr(fn, return_shape=True)(*(logical_type(x, True) for x in inputs))


def _best_mesh(meshes: Sequence[Mesh | AbstractMesh]) -> Mesh | AbstractMesh | None:
    return max(meshes, key=lambda mesh: isinstance(mesh, Mesh), default=None)


def _stated_meshes(jaxpr: Any, ambient: AbstractMesh) -> Iterator[Mesh | AbstractMesh]:
    """The meshes of the `shard` calls in a function that was given no ``ShardArray``."""
    for eqn in compat.open_jaxpr(jaxpr)[0].eqns:
        wish = eqn.params["wish"] if eqn.primitive is markers.state_p else None
        if isinstance(wish, tuple) and not (mesh := getattr(wish[0], "mesh", ambient)).empty:
            yield mesh
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _stated_meshes(inner, ambient)


def _check_unchanged(
    before: Sequence[tuple[str, Any]], after: Sequence[tuple[str, Any]], out: Any
) -> None:
    """Raises if the function stored something in an argument, and did not return its container."""
    unchanged = {(label, id(x)) for label, x in before}
    returned: dict[int, tuple[str, ...]] = {}
    for path, x in jax.tree.leaves_with_path(out):
        returned[id(x)] = (*returned.get(id(x), ()), *map(str, path[-1:]))
    for label, x in after:
        if (label, id(x)) not in unchanged and not label.endswith(returned.get(id(x), ())):
            raise ValueError(
                f"The function mutated its argument {label}, and under jshard.jit that update "
                "would be lost. Use jshard.nn.jit, which keeps nnx's in-place updates, or return "
                "the argument."
            )


@contextlib.contextmanager
def _explaining_symbolic_errors(names: set[str], fixed: set[int]) -> Iterator[None]:
    """Restates JAX's and Python's errors about symbolic lengths in terms of partitions.

    ``fixed`` are the lengths of the partitions with static sizes.
    """
    try:
        yield
    except (RunTimeSizeError, ShardAlignmentError):
        raise
    except Exception as error:
        text = str(error)
        if "__jax_array__" in text:
            raise TypeError(
                "A function under jshard.jit closes over a ShardArray. Pass it as an argument."
            ) from error
        mentioned = [name for name in symbols.names_in(text) if name in names]
        needs_number = "_DimExpr" in text or isinstance(error, core.InconclusiveDimensionOperation)
        origin = pathlib.Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        if origin.is_relative_to(_KERNELS) and isinstance(error, ValueError):
            raise
        in_jax = is_library(str(origin))
        numbers = map(int, re.findall(r"\b\d+\b", text))
        static = fixed.intersection(numbers) and "shape" in text
        needs_number |= (
            in_jax and len(mentioned) == 1 and not static and isinstance(error, _SHAPE_ERRORS)
        )
        if names and (needs_number or "dim_as_value" in text or "symbolic" in text.lower()):
            raise RunTimeSizeError(
                f"The function needs, while tracing, the length of the partition "
                f"{' or '.join(map(repr, mentioned or sorted(names)))}, which is run-time data. "
                "Use `x.shape[dim]` in array arithmetic, as in `jnp.sqrt(x.shape[0])`, or shard "
                f"with static sizes in place of jshard.Dynamic. ({text.splitlines()[0]})"
            ) from error
        if len(mentioned) > 1 and isinstance(error, TypeError | ValueError):
            raise ShardAlignmentError(
                f"One dim has the run-time sizes of {mentioned[0]!r} in one operand and of "
                f"{mentioned[1]!r} in another: {text} Give dims that go together the same "
                "jshard.Dynamic name."
            ) from error
        if in_jax and mentioned and isinstance(error, TypeError | ValueError):
            raise (ShardAlignmentError if static else RunTimeSizeError)(
                f"{text} Here {symbols.symbol(mentioned[0])} is the run-time length of the "
                f"partition {mentioned[0]!r}, which matches no fixed length. Shard every array "
                "that has that dim with the same jshard.Dynamic."
            ) from error
        raise
