"""Signed distance from 100,000 points to a torus, on 2 devices, against libigl."""

import time

import igl
import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jshard
from benchmarks.harness import interleaved, line_mesh, report, simulate_devices

POINTS, DEVICES = 100_000, 2


def torus(long: int, short: int) -> tuple[np.ndarray, np.ndarray]:
    """The vertices and the outward faces of a grid round its two circles."""
    u, v = np.meshgrid(*(np.arange(n) * 2 * np.pi / n for n in (long, short)), indexing="ij")
    ring = 1 + 0.4 * np.cos(v)
    vertices = np.stack([ring * np.cos(u), ring * np.sin(u), 0.4 * np.sin(v)], -1)
    ids = np.arange(long * short).reshape(long, short)
    shifts = (0, 0), (-1, 0), (-1, -1), (0, -1)
    squares = np.stack([np.roll(ids, shift, (0, 1)).ravel() for shift in shifts], 1)
    faces = np.concatenate([squares[:, [0, 1, 2]], squares[:, [0, 2, 3]]])
    return np.float32(vertices.reshape(-1, 3)), faces


def compare(vertices: np.ndarray, faces: np.ndarray) -> None:
    points = np.float32(np.random.default_rng(0).uniform(-1.5, 1.5, (POINTS, 3)))
    points = points[np.argsort(points[:, 0])]
    args = jshard.shard(points, NamedSharding(line_mesh(DEVICES), P("x"))), vertices, faces
    ours = jshard.jit(jshard.ops.signed_distance).lower(*args).compile()
    wide = np.float64(points), np.float64(vertices)

    def theirs() -> tuple[np.ndarray, ...]:
        return igl.signed_distance(*wide, faces, igl.SIGNED_DISTANCE_TYPE_FAST_WINDING_NUMBER)

    # libigl scales a distance by its approximate winding number.
    signed, _, closest = theirs()[:3]
    expected = np.sign(signed) * np.linalg.norm(points - closest, axis=1)
    np.testing.assert_allclose(np.asarray(ours(*args)[0]), expected, atol=1e-4)
    calls = {"jshard": lambda: jax.tree.leaves(ours(*args)), "libigl": theirs}
    seconds = interleaved(calls, rounds=3, clock=time.process_time)
    print(f"{len(faces):,} triangles:", ", ".join(f"{n} {t:.2f} s" for n, t in seconds.items()))
    report("  time against libigl", seconds["jshard"] / seconds["libigl"])


def main() -> None:
    simulate_devices(DEVICES)
    compare(*torus(100, 50))
    compare(*torus(320, 160))


if __name__ == "__main__":
    main()
