"""Identity primitives that state a layout inside a traced program.

Layouts are not known while tracing. So `jshard.reshard` and its family only leave an equation,
whose rule gives the value its layout when the program is planned:

>>> jaxpr = jax.make_jaxpr(lambda x: jshard.reshard(x, rows, (5, 0, 9, 3)))(np.ones(17))
>>> "jshard_state" in str(jaxpr)
True
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jshard.array import blocks, dispatch
from jshard.layout import Dynamic
from jshard.layout.partition import checked_sizes
from jshard.layout.request import ShardingLike, Sizes
from jshard.source import running_statement

# state(x): x in the layout that the params ask for. With a second operand: in that one's layout.
state_p = core.Primitive("jshard_state")
# follow(t, new, old): the tangent of a `state` that took `old` to `new`. Only the layouts of `new`
# and `old` matter. They are operands because layouts are unknown until the program is planned.
follow_p = core.Primitive("jshard_follow")
# route(indices, into): the indices, with a route to a dim of `into`, which counts from the end.
route_p = core.Primitive("jshard_route")


def state(x: Any, sharding: ShardingLike | None, sizes: Sizes) -> jax.Array:
    """``x``, to be split as `jshard.reshard` would split it."""
    if blocks.memory_kind(sharding):
        raise ValueError(
            f"{running_statement()} asks for {blocks.memory_kind(sharding)} memory inside "
            "jshard.jit, whose results are in the devices' own. Pass the result to jshard.reshard."
        )

    dispatch.hook_into_jax()
    if not dispatch.inside_program.value:
        dispatch.require_hooks()

    def frozen(dim_sizes: Any) -> Any:
        return dim_sizes if isinstance(dim_sizes, Dynamic | None) else checked_sizes(dim_sizes)

    by_dim = isinstance(sizes, Mapping)
    items = tuple((d, frozen(s)) for d, s in sizes.items()) if isinstance(sizes, Mapping) else ()
    target = (sharding, items if by_dim else frozen(sizes), by_dim)
    return state_p.bind(x, target=target, ranks=(jax.numpy.ndim(x),))


def whole(x: Any) -> jax.Array:
    """``x``, to be whole on every device."""
    return state_p.bind(x, target="whole", ranks=(jax.numpy.ndim(x),))


def like(x: Any, other: Any) -> jax.Array:
    """``x``, to be split like ``other``."""
    return state_p.bind(x, other, target="like", ranks=(jax.numpy.ndim(x), jax.numpy.ndim(other)))


def gradient_of(gradient: jax.Array, x: jax.Array) -> jax.Array:
    """``gradient``, to be split like ``x``."""
    return follow_p.bind(gradient, x, x, rank=x.ndim)


def _state_jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    out = state_p.bind(*primals, **params)
    if type(tangents[0]) is ad.Zero:
        return out, tangents[0]
    return out, follow_p.bind(tangents[0], out, primals[0], rank=params["ranks"][0])


def _follow_jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    out = follow_p.bind(*primals, **params)
    if type(tangents[0]) is ad.Zero:
        return out, tangents[0]
    return out, follow_p.bind(tangents[0], *primals[1:], **params)


def _follow_transpose(ct: Any, _: Any, new: Any, old: Any, **params: Any) -> list[Any]:
    return [None if type(ct) is ad.Zero else follow_p.bind(ct, old, new, **params), None, None]


def _route_jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    return route_p.bind(*primals, **params), tangents[0]


def _register(primitive: core.Primitive) -> None:
    def batch(args: Any, dims: Any, **params: Any) -> tuple[Any, int | None]:
        moved = (x if d is None else jax.numpy.moveaxis(x, d, 0) for x, d in zip(args, dims))
        return primitive.bind(*moved, **params), None if dims[0] is None else 0

    def impl(*args: Any, **params: Any) -> jax.Array:
        # A plain array becomes a sharded one only in a program that has been planned.
        with jax.disable_jit(False):
            return compiled(tuple(params.items()), *args)

    compiled = jax.jit(
        lambda params, *args: primitive.bind(*args, **dict(params)), static_argnums=0
    )
    primitive.def_impl(impl if primitive is state_p else lambda x, *others, **params: x)
    primitive.def_abstract_eval(lambda x, *others, **params: x)
    mlir.register_lowering(primitive, lambda ctx, x, *others, **params: [x])
    batching.primitive_batchers[primitive] = batch


_register(state_p)
_register(follow_p)
_register(route_p)
ad.primitive_jvps[route_p] = _route_jvp
ad.primitive_jvps[state_p] = _state_jvp
ad.primitive_jvps[follow_p] = _follow_jvp
ad.primitive_transposes[follow_p] = _follow_transpose
