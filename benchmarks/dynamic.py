"""Run-time sizes: a step beside the static one, and 30 samples beside padding and masking."""

import time
from typing import Any

import jax
import numpy as np
from flax import nnx

import jshard
from benchmarks import harness
from benchmarks.mlp import training


class SliceAttention(nnx.Module):
    """As in Transolver: points are softly assigned to slices, which attend to each other."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.lift, self.project = nnx.Linear(3, 64, rngs=rngs), nnx.Linear(64, 1, rngs=rngs)
        self.norm, self.assign = nnx.LayerNorm(64, rngs=rngs), nnx.Linear(64, 32, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(4, 64, decode=False, rngs=rngs)

    def __call__(self, x: jax.Array, mask: Any = 1.0) -> jax.Array:
        h = self.lift(x)
        weights = nnx.softmax(self.assign(self.norm(h))) * mask
        slices = weights.T @ h / (weights.sum(0)[:, None] + 1e-5)
        return self.project(nnx.gelu(h + weights @ self.attend(slices)))


def masked_error(model: Any, x: jax.Array, y: jax.Array, mask: jax.Array) -> jax.Array:
    return (mask * (model(x, mask) - y) ** 2).sum() / mask.sum()


def sample(length: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(length).standard_normal((length, 3), np.float32)
    return x, np.sin(x.sum(1, keepdims=True))


def epoch(step: Any, state: Any, samples: Any) -> list[float]:
    losses = []
    for arrays in samples:
        state, loss = step(state, *arrays)
        losses.append(float(loss))
    return losses


def main() -> None:
    harness.simulate_devices()
    mesh = harness.line_mesh(8)
    rows = jax.NamedSharding(mesh, jax.P("x"))
    fresh, state = training(SliceAttention(nnx.Rngs(0)), mesh)

    def placed(length: int, sizes: Any = None) -> list[Any]:
        return [jshard.shard(x, rows, sizes) for x in sample(length)]

    step = jshard.jit(fresh(), on_gather="raise")
    static, dynamic = placed(100_003), placed(100_003, jshard.Dynamic("points", 12_501))
    calls = {"static": lambda: step(state, *static), "dynamic": lambda: step(state, *dynamic)}
    times = harness.interleaved(calls, 21, clock=time.process_time)
    harness.report(
        "time of a step, run-time over static sizes",
        times["dynamic"] / times["static"],
        at_most=1.1,
    )

    def padded(length: int) -> list[jax.Array]:
        arrays = *sample(length), np.ones((length, 1), np.float32)
        return [jax.device_put(np.pad(x, ((0, 16_000 - length), (0, 0))), rows) for x in arrays]

    def ours() -> list[float]:
        samples = (placed(n, jshard.Dynamic("points", 2_000)) for n in lengths)
        return epoch(jshard.jit(fresh(), on_gather="raise"), state, samples)

    def by_hand() -> list[float]:
        return epoch(jax.jit(masked()), state, map(padded, lengths))

    lengths = np.random.default_rng(0).choice(np.arange(8_000, 16_000), 30, replace=False).tolist()
    masked = training(SliceAttention(nnx.Rngs(0)), mesh, masked_error)[0]
    np.testing.assert_allclose(ours(), by_hand(), rtol=1e-4)
    times = harness.interleaved({"jshard": ours, "by hand": by_hand}, 3, clock=time.process_time)
    ratio = times["jshard"] / times["by hand"]
    harness.report("30 samples, compiling included, over padding and masking by hand", ratio)


if __name__ == "__main__":
    main()
