"""Attention, forward plus backward in float32, against XLA's partitioning and PyTorch.

Run as `python -m benchmarks.attention`. PyTorch is timed if it is installed.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jshard
from benchmarks.harness import interleaved, line_mesh, report, simulate_devices, temp_bytes

TOKENS, HEADS, FEATURES, DEVICES = 4099, 4, 64, 2


def with_gradients(attend: Callable[..., Any]) -> Callable[..., Any]:
    def step(query: Any, key: Any, value: Any, cotangent: Any) -> Any:
        out, pull_back = jax.vjp(attend, query, key, value)
        return out, pull_back(cotangent)

    return step


def ours(arrays: list[Any], **options: Any) -> jax.stages.Compiled:
    step = with_gradients(functools.partial(jshard.ops.attention, **options))
    return jshard.jit(step, on_gather="raise").lower(*arrays).compile()


def partitioned_by_xla(arrays: list[np.ndarray], rows: NamedSharding) -> tuple[Any, list[Any]]:
    """What a user of plain JAX does: pad to an even length, and mask the padded keys."""
    widths = [(0, 0), (0, -TOKENS % DEVICES), (0, 0), (0, 0)]
    padded = [jax.device_put(np.pad(x, widths), rows) for x in arrays]
    lengths = np.array([TOKENS], np.int32)
    attend = functools.partial(jax.nn.dot_product_attention, key_value_seq_lengths=lengths)
    return jax.jit(with_gradients(attend)).lower(*padded).compile(), padded


def in_pytorch(arrays: list[np.ndarray]) -> Callable[[], Any]:
    import torch

    *inputs, cotangent = (torch.from_numpy(x).transpose(1, 2).contiguous() for x in arrays)
    inputs = [x.requires_grad_() for x in inputs]

    def step() -> Any:
        out = torch.nn.functional.scaled_dot_product_attention(*inputs)
        return torch.autograd.grad(out, inputs, cotangent)

    return step


def main() -> None:
    simulate_devices(DEVICES)
    rows = NamedSharding(line_mesh(DEVICES), P(None, "x"))
    shape = (1, TOKENS, HEADS, FEATURES)
    arrays = list(np.random.default_rng(0).standard_normal((4, *shape), np.float32))
    split = [jshard.shard(x, rows) for x in arrays]
    full, causal = ours(split), ours(split, is_causal=True)
    window = ours(split, local_window_size=128)
    xla, padded = partitioned_by_xla(arrays, rows)
    for found, expected in zip(full(*split)[1], xla(*padded)[1]):
        np.testing.assert_allclose(np.asarray(found), np.asarray(expected)[:, :TOKENS], atol=1e-5)

    calls = {
        "jshard": lambda: full(*split),
        "causal": lambda: causal(*split),
        "window": lambda: window(*split),
        "XLA": lambda: xla(*padded),
    }
    if importlib.util.find_spec("torch"):
        calls["PyTorch"] = in_pytorch(arrays)
    seconds = interleaved(calls, rounds=7)
    print(", ".join(f"{name} {time:.3f} s" for name, time in seconds.items()))
    report("speed against XLA's partitioning", seconds["XLA"] / seconds["jshard"], at_least=4)
    report("its temp memory over ours", temp_bytes(xla) / temp_bytes(full), at_least=20)
    if "PyTorch" in seconds:
        report("time against PyTorch", seconds["jshard"] / seconds["PyTorch"], at_most=1)
    report("causal time against unmasked", seconds["causal"] / seconds["jshard"], at_most=0.8)
    report("window of 257 keys, time against unmasked", seconds["window"] / seconds["jshard"])

    longer = jshard.shard(jax.ShapeDtypeStruct((1, 10 * TOKENS, HEADS, FEATURES), "float32"), rows)
    small, large = temp_bytes(full), temp_bytes(ours([longer] * 4))
    print(f"temp memory: {small / 2**20:.1f} MiB, and {large / 2**20:.1f} MiB at 10x the tokens")
    report("growth of temp memory at 10x the tokens", large / small, at_most=10.5)


if __name__ == "__main__":
    main()
