"""Samples of calls, loops, branches, and of the primitives that state a layout."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import hijax, xla_metadata
from jax.sharding import PartitionSpec

from jshard import compat
from jshard.array.relayout import align, reshard, unshard
from jshard.array.validate import validate_aligned_sharding
from jshard.transform.stencil import map_shards
from jshard.validation.sample import BOOL, FLOAT, VARIANT, Sample, integers, primitives


def _centered(x: jax.Array) -> jax.Array:
    """A body that would be wrong on each shard alone."""
    return x - x.sum(0, keepdims=True) / 4


def _through(op: str) -> Sample:
    """For a call primitive that JAX uses only inside."""

    def call(x: jax.Array) -> Any:
        return compat.bind_call(primitives()[op], jax.make_jaxpr(_centered)(x), x)

    return Sample(op, call, "rows", grad=False)


# Their derivatives are not those of their bodies, so a rule that drops them is found out.
_with_jvp = jax.custom_jvp(_centered)
_with_jvp.defjvps(lambda tangent, _, x: tangent * x)
_with_vjp = jax.custom_vjp(_centered)
_with_vjp.defvjp(lambda x: (_centered(x), x), lambda x, cotangent: (cotangent * x,))
_with_vmap = jax.custom_batching.custom_vmap(_centered)
_with_vmap.def_vmap(lambda _, batched, x: (jax.vmap(_centered)(x), batched[0]))


class _HighLevel(getattr(hijax, compat.HIGH_LEVEL_BASE)):  # type: ignore[misc]
    def __init__(self, aval: Any) -> None:
        self.in_avals, self.out_aval, self.params = (aval,), aval, dict[str, Any]()
        super().__init__()

    def expand(self, x: jax.Array) -> jax.Array:
        return _centered(x)


def _solve(diagonal: jax.Array) -> jax.Array:
    scale = diagonal**2 + 1
    solve = lambda _, b: b / scale
    return lax.custom_linear_solve(lambda x: x * scale, diagonal, solve, symmetric=True)


def _scan(carry: jax.Array, xs: jax.Array) -> Any:
    return lax.scan(lambda c, x: (_centered(c) + x, c * x), carry, xs)


def _while(x: jax.Array) -> jax.Array:
    return lax.while_loop(lambda x: abs(x).sum() > 1, lambda x: x / 2, x)


def _on_mesh(fn: Any) -> Any:
    """``fn`` with a spec that splits nothing, where there is a mesh."""

    def state(x: jax.Array) -> jax.Array:
        axes = jax.sharding.get_abstract_mesh().axis_names
        return fn(x, PartitionSpec()) if axes else x

    return state


def _by_hand(x: jax.Array) -> Any:
    """Collectives over the last mesh axis, whose results do not depend on how long that is."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return [x, x]
    axis, count = mesh.shape_tuple[-1]

    def body(x: jax.Array) -> jax.Array:
        first = lax.ppermute(x * (lax.axis_index(axis) == 0), axis, [(0, count - 1)])
        copies = lax.all_to_all(lax.all_gather(first, axis, axis=1), axis, 1, 1, tiled=True)
        total = lax.psum_scatter(copies, axis, scatter_dimension=1)
        return lax.pmin(lax.pmax(lax.psum(total, axis), axis), axis) / count

    specs: dict[str, Any] = {
        "mesh": mesh,
        "in_specs": PartitionSpec(),
        "out_specs": PartitionSpec(),
    }
    return [jax.shard_map(body, check_vma=check, **specs)(x) for check in (False, True)]


def _checked(a: jax.Array, b: jax.Array) -> Any:
    validate_aligned_sharding(a, b)
    return a, b


SAMPLES = [
    Sample("jit", jax.jit(lambda x: -x)),
    Sample("jit", jax.jit(_centered), label="reducing", effort=VARIANT),
    *map(_through, ["call", "closed_call", "eval_jaxpr"]),
    Sample(
        "xla_metadata_call",
        lambda x: xla_metadata.xla_metadata_call(_centered, tag="x")(x),  # type: ignore[attr-defined]
        "rows",
        grad=False,
    ),
    Sample("composite", lax.composite(_centered, "jshard.centered"), "rows", grad=False),
    Sample("call_hi_primitive", lambda x: _HighLevel(jax.typeof(x))(x), "rows", grad=False),
    Sample("custom_jvp_call", _with_jvp, "rows"),
    Sample("custom_vjp_call", _with_vjp, "rows"),
    Sample("custom_vmap_call", _with_vmap, "rows", grad=False),
    Sample("custom_linear_solve", _solve, "rows"),
    Sample("remat2", jax.checkpoint(lambda x: jnp.sin(_centered(x))), "rows"),
    Sample("cond", lambda p, x: lax.cond(p, _centered, jnp.negative, x), ", rows", [BOOL, FLOAT]),
    Sample(
        "cond",
        lambda i, *xs: lax.switch(i, [lambda a, b: a, lambda a, b: b, lax.mul], *xs),
        ", rows, rows",
        [integers(0, 3), FLOAT, FLOAT],
        effort=VARIANT,
    ),
    Sample("scan", _scan, "rows, scanned rows"),
    Sample("scan", _scan, "rows, scanned rows", label="along", focus="scanned", effort=VARIANT),
    Sample(
        "scan",
        lambda w, x: lax.map(lambda row: jnp.sin(row * w), x),
        ", scanned",
        label="map",
        focus="scanned",
        effort=VARIANT,
    ),
    Sample(
        "shard_map all_gather all_to_all axis_index pmax pmin ppermute psum "
        "psum_invariant pvary reduce_scatter",
        _by_hand,
        "rows 4",
        gathers=True,
        grad=False,
        auto=True,
        static="*",
        effort=VARIANT,
    ),
    Sample("while", _while, "rows", grad=False),
    Sample("while", jax.vmap(_while), label="batched", grad=False, effort=VARIANT),
    Sample("optimization_barrier", lambda *xs: lax.optimization_barrier(xs), "rows, columns"),
    Sample("device_put", jax.device_put, "rows"),
    Sample("sharding_constraint", _on_mesh(lax.with_sharding_constraint), "rows", auto=True),
    Sample("reshard", _on_mesh(jax.sharding.reshard), "rows", auto=False),
    Sample("jshard_state jshard_follow", reshard, label="reshard"),
    Sample(
        "jshard_state",
        align,
        "rows, rows",
        label="align",
        lenient=True,
        gathers=True,
        effort=VARIANT,
    ),
    Sample(
        "jshard_state",
        unshard,
        "unsharded",
        label="unshard",
        gathers=True,
        static="*",
        effort=VARIANT,
    ),
    Sample("jshard_check", _checked, "rows, rows"),
    Sample(
        "jshard_map_shards",
        lambda x: map_shards(lambda _, u: u[2:] * u[:-2], x, halo={0: 1}, boundary="edge"),
        "rows columns",
        effort=VARIANT,
        static="*",
    ),
]
