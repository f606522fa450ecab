"""Meshes, layouts and comparisons that the tests share."""

import contextlib

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jshard
from jshard.report import hlo
from jshard.testing import compare, poison
from jshard.testing.compare import on_host as whole
from jshard.testing.compare import with_gradients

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


def assert_close(actual, expected, tol=1e-5):
    compare.assert_close(actual, expected, tol)


def check(fn, *args, grad=True, tol=1e-5, gathers=False, **options):
    """Compares values and gradients with one device, and returns the sharded value."""
    fn = with_gradients(fn) if grad else fn
    on_gather = "allow" if gathers else "raise"
    compiled = jshard.jit(fn, on_gather=on_gather, **options).lower(*args).compile()
    assert gathers or "all-gather" not in moved(compiled), moved(compiled)
    out = compiled(*args)
    reference = jax.jit(fn)
    # A gradient that is zero but for rounding, as a key bias's is, is held to that rounding.
    again = lambda seed: reference(*compare.nudged(compare.on_host(args), seed))
    compare.assert_close(out, reference(*whole(args)), tol, again=again)
    return out[0] if grad else out


def moved(compiled):
    """The bytes that each kind of collective gives one device, over all turns of any loop."""
    totals = {}
    for c in hlo.collectives(compiled.as_text()):
        totals[c.kind] = totals.get(c.kind, 0) + c.nbytes * c.runs
    return totals


def traffic(fn, *args, **options):
    return moved(jshard.jit(fn, on_gather="raise", **options).lower(*args).compile())


@contextlib.contextmanager
def compilations():
    """Gives a list that gains an entry for each program compiled inside the block."""
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def shares(sharded, one_device, devices=8):
    """The shares of memory and of arithmetic that a device takes, by the compiler's figures."""

    def cost(compiled):
        held, work = compiled.memory_analysis(), compiled.cost_analysis()
        memory = held.argument_size_in_bytes + held.output_size_in_bytes + held.temp_size_in_bytes
        return np.array([memory, work["flops"] + work.get("transcendentals", 0)])

    return devices * cost(sharded) / cost(one_device)
