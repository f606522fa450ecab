"""Stock code that pairs all rows with all rows, beside the attention kernel and KeOps.

Run as `python -m benchmarks.pairwise`. KeOps is timed if `pykeops` is installed.
"""

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jshard
from benchmarks.attention import DEVICES, measure, operands, sharded_step
from benchmarks.harness import interleaved, line_mesh, report, simulate_devices, temp_bytes

POINTS = 20_003


def attention() -> None:
    qkv = operands()
    stock, kernel = (
        sharded_step(fn, qkv) for fn in (jax.nn.dot_product_attention, jshard.ops.attention)
    )
    causal = sharded_step(jax.nn.dot_product_attention, qkv, is_causal=True)
    for found, expected in zip(stock(), kernel()):
        np.testing.assert_allclose(np.asarray(found), np.asarray(expected), atol=1e-5)
    seconds = measure({"stock": stock, "causal": causal, "kernel": kernel})
    report("time against ops.attention", seconds["stock"] / seconds["kernel"], at_most=1.4)
    report("traffic against ops.attention", stock.moved / kernel.moved, at_most=2)
    memory = temp_bytes(stock.program) / temp_bytes(kernel.program)
    report("temp memory against ops.attention", memory, at_most=3)
    report("causal time against unmasked", seconds["causal"] / seconds["stock"], at_most=0.8)


def in_keops(x: np.ndarray, y: np.ndarray, b: np.ndarray) -> Callable[[], Any]:
    from pykeops.numpy import LazyTensor

    kernel = (-LazyTensor(x[:, None]).sqdist(LazyTensor(y[None]))).exp()
    return lambda: kernel @ b


def gaussian_kernel() -> None:
    @jshard.jit(on_gather="raise")
    def product(x: jax.Array, y: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.exp(-((x[:, None] - y) ** 2).sum(-1)) @ b

    rng, rows = np.random.default_rng(0), NamedSharding(line_mesh(DEVICES), P("x"))
    arrays = [rng.standard_normal((POINTS, n), np.float32) for n in (3, 3, 1)]
    split = [jshard.shard(x, rows) for x in arrays]
    calls = {"jshard": lambda: product(*split)}
    if importlib.util.find_spec("pykeops"):
        calls["KeOps"] = in_keops(*arrays)
        np.testing.assert_allclose(np.asarray(calls["jshard"]()), calls["KeOps"](), atol=1e-2)
    seconds = interleaved(calls, rounds=5)
    print(f"Gaussian kernel product: {', '.join(f'{k} {s:.3f} s' for k, s in seconds.items())}")
    if "KeOps" in seconds:
        report("time against KeOps", seconds["jshard"] / seconds["KeOps"])


if __name__ == "__main__":
    simulate_devices(DEVICES)
    attention()
    gaussian_kernel()
