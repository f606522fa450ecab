"""Traces a user's function at logical shapes, and hands the program to the planner."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh

from jshard import compat
from jshard.array import ShardArray, dispatch, markers
from jshard.array.alignment import check_meshes
from jshard.array.processes import without_mesh
from jshard.array.shard_array import reject
from jshard.exchange import route
from jshard.layout import questions, symbols
from jshard.layout.questions import Ledger
from jshard.plan.policies import Policies
from jshard.source import Site
from jshard.transform import derivative, eager, failures, guard, rewrite, static
from jshard.transform.program import Program, logical_type

_NO_MESH = AbstractMesh((), ())


@dataclasses.dataclass(frozen=True)
class _Traced(Program):
    """A user's program, or a derivative of one, with the answers that its Python code was given.

    It is rewritten only as it runs, so that derivatives are taken of what the user wrote.
    """

    ledger: Ledger = dataclasses.field(default_factory=Ledger)

    def trace(self, fn: Callable[..., Any], *types: Any) -> core.ClosedJaxpr:
        symbolic = any(symbols.is_symbolic(n) for x in self.jaxpr.in_avals for n in x.shape)
        with questions.recording(self.ledger if symbolic else None):
            return super().trace(fn, *types)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        named = [*inputs, *(found for x in inputs for _, found in route.owners("", x))]
        most = guard.most_rows(named)

        def rewritten(jaxpr: core.ClosedJaxpr) -> core.ClosedJaxpr:
            jaxpr = rewrite.without_refs(jaxpr)
            return rewrite.with_exact_lengths(jaxpr, most, self.ledger) if most else jaxpr

        def stage(fn: Callable[..., Any], *types: Any) -> core.ClosedJaxpr:
            with questions.recording(self.ledger if most else None):
                jaxpr = jax.make_jaxpr(fn)(*types)
            return rewritten(jaxpr)

        program = dataclasses.replace(self, jaxpr=rewritten(self.jaxpr), stage=stage)
        outputs = Program.run(program, inputs)
        guard.check_answers(self.ledger.unchecked(self.guarded), named, self.mesh)
        return outputs


def labelled_leaves(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[tuple[str, Any]]:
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
    fn: Callable[..., Any],
    options: Policies,
    guarded: bool,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    ledger: Ledger | None = None,
    finish: Callable[[Any], Any] = lambda out: out,
) -> Any:
    """``finish(fn(*args, **kwargs))`` through the transform.

    Leaves that are not traced are static; those of the result come back `static.hidden`. ``ledger``
    gets what ``fn`` asks about run-time lengths.
    """
    site, ledger = Site.here(getattr(fn, "__name__", "jshard.jit")), ledger or Ledger()
    labels, leaves = zip(*labelled) if (labelled := labelled_leaves(fn, args, kwargs)) else ((), ())
    treedef = jax.tree.structure((args, kwargs), dispatch.is_sharded)
    traced = [i for i, x in enumerate(leaves) if isinstance(x, ShardArray | jax.core.Tracer)]
    layouts = [(labels[i], leaves[i].layout) for i in traced if isinstance(leaves[i], ShardArray)]
    check_meshes(layouts, site)
    mesh = _best_mesh([layout.mesh for _, layout in layouts])
    leaves = tuple(eager.retyped(_on_devices(x), mesh) for x in leaves)
    structures: list[jax.tree_util.PyTreeDef] = []

    def logical(*tracers: jax.Array) -> list[jax.Array]:
        given = list((dict(enumerate(leaves)) | dict(zip(traced, tracers))).values())
        args, kwargs = jax.tree.unflatten(treedef, given)
        out = fn(*args, **kwargs)
        for x in filter(dispatch.is_sharded, jax.tree.leaves(out, dispatch.is_sharded)):
            reject(x)
        _check_unchanged(list(zip(labels, given)), labelled_leaves(fn, args, kwargs), out, site)
        results, structure = jax.tree.flatten(static.hidden(finish(out)))
        structures.append(structure)
        return results

    inputs = [leaves[i] for i in traced]
    partitions = [p for _, layout in layouts for p in layout.sharded.values()]
    asking = questions.recording(ledger if any(p.name for p in partitions) else None)
    with dispatch.inside_program(True), asking, failures.restating(partitions):
        jaxpr = _logical_jaxpr(logical, inputs, mesh)
    mesh = mesh or _best_mesh(list(_stated_meshes(jaxpr)))
    if mesh is None:
        outputs = core.jaxpr_as_fun(jaxpr)(*inputs)
    else:
        jaxpr, closed_over = compat.hoist_tracers(jaxpr)
        named = ["a closed-over array"] * len(closed_over) + [labels[i] for i in traced]
        given = [path for path, _ in jax.tree.leaves_with_path((args, kwargs), dispatch.is_sharded)]
        results = jax.tree.leaves_with_path(structures[-1].unflatten(range(len(jaxpr.out_avals))))
        paths = [()] * len(closed_over) + [given[i] for i in traced], [path for path, _ in results]
        program = _Traced(jaxpr, mesh, options, site, named, None, guarded, paths, ledger=ledger)
        outputs = derivative.call(program, closed_over + inputs)
    return static.hidden(jax.tree.unflatten(structures[-1], outputs))


def _on_devices(x: Any) -> Any:
    """``x``, in its devices' memory if it is a ``ShardArray`` that is in the host's."""
    if not (isinstance(x, ShardArray) and isinstance(x.layout.mesh, Mesh)):
        return x
    aval = jax.typeof(x.padded)
    if aval.memory_space == jax.memory.Space.Host:
        return jax.device_put(x, jax.memory.Space.Device)
    if not aval.sharding.mesh.empty:
        return x
    # `jax.device_get` took it off its mesh.
    padded = jax.device_put(x.padded, x.layout.stored_sharding)
    return ShardArray(padded, x.layout, x._seal, x._route)


def _logical_jaxpr(
    fn: Callable[..., Any], inputs: Sequence[Any], mesh: Mesh | AbstractMesh | None
) -> core.ClosedJaxpr:
    """The jaxpr of ``fn`` at the logical shapes of ``inputs``.

    Much code that runs on one device fails once types name a mesh: it evaluates at compile time, or
    compares a type with one that it made. Other code needs the mesh, for a bare ``PartitionSpec``.
    So ``fn`` is traced as its caller would see it, and if that fails, the other way.
    """
    ambient = jax.sharding.get_abstract_mesh()
    plain = [jax.typeof(x).sharding for x in inputs if not isinstance(x, ShardArray)]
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
                types = [logical_type(x, meshless) for x in inputs]
                return jax.make_jaxpr(fn)(*types)
        except Exception as error:
            errors.append(error)
    raise failures.furthest(errors)


@contextlib.contextmanager
def _only_mesh(mesh: AbstractMesh) -> Iterator[None]:
    """Sets ``mesh``. An empty one hides ``jax.set_mesh`` too, or constants would be typed by it."""
    with contextlib.ExitStack() as stack:
        if mesh.empty and not jax.sharding.get_abstract_mesh().empty:
            stack.enter_context(without_mesh())
        stack.enter_context(jax.sharding.use_abstract_mesh(mesh))
        yield


def _best_mesh(meshes: Sequence[Mesh | AbstractMesh]) -> Mesh | AbstractMesh | None:
    return max(meshes, key=lambda mesh: isinstance(mesh, Mesh), default=None)


def _stated_meshes(jaxpr: core.ClosedJaxpr) -> Iterator[Mesh | AbstractMesh]:
    """The meshes of the `shard` calls in a function that was given no ``ShardArray``."""
    ambient = jax.sharding.get_abstract_mesh()
    for eqn in compat.equations(jaxpr):
        wish = eqn.params["wish"] if eqn.primitive is markers.state_p else None
        if isinstance(wish, tuple) and not (mesh := getattr(wish[0], "mesh", ambient)).empty:
            yield mesh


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
