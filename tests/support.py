"""Meshes, layouts and comparisons that the tests share."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jshard

LOPSIDED = (5, 0, 9, 3)


def mesh(*shape, auto=False):
    kinds = (AxisType.Auto if auto else AxisType.Explicit,) * len(shape)
    return jax.make_mesh(shape, ("x", "y", "z")[: len(shape)], kinds)


def on(shape, *spec, auto=False):
    """``on(4, "x")`` or ``on((2, 2), "x", None, "y")``."""
    return NamedSharding(mesh(*np.atleast_1d(shape).tolist(), auto=auto), P(*spec))


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def split(x, sizes=LOPSIDED, dim=0, auto=False):
    """``x`` split along ``dim`` on a mesh of its own, with poison in the padding."""
    return poison(jshard.shard(x, on(len(sizes), *[None] * dim, "x", auto=auto), sizes))


def poison(x):
    """``x`` with NaN, or an extreme integer, in its padding."""
    padded = np.array(x.padded)
    bad = True if x.dtype == bool else np.iinfo(x.dtype).max if x.dtype.kind in "iu" else np.nan
    for dim, p in x.layout.sharded.items():
        rows = (np.arange(p.capacity) >= np.array(x.sizes(dim))[:, None]).ravel()
        padded[(slice(None),) * dim + (rows,)] = bad
    leaves, treedef = jax.tree.flatten(x)
    return treedef.unflatten([jax.device_put(padded, x.padded.sharding), *leaves[1:]])


def whole(tree):
    is_sharded = lambda x: isinstance(x, jshard.ShardArray)
    return jax.tree.map(lambda x: np.asarray(x) if is_sharded(x) else x, tree, is_leaf=is_sharded)


def assert_close(actual, expected, tol=1e-5):
    def close(path, a, e):
        name = jax.tree_util.keystr(path)
        assert (a.shape, a.dtype) == (e.shape, e.dtype), (name, a, e)
        a, e = (np.asarray(x).astype(np.complex128) for x in (a, e))
        scale = np.abs(e[np.isfinite(e)]).max(initial=1)
        np.testing.assert_allclose(a, e, rtol=tol, atol=tol * scale, err_msg=name)

    jax.tree.map_with_path(close, whole(actual), whole(expected))


def with_gradients(fn):
    """Returns ``fn``'s value, and for each output its gradient under a fixed cotangent."""

    def both(*args):
        leaves, treedef = jax.tree.flatten(args)
        smooth = [i for i, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.inexact)]

        def loss(varied):
            given = dict(enumerate(leaves)) | dict(zip(smooth, varied))
            out = fn(*treedef.unflatten(given.values()))
            floats = [y for y in jax.tree.leaves(out) if jnp.issubdtype(y.dtype, jnp.inexact)]
            return sum((jnp.sin(y.real + y.imag + 1).sum() for y in floats), 0.0), out

        return jax.grad(loss, has_aux=True)([leaves[i] for i in smooth])[::-1]

    return both


def check(fn, *args, grad=True, tol=1e-5, gathers=False, **options):
    """Compares values and gradients with one device, and returns the sharded value."""
    fn = with_gradients(fn) if grad else fn
    on_gather = "allow" if gathers else "raise"
    compiled = jshard.jit(fn, on_gather=on_gather, **options).lower(*args).compile()
    assert gathers or "all-gather" not in moved(compiled), moved(compiled)
    out = compiled(*args)
    assert_close(out, jax.jit(fn)(*jax.device_get(whole(args))), tol)
    return out[0] if grad else out


def moved(compiled):
    """The bytes that each kind of collective gives one device."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    totals = {}
    for types, kind in re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", compiled.as_text()):
        for name, dims in re.findall(r"([a-z]+\d*)\[([\d,]*)\]", types):
            bits = int(re.sub(r"\D", "", name) or 8)
            count = math.prod(int(n) for n in dims.split(",") if n)
            totals[kind] = totals.get(kind, 0) + count * bits // 8
    return totals


def traffic(fn, *args, **options):
    return moved(jshard.jit(fn, on_gather="raise", **options).lower(*args).compile())
