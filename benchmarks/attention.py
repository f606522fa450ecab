"""The gradient of a loss through `ops.attention`, against XLA's partitioning and PyTorch.

Run as `python -m benchmarks.attention`. Times are CPU times. PyTorch is timed if it is installed.
"""

import importlib.util
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jshard
from benchmarks.harness import interleaved, line_mesh, report, simulate_devices, temp_bytes
from jshard.report import hlo

TOKENS, HEADS, FEATURES, DEVICES = 4099, 4, 64, 2


class Step(NamedTuple):
    """A compiled program with its arguments."""

    program: jax.stages.Compiled
    arguments: list[Any]

    def __call__(self) -> Any:
        return self.program(*self.arguments)

    @property
    def moved(self) -> int:
        return hlo.total_bytes(hlo.collectives(self.program.as_text()))


def with_gradients(attend: Callable[..., Any]) -> Callable[..., Any]:
    def step(query: Any, key: Any, value: Any, cotangent: Any) -> Any:
        out, pull_back = jax.vjp(attend, query, key, value)
        return out, pull_back(cotangent)

    return step


def operands() -> list[jshard.ShardArray]:
    rows = NamedSharding(line_mesh(DEVICES), P(None, "x"))
    arrays = np.random.default_rng(0).standard_normal((3, 1, TOKENS, HEADS, FEATURES), np.float32)
    return [jshard.shard(x, rows) for x in arrays]


def sharded_step(attend: Callable[..., Any], qkv: list[Any], **options: Any) -> Step:
    gradient = jax.grad(lambda *qkv: (attend(*qkv, **options) ** 2).sum(), (0, 1, 2))
    return Step(jshard.jit(gradient, on_gather="raise").lower(*qkv).compile(), qkv)


def partitioned_by_xla(qkv: list[jshard.ShardArray]) -> Step:
    """What a user of plain JAX does: pad to a length that divides, and mask the padding."""
    rows = NamedSharding(line_mesh(DEVICES), P(None, "x"))
    widths = [(0, 0), (0, -TOKENS % DEVICES), (0, 0), (0, 0)]
    padded = [jax.device_put(np.pad(np.asarray(x), widths), rows) for x in qkv]

    def loss(*qkv: jax.Array) -> jax.Array:
        out = jax.nn.dot_product_attention(*qkv, key_value_seq_lengths=np.int32([TOKENS]))
        is_token = np.arange(out.shape[1])[:, None, None] < TOKENS
        return (out**2).sum(where=is_token)

    return Step(jax.jit(jax.grad(loss, (0, 1, 2))).lower(*padded).compile(), padded)


def in_pytorch(qkv: list[jshard.ShardArray]) -> Callable[[], Any]:
    import torch

    inputs = [
        torch.tensor(np.asarray(x)).transpose(1, 2).contiguous().requires_grad_() for x in qkv
    ]
    attend = torch.nn.functional.scaled_dot_product_attention
    return lambda: torch.autograd.grad((attend(*inputs) ** 2).sum(), inputs)


def measure(steps: dict[str, Step]) -> dict[str, float]:
    """Prints the figures of each step, and returns its seconds."""
    seconds = interleaved(steps, clock=time.process_time)
    for name, step in steps.items():
        held, moved = temp_bytes(step.program) / 1e6, step.moved / 1e6
        print(f"{name}: {seconds[name]:.3f} s, temp {held:.0f} MB, moved {moved:.1f} MB")
    return seconds


def main() -> None:
    simulate_devices(DEVICES)
    qkv, kernel = operands(), jshard.ops.attention
    full, xla = sharded_step(kernel, qkv), partitioned_by_xla(qkv)
    for found, expected in zip(full(), xla()):
        np.testing.assert_allclose(np.asarray(found), np.asarray(expected)[:, :TOKENS], atol=1e-5)
    causal, window = (
        sharded_step(kernel, qkv, **k) for k in ({"is_causal": True}, {"local_window_size": 128})
    )
    seconds = measure({"jshard": full, "causal": causal, "window": window})
    # Whatever ran after XLA's program would pay for freeing its memory.
    seconds |= measure({"XLA": xla})
    small = temp_bytes(full.program)
    report("speed against XLA's partitioning", seconds["XLA"] / seconds["jshard"], at_least=1.3)
    report("its temp memory over ours", temp_bytes(xla.program) / small, at_least=20)
    if importlib.util.find_spec("torch"):
        theirs = interleaved({"PyTorch": in_pytorch(qkv)}, clock=time.process_time)["PyTorch"]
        report("time against PyTorch", seconds["jshard"] / theirs, at_most=1)
    report("causal time against unmasked", seconds["causal"] / seconds["jshard"], at_most=0.8)
    report("window of 257 keys, time against unmasked", seconds["window"] / seconds["jshard"])

    rows = NamedSharding(line_mesh(DEVICES), P(None, "x"))
    longer = jshard.shard(jax.ShapeDtypeStruct((1, 10 * TOKENS, HEADS, FEATURES), "float32"), rows)
    large = temp_bytes(sharded_step(kernel, [longer] * 3).program)
    report("growth of temp memory at 10x the tokens", large / small, at_most=10.5)


if __name__ == "__main__":
    main()
