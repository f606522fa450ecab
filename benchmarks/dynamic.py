"""Run-time sizes: a step beside the static one, and 30 samples beside recompiling for each."""

import time
from typing import Any

import jax
import jax.numpy as jnp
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

    def __call__(self, x: jax.Array) -> jax.Array:
        h = self.lift(x)
        weights = nnx.softmax(self.assign(self.norm(h)))
        slices = weights.T @ h / (weights.sum(0)[:, None] + 1e-5)
        return self.project(nnx.gelu(h + weights @ self.attend(slices)))


def sample(length: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(length).standard_normal((length, 3), np.float32)
    return x, np.sin(x.sum(1, keepdims=True))


def epoch(step: Any, state: Any, samples: Any) -> tuple[float, list[float]]:
    """The seconds that a pass over the samples takes, compiling included, and its losses."""
    start, losses = time.perf_counter(), []
    for arrays in samples:
        state, loss = step(state, *arrays)
        losses.append(float(loss))
    return time.perf_counter() - start, losses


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
    times = harness.interleaved(calls, 21)
    harness.report(
        "time of a step, run-time over static sizes",
        times["dynamic"] / times["static"],
        at_most=1.1,
    )

    lengths = np.random.default_rng(0).choice(np.arange(8_000, 16_000), 30, replace=False).tolist()
    ours, losses = epoch(step, state, (placed(n, jshard.Dynamic("points", 2_000)) for n in lengths))
    alone = jax.device_put(state, jax.devices()[0])
    plain, expected = epoch(jax.jit(fresh()), alone, (map(jnp.asarray, sample(n)) for n in lengths))
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    print(f"30 samples: {ours:.1f} s, against {plain:.1f} s for jax.jit on one device")
    harness.report("speed over recompiling", plain / ours)


if __name__ == "__main__":
    main()
