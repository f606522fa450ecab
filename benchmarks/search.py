"""The 16 nearest neighbours of uniform points in 3-D, in slabs on 2 devices, against SciPy."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from scipy.spatial import cKDTree

import jshard
from benchmarks.harness import interleaved, line_mesh, report, simulate_devices

K, DEVICES = 16, 2


def both(count: int, box: float | None = None) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Our search and SciPy's, each with the building of its tree."""
    points = np.random.default_rng(0).random((count, 3), np.float32)
    points = points[np.argsort(points[:, 0])]
    slabs = jshard.shard(points, NamedSharding(line_mesh(DEVICES), P("x")))
    search = jshard.jit(lambda x: jshard.ops.knn(x, x, K, box=box)).lower(slabs).compile()

    def scipy() -> Any:
        return cKDTree(points, boxsize=box).query(points, K)

    np.testing.assert_allclose(np.asarray(search(slabs)[1]), scipy()[0], rtol=1e-6)
    return lambda: jax.tree.leaves(search(slabs)), scipy


def main() -> None:
    simulate_devices(DEVICES)
    calls = {"10,000": both(10_000)[0]}
    calls["100,000"], calls["cKDTree"] = both(100_000)
    calls["periodic"], calls["periodic cKDTree"] = both(100_000, 1.0)
    seconds = interleaved(calls, rounds=5, clock=time.process_time)
    print(", ".join(f"{name} {taken:.3f} s" for name, taken in seconds.items()))
    report("100,000 points against cKDTree", seconds["100,000"] / seconds["cKDTree"], at_most=3)
    report("100,000 points against 10,000", seconds["100,000"] / seconds["10,000"], at_most=15)
    report("in a periodic box, against cKDTree", seconds["periodic"] / seconds["periodic cKDTree"])


if __name__ == "__main__":
    main()
