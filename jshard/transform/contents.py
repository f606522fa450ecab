"""Searches a jaxpr, and those inside it, for sharded constants and for jshard's primitives.

A jitted function needs planning even if its arguments are plain, when it closes over a
``ShardArray`` or calls `jshard.shard`:

>>> from jshard.transform import contents
>>> x = jshard.shard(np.ones(17), rows)
>>> len(contents.of(jax.make_jaxpr(lambda w: w * x)(1.0)).closed_over)
1
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jax import lax
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh

from jshard import compat
from jshard.array import ShardArray, markers
from jshard.array.markers import check_p
from jshard.plan.policies import Policies


class Contents(NamedTuple):
    """What makes a jaxpr one for the planner, whatever its arguments are.

    Attributes:
      closed_over: the ``ShardArray``s among its constants.
      meshes: those that its calls of `shard` name, with ``None`` for the ambient one.
      policies: those of the functions under `jshard.jit` that it calls.
      has_effects: whether it prints, calls the host or writes to a ref.
      splits: the lengths of the pieces of each ``lax.split``, and whether it is in a backward pass.
    """

    closed_over: tuple[ShardArray, ...]
    meshes: tuple[Mesh | AbstractMesh | None, ...]
    policies: frozenset[Policies]
    has_effects: bool
    splits: frozenset[tuple[tuple[int, ...], bool]]


_known: weakref.WeakKeyDictionary[Any, Contents] = weakref.WeakKeyDictionary()


def of(jaxpr: core.ClosedJaxpr | core.Jaxpr) -> Contents:
    """The contents of a jaxpr, closed or not."""
    if (known := _known.get(jaxpr)) is not None:
        return known
    inner, _, consts = compat.open_jaxpr(jaxpr)
    closed_over, meshes, policies = [x for x in consts if isinstance(x, ShardArray)], [], set()
    has_effects, splits = False, set()
    for eqn in inner.eqns:
        if eqn.primitive is markers.state_p and isinstance(eqn.params["target"], tuple):
            meshes.append(getattr(eqn.params["target"][0], "mesh", None))
        elif eqn.primitive is check_p and "policies" in eqn.params:
            policies.add(eqn.params["policies"])
        elif eqn.primitive is lax.split_p:
            splits.add((tuple(eqn.params["sizes"]), _is_backward(eqn)))
        parts = inside(eqn.params)
        has_effects |= bool(eqn.effects) and not parts and eqn.primitive is not check_p
        for part in parts:
            has_effects |= part.has_effects
            closed_over += part.closed_over
            meshes += part.meshes
            policies |= part.policies
            splits |= {(sizes, back or _is_backward(eqn)) for sizes, back in part.splits}
    once = tuple({id(x): x for x in closed_over}.values())
    _known[jaxpr] = Contents(
        once, tuple(dict.fromkeys(meshes)), frozenset(policies), has_effects, frozenset(splits)
    )
    return _known[jaxpr]


def _is_backward(eqn: core.JaxprEqn) -> bool:
    return "transpose" in compat.transforms(eqn.source_info.name_stack)


def inside(params: Mapping[str, Any]) -> list[Contents]:
    """The contents of each jaxpr among a primitive's params."""
    return list(map(of, _jaxprs(tuple(params.values()))))


def _jaxprs(params: tuple[Any, ...]) -> Iterator[Any]:
    """Unlike JAX's own search, this one keeps each jaxpr with its constants."""
    for param in params:
        if isinstance(param, tuple):
            yield from _jaxprs(param)
        elif isinstance(param, core.ClosedJaxpr | core.Jaxpr):
            yield param
