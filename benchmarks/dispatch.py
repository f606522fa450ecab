"""What one call costs with 300 small leaves, beside ``jax.jit`` and ``nnx.jit``."""

import functools
from typing import Any

import jax
import numpy as np
from flax import nnx

import jshard
from benchmarks import harness

LEAVES = 300
interleaved = functools.partial(harness.interleaved, rounds=200)


def main() -> None:
    harness.simulate_devices()
    mesh = harness.line_mesh(2)
    rows, everywhere = (jax.NamedSharding(mesh, spec) for spec in (jax.P("x"), jax.P()))
    data = np.ones((16, 4), np.float32)
    plain, fixed = jax.device_put(data, rows), jshard.shard(data[:15], rows)
    points = jshard.shard(data[:15], rows, jshard.Dynamic("points", 8))
    weights = jax.device_put({f"w{i}": data[0] for i in range(LEAVES)}, everywhere)

    def step(weights: Any, x: jax.Array) -> Any:
        return jax.tree.map(lambda w: w * x.mean(), weights)

    def loss(weights: Any, x: jax.Array) -> jax.Array:
        return (sum(weights.values()) * x).mean()

    for what, fn in (("a step", step), ("a loss", loss)):
        theirs, ours, also_ours = jax.jit(fn), jshard.jit(fn), jshard.jit(fn)
        times = interleaved(
            {
                "jax.jit": lambda fn=theirs: fn(weights, plain),
                "static": lambda fn=ours: fn(weights, fixed),
                "run-time": lambda fn=also_ours: fn(weights, points),
                "plain jit": lambda fn=theirs: fn(weights, fixed),
            }
        )
        for sizes in ("static", "run-time"):
            harness.report(f"{what}, {sizes} sizes", times[sizes] / times["jax.jit"], at_most=1.2)
        harness.report(f"{what}, under jax.jit", times["plain jit"] / times["jax.jit"])

    double = lambda fields: jax.tree.map(lambda x: 2 * x, fields)
    theirs, ours = jax.jit(double), jshard.jit(double)
    even, uneven = ([x + i for i in range(LEAVES)] for x in (plain, fixed))
    times = interleaved(
        {
            "jax.jit": lambda: theirs(even),
            "static": lambda: ours(uneven),
            "plain jit": lambda: theirs(uneven),
        }
    )
    harness.report("sharded leaves", times["static"] / times["jax.jit"], at_most=1.2)
    harness.report("sharded leaves, under jax.jit", times["plain jit"] / times["jax.jit"])

    def update(model: Any, x: jax.Array) -> jax.Array:
        for w in model:
            w[...] *= x.mean()
        return x.sum()

    model = nnx.List(map(nnx.Param, weights.values()))
    theirs, ours, also_ours = nnx.jit(update), jshard.nn.jit(update), jshard.nn.jit(update)
    times = interleaved(
        {
            "nnx.jit": lambda: theirs(model, plain),
            "static": lambda: ours(model, fixed),
            "run-time": lambda: also_ours(model, points),
            "plain jit": lambda: theirs(model, fixed),
        },
    )
    for sizes in ("static", "run-time"):
        harness.report(f"an nnx step, {sizes} sizes", times[sizes] / times["nnx.jit"], at_most=1.2)
    harness.report("an nnx step, under nnx.jit", times["plain jit"] / times["nnx.jit"])


if __name__ == "__main__":
    main()
