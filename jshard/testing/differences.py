"""How far a program may differ from its run on one device, and where it first differs by more."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jshard import compat, transform
from jshard.array import dispatch
from jshard.source import Site
from jshard.testing import compare
from jshard.transform import static_sizes
from jshard.transform.inspection import each_value


def tolerances(jaxpr: core.ClosedJaxpr) -> list[float]:
    """The relative tolerance of each result: that of the narrowest floats that lead to it."""
    widths: dict[int, int] = {}

    def width(x: Any) -> int:
        is_float = jnp.issubdtype(dtype := getattr(x.aval, "dtype", bool), np.inexact)
        return widths.get(id(x), jnp.finfo(dtype).dtype.itemsize if is_float else 8)

    def own_width(eqn: core.JaxprEqn) -> int:
        # By default, the matrix units of GPUs and TPUs round float32 to about 16 bits.
        rounds = eqn.params.get("precision", "") is None and jax.default_backend() != "cpu"
        return min(2 if rounds else 8, *map(width, [*eqn.invars, *eqn.outvars]), 8)

    for eqn in jaxpr.eqns:
        inside = (e for inner in core.jaxprs_in_params(eqn.params) for e in compat.equations(inner))
        widths |= dict.fromkeys(map(id, eqn.outvars), min(map(own_width, [eqn, *inside])))
    return [compare.TOLERANCES[width(y)] for y in compat.open_jaxpr(jaxpr)[0].outvars]


def first(
    fn: Callable[..., Any],
    sharded: Sequence[Any],
    whole: Sequence[Any],
    rtol: float | None,
    atol: float | None,
) -> Site | None:
    """The first operation of ``fn`` whose result on ``sharded`` differs from that on ``whole``."""
    sites: list[Site] = []

    def values(*args: Any) -> list[jax.Array]:
        seen = each_value(jax.make_jaxpr(fn)(*args), jax.tree.leaves(args), lambda y: y)
        seen = [(site, y) for site, y in seen if y.dtype != jax.float0]
        sites[:] = (site for site, _ in seen)
        return [y for _, y in seen]

    ours = transform.jit(values, on_gather="allow", on_misaligned="reshard")
    # Every value is stored here, which only static sizes allow.
    found = compare.on_host(ours(*jax.tree.map(static_sizes.fixed, sharded)))
    with dispatch.inside_program(True):
        expected = compare.on_host(jax.jit(values)(*whole))
    for site, a, b in zip(sites, found, expected):
        if isinstance(b, np.ndarray) and not compare.is_close(a, b, rtol, atol):
            return site
    return None
