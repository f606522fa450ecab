"""Three 3x3 convolutions on 721x1440x32 and their gradients, beside plain JAX on 728 rows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jshard
from benchmarks import harness
from jshard.report import hlo


def loss(weights: Any, x: jax.Array, on_a_globe: bool) -> jax.Array:
    for w in weights:
        if on_a_globe:
            x = jnp.pad(x, ((0, 0), (1, 1), (0, 0), (0, 0)), "edge")
            x = jnp.pad(x, ((0, 0), (0, 0), (1, 1), (0, 0)), "wrap")
        padding, dims = "VALID" if on_a_globe else "SAME", ("NHWC", "HWIO", "NHWC")
        x = jax.nn.relu(jax.lax.conv_general_dilated(x, w, (1, 1), padding, None, None, dims))
    return (x**2).mean()


def main() -> None:
    harness.simulate_devices()
    rows = jax.NamedSharding(harness.line_mesh(8), jax.P(None, "x"))
    random = np.random.default_rng(0)
    weights = list(jnp.asarray(random.standard_normal((3, 3, 3, 32, 32), np.float32) / 17))
    field = random.standard_normal((1, 728, 1440, 32), np.float32)
    uneven, even = jshard.shard(field[:, :721], rows), jax.device_put(field, rows)
    for name, on_a_globe in (("edge and wrap padding", True), ("zero padding", False)):
        step = jax.grad(functools.partial(loss, on_a_globe=on_a_globe), (0, 1))
        ours = jshard.jit(step, on_gather="raise").lower(weights, uneven).compile()
        plain = jax.jit(step).lower(weights, even).compile()
        moved = [hlo.total_bytes(hlo.collectives(c.as_text())) / 1e6 for c in (ours, plain)]
        print(f"{name}: {moved[0]:.2f} MB moved a device (at most 2.6); XLA {moved[1]:.2f} MB")
    harness.report("temp memory", harness.temp_bytes(ours) / harness.temp_bytes(plain), at_most=1.1)
    calls = {"jshard": lambda: ours(weights, uneven), "plain": lambda: plain(weights, even)}
    times = harness.interleaved(calls)
    harness.report("time", times["jshard"] / times["plain"], at_most=1.05)


if __name__ == "__main__":
    main()
