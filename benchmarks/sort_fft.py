"""A million-row sort and a 2-D FFT on 2 devices, beside XLA's partitioning of an even size."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np

import jshard
from benchmarks import harness


def main() -> None:
    harness.simulate_devices(2)
    rows = jax.NamedSharding(harness.line_mesh(2), jax.P("x"))
    random = np.random.default_rng(0)
    cases = {
        "sort of 1,000,001": (jnp.sort, (1_000_001,)),
        "argsort of 1,000,001": (jnp.argsort, (1_000_001,)),
        "irfft2(rfft2(x) * 2) of 1,125x2,048": (
            lambda x: jnp.fft.irfft2(jnp.fft.rfft2(x) * 2),
            (1125, 2048),
        ),
    }
    for name, (fn, (length, *rest)) in cases.items():
        # Both lengths of the FFT have small factors only, and the even one is the shorter.
        data = random.standard_normal((length, *rest), np.float32)
        uneven, even = jshard.shard(data, rows), jax.device_put(data[: length // 80 * 80], rows)
        ours = jshard.jit(fn, on_gather="raise").lower(uneven).compile()
        plain = jax.jit(fn, out_shardings=rows).lower(even).compile()
        calls = {"jshard": functools.partial(ours, uneven), "XLA": functools.partial(plain, even)}
        times = harness.interleaved(calls, clock=time.process_time)
        harness.report(f"{name}, time", times["jshard"] / times["XLA"], at_most=1)
        memory = harness.temp_bytes(ours) / harness.temp_bytes(plain)
        harness.report(f"{name}, temp memory", memory, at_most=1)


if __name__ == "__main__":
    main()
