"""Tracing and compiling the gradient of a 40-layer convolutional net, beside `jax.jit`."""

import functools
from typing import Any

import jax
import numpy as np

import jshard
from benchmarks import harness


def loss(layers: Any, x: jax.Array) -> jax.Array:
    for w, b in layers:
        dims = ("NHWC", "HWIO", "NHWC")
        x = jax.nn.gelu(jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, dims) + b)
    return (x**2).mean()


def main() -> None:
    harness.simulate_devices()
    rows = jax.NamedSharding(harness.line_mesh(8), jax.P(None, "x"))
    typed = functools.partial(jax.ShapeDtypeStruct, dtype=np.float32)
    layers = [(typed((3, 3, 16, 16)), typed((16,)))] * 40
    uneven, even = (
        jshard.shard(typed((1, 721, 64, 16)), rows),
        typed((1, 728, 64, 16), sharding=rows),
    )

    def build(jit: Any, x: Any) -> None:
        jax.clear_caches()
        jit(jax.grad(loss)).lower(layers, x).compile()

    calls = {"jshard": lambda: build(jshard.jit, uneven), "plain": lambda: build(jax.jit, even)}
    times = harness.interleaved(calls, rounds=3)
    print(f"jshard {times['jshard']:.1f} s, jax.jit {times['plain']:.1f} s")
    harness.report("tracing and compiling", times["jshard"] / times["plain"], at_most=1.5)


if __name__ == "__main__":
    main()
