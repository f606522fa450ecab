"""Tracing and compiling the gradients of deep nets of equal layers, beside `jax.jit`.

jshard splits 8 ways, and the peer has one device.
"""

import functools
import time

import jax
import numpy as np
from flax import linen as nn

import jshard
from benchmarks import harness

DEPTH = 24


def mlp(x):
    return x + nn.Dense(32)(nn.gelu(nn.Dense(128)(nn.LayerNorm()(x))))


def resnet(x):
    return nn.relu(x + nn.GroupNorm(4)(nn.Conv(32, (3, 3))(x)))


def transformer(x):
    return mlp(x + nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x)))


class Net(nn.Module):
    layer: object

    @nn.compact
    def __call__(self, x):
        return functools.reduce(lambda x, _: self.layer(x), range(DEPTH), x)


def measure(layer, shape):
    net, plain = Net(layer), jax.ShapeDtypeStruct(shape, np.float32)
    weights = jax.eval_shape(net.init, jax.random.key(0), plain)
    split = jshard.shard(plain, jax.NamedSharding(harness.line_mesh(8), jax.P(None, "x")))

    def build(jit, x):
        jax.clear_caches()
        jit(jax.grad(lambda w, x: (net.apply(w, x) ** 2).mean())).lower(weights, x).compile()

    calls = {"jshard": lambda: build(jshard.jit, split), "plain": lambda: build(jax.jit, plain)}
    times = harness.interleaved(calls, rounds=3, clock=time.process_time)
    what = f"{layer.__name__}: {times['jshard']:.1f} s against {times['plain']:.1f} s"
    harness.report(what, times["jshard"] / times["plain"], at_most=2)


def main() -> None:
    harness.simulate_devices()
    measure(mlp, (1, 5003, 32))
    measure(resnet, (1, 181, 90, 32))
    measure(transformer, (1, 2003, 32))


if __name__ == "__main__":
    main()
