"""Neighborhood attention, for the gradient of a loss in float32, against gathering the windows.

NATTEN is timed too, if it and PyTorch are installed.
"""

import functools
import importlib.util
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import clear_backends
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jshard
from benchmarks import harness
from jshard.report import hlo

HEADS, DIM = 4, 32


def tiled(query: Any, key: Any, value: Any, bias: Any = None, *, kernel: int) -> jax.Array:
    attend = jshard.ops.na1d if query.ndim == 4 else jshard.ops.na2d
    return attend(query, key, value, kernel, relative_bias=bias)


def gathered(query: jax.Array, key: jax.Array, value: jax.Array, kernel: int) -> jax.Array:
    """The usual way in plain JAX: copy out every query's window of keys and values."""
    spatial = query.shape[1:-2]
    index = []
    for dim, length in enumerate(spatial):
        starts = jnp.clip(jnp.arange(length) - kernel // 2, 0, length - kernel)
        others = [d for d in range(2 * len(spatial)) if d % len(spatial) != dim]
        index.append(jnp.expand_dims(starts[:, None] + jnp.arange(kernel), others))
    key, value = (x[:, *index].reshape(1, *spatial, -1, HEADS, DIM) for x in (key, value))
    scores = jnp.einsum("...hd,...khd->...hk", query, key) * DIM**-0.5
    return jnp.einsum("...hk,...khd->...hd", jax.nn.softmax(scores), value)


def abstract(spatial: Sequence[int], **placement: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((1, *spatial, HEADS, DIM), np.float32, **placement)


def compiled(attend: Callable[..., jax.Array], kernel: int, x: Any, *bias: Any) -> Any:
    """The gradient of a loss for query, key, value and any bias."""
    step = jax.grad(lambda operands: jnp.square(attend(*operands, kernel=kernel)).sum())
    return jshard.jit(step, on_gather="raise").lower([x, x, x, *bias]).compile()


def on_one_device(spatial: Sequence[int], kernel: int, speed: float, memory: float = 0) -> None:
    name = f"na{len(spatial)}d, {'x'.join(map(str, spatial))}, kernel {kernel}"
    x = abstract(spatial)
    args = list(jax.random.normal(jax.random.key(0), (3, *x.shape)))
    bias = jax.random.normal(jax.random.key(1), (HEADS, *[2 * kernel - 1] * len(spatial)))
    ours, theirs = (compiled(attend, kernel, x) for attend in (tiled, gathered))
    biased = compiled(tiled, kernel, x, bias)
    for a, b in zip(ours(args), theirs(args)):
        np.testing.assert_allclose(a, b, atol=1e-4)
    # The peer's gigabytes are freed after its call returns, during a turn that is not counted.
    turns = {"theirs": theirs, "not counted": ours, "ours": ours}
    calls = {name: functools.partial(program, args) for name, program in turns.items()}
    seconds = harness.interleaved(calls | {"biased": lambda: biased([*args, bias])}, 7)
    temp = harness.temp_bytes(ours)
    print(f"{name}: {seconds['ours'] * 1e3:.0f} ms, {temp / 1e6:.1f} MB of temp memory")
    harness.report("  faster than gathering", seconds["theirs"] / seconds["ours"], at_least=speed)
    harness.report("  time with a relative bias", seconds["biased"] / seconds["ours"], at_most=1.25)
    harness.report("  less temp memory", harness.temp_bytes(theirs) / temp, at_least=memory)
    larger = compiled(tiled, kernel, abstract((10 * spatial[0], *spatial[1:])))
    growth = harness.temp_bytes(larger) / temp
    harness.report("  temp memory at ten times the tokens", growth, at_most=10)


def against_natten(spatial: Sequence[int], kernel: int) -> None:
    """On CPUs NATTEN has no backward pass, and holds all the scores, so the grid is a small one."""
    import natten
    import torch

    arrays = np.random.default_rng(0).standard_normal((3, *abstract(spatial).shape), np.float32)
    forward = jax.jit(functools.partial(tiled, kernel=kernel))
    calls = {
        "ours": functools.partial(forward, *jax.device_put(list(arrays))),
        "NATTEN": functools.partial(natten.na2d, *torch.from_numpy(arrays), kernel_size=kernel),
    }
    np.testing.assert_allclose(calls["ours"](), calls["NATTEN"]().numpy(), atol=1e-4)
    seconds = harness.interleaved(calls, 5)
    name = f"na2d, {'x'.join(map(str, spatial))}, kernel {kernel}, forward only"
    print(f"{name}: {seconds['ours'] * 1e3:.1f} ms")
    harness.report("  faster than NATTEN", seconds["NATTEN"] / seconds["ours"], at_least=1)


def traffic(rows: int = 721, columns: int = 1440, kernel: int = 7, devices: int = 8) -> None:
    """Compiles only."""
    latitude = NamedSharding(harness.line_mesh(devices), P(None, "x"))
    # `kernel - 1` rows of keys and of values come in, and their gradients go back.
    halo = (kernel - 1) * 4 * columns * HEADS * DIM * 4
    even = math.ceil(rows / devices) * devices
    ours, theirs = (
        hlo.total_bytes(hlo.collectives(compiled(attend, kernel, x).as_text()))
        for attend, x in [
            (tiled, jshard.shard(abstract((rows, columns)), latitude)),
            (gathered, abstract((even, columns), sharding=latitude)),
        ]
    )
    print(f"na2d, {rows}x{columns}, kernel {kernel}, {devices} devices: {ours / 1e6:.1f} MB moved")
    harness.report("  against the halo's own bytes", ours / halo, at_most=1.1)
    harness.report(f"  gathering on {even} rows, partitioned by XLA", theirs / halo)


def main() -> None:
    harness.simulate_devices(1)
    on_one_device((96, 96), 7, speed=10, memory=35)
    on_one_device((96, 96), 13, speed=20)
    on_one_device((4096,), 255, speed=25)
    if importlib.util.find_spec("natten"):
        against_natten((48, 48), 7)
    # Only now, since XLA starts a thread for each device, however few cores there are.
    clear_backends()
    harness.simulate_devices(8)
    traffic()


if __name__ == "__main__":
    main()
