"""A flax MLP's training step on 200,003 x 64, beside plain JAX on the evenly padded size."""

import time
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import jshard
from benchmarks import harness


class MLP(nnx.Sequential):
    def __init__(self, rngs: nnx.Rngs) -> None:
        super().__init__(
            nnx.Linear(64, 64, rngs=rngs),
            nnx.LayerNorm(64, rngs=rngs),
            nnx.gelu,
            nnx.Linear(64, 64, rngs=rngs),
            nnx.BatchNorm(64, rngs=rngs),
            nnx.gelu,
            nnx.Dropout(0.1, rngs=rngs),
            nnx.Linear(64, 1, rngs=rngs),
        )


def squared_error(model: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    return ((model(x) - y) ** 2).mean()


def training(model: nnx.Module, mesh: Any, error: Any = squared_error) -> tuple[Any, Any]:
    """A function that makes a fresh pure training step, and the state that the step starts from."""
    graph, state = nnx.split((model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)))

    def fresh() -> Any:
        def train_step(state: Any, *arrays: jax.Array) -> Any:
            model, optimizer = nnx.merge(graph, state, copy=True)
            loss, gradients = nnx.value_and_grad(error)(model, *arrays)
            optimizer.update(model, gradients)
            return nnx.state((model, optimizer)), loss

        return train_step

    return fresh, jax.device_put(state, jax.NamedSharding(mesh, jax.P()))


def main() -> None:
    harness.simulate_devices()
    mesh = harness.line_mesh(8)
    rows = jax.NamedSharding(mesh, jax.P("x"))
    fresh, state = training(MLP(nnx.Rngs(0)), mesh)
    data = [np.random.default_rng(0).standard_normal((200_008, n), np.float32) for n in (64, 1)]
    ours = state, *(jshard.shard(x[:200_003], rows) for x in data)
    plain = state, *(jax.device_put(x, rows) for x in data)
    lower = {
        "jshard": lambda: jshard.jit(fresh(), on_gather="raise").lower(*ours),
        "plain": lambda: jax.jit(fresh()).lower(*plain),
    }
    uneven, even = (make().compile() for make in lower.values())
    times = harness.interleaved(
        {"jshard": lambda: uneven(*ours), "plain": lambda: even(*plain)}, 21, time.process_time
    )
    harness.report("time of a step", times["jshard"] / times["plain"], at_most=1.05)
    memory = harness.temp_bytes(uneven) / harness.temp_bytes(even)
    harness.report("temp memory", memory, at_most=1.1)
    times = harness.interleaved(lower, clock=time.process_time)
    harness.report("tracing and lowering", times["jshard"] / times["plain"], at_most=2)


if __name__ == "__main__":
    main()
