"""Stock code that pairs all rows with all rows, beside the kernel, XLA's partitioning and KeOps.

Run as `python -m benchmarks.pairwise`. KeOps is timed if `pykeops` is installed.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jshard
from benchmarks.attention import (
    DEVICES,
    FEATURES,
    HEADS,
    TOKENS,
    ours,
    partitioned_by_xla,
    with_gradients,
)
from benchmarks.harness import interleaved, line_mesh, report, simulate_devices, temp_bytes
from jshard.report import hlo

POINTS = 20_003


def stock(arrays: list[Any], **options: Any) -> jax.stages.Compiled:
    step = with_gradients(functools.partial(jax.nn.dot_product_attention, **options))
    return jshard.jit(step, on_gather="raise").lower(*arrays).compile()


def attention() -> None:
    rows = NamedSharding(line_mesh(DEVICES), P(None, "x"))
    shape = (4, 1, TOKENS, HEADS, FEATURES)
    arrays = list(np.random.default_rng(0).standard_normal(shape, np.float32))
    split = [jshard.shard(x, rows) for x in arrays]
    programs = {
        "stock": stock(split),
        "causal": stock(split, is_causal=True),
        "kernel": ours(split),
    }
    xla, padded = partitioned_by_xla(arrays, rows)
    for found, expected in zip(programs["stock"](*split)[1], programs["kernel"](*split)[1]):
        np.testing.assert_allclose(np.asarray(found), np.asarray(expected), atol=1e-5)
    calls = {name: functools.partial(fn, *split) for name, fn in programs.items()}
    seconds = interleaved({**calls, "XLA": lambda: xla(*padded)}, rounds=15)
    for name, fn in (programs | {"XLA": xla}).items():
        sent = hlo.total_bytes(hlo.collectives(fn.as_text()))
        temp = temp_bytes(fn)
        print(f"{name}: {seconds[name]:.3f} s, temp {temp / 1e6:.0f} MB, moved {sent / 1e6:.0f} MB")
    report("time against ops.attention", seconds["stock"] / seconds["kernel"], at_most=1.8)
    memory = temp_bytes(programs["stock"]) / temp_bytes(programs["kernel"])
    report("temp memory against ops.attention", memory, at_most=3)
    report("speed against XLA's partitioning", seconds["XLA"] / seconds["stock"], at_least=1.3)
    report("causal time against unmasked", seconds["causal"] / seconds["stock"])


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
