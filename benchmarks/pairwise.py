"""Stock code that pairs all rows with all rows, beside the kernel, XLA's partitioning and KeOps.

Run as `python -m benchmarks.pairwise`. KeOps is timed if `pykeops` is installed.
"""

import functools
import importlib.util
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jshard
from benchmarks.attention import DEVICES, FEATURES, HEADS, TOKENS
from benchmarks.harness import interleaved, line_mesh, report, simulate_devices, temp_bytes
from jshard.report import hlo

POINTS = 20_003


def gradient_of_a_loss(attend: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return jax.grad(lambda *qkv: (attend(*qkv, **options)[:, :TOKENS] ** 2).sum(), (0, 1, 2))


def attention() -> None:
    rows = NamedSharding(line_mesh(DEVICES), P(None, "x"))
    arrays = np.random.default_rng(0).standard_normal((3, 1, TOKENS, HEADS, FEATURES), np.float32)
    split, stock = [jshard.shard(x, rows) for x in arrays], jax.nn.dot_product_attention
    steps = {
        "stock": gradient_of_a_loss(stock),
        "causal": gradient_of_a_loss(stock, is_causal=True),
        "kernel": gradient_of_a_loss(jshard.ops.attention),
    }
    programs = {
        k: jshard.jit(fn, on_gather="raise").lower(*split).compile() for k, fn in steps.items()
    }
    calls = {name: functools.partial(fn, *split) for name, fn in programs.items()}
    for found, expected in zip(calls["stock"](), calls["kernel"]()):
        np.testing.assert_allclose(np.asarray(found), np.asarray(expected), atol=1e-5)
    # A user of plain JAX pads to a length that divides, and masks the padded keys.
    widths = [(0, 0), (0, -TOKENS % DEVICES), (0, 0), (0, 0)]
    padded = [jax.device_put(np.pad(x, widths), rows) for x in arrays]
    by_xla = gradient_of_a_loss(stock, key_value_seq_lengths=np.array([TOKENS], np.int32))
    programs["XLA"] = jax.jit(by_xla).lower(*padded).compile()
    calls["XLA"] = functools.partial(programs["XLA"], *padded)
    seconds = interleaved(calls, clock=time.process_time)
    temp = {name: temp_bytes(fn) / 1e6 for name, fn in programs.items()}
    sent = {k: hlo.total_bytes(hlo.collectives(fn.as_text())) / 1e6 for k, fn in programs.items()}
    for k in programs:
        print(f"{k}: {seconds[k]:.3f} s of CPU, temp {temp[k]:.0f} MB, moved {sent[k]:.1f} MB")
    report("time against ops.attention", seconds["stock"] / seconds["kernel"], at_most=1.4)
    report("traffic against ops.attention", sent["stock"] / sent["kernel"], at_most=2)
    report("temp memory against ops.attention", temp["stock"] / temp["kernel"], at_most=3)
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
