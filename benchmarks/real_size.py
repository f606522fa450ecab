"""Compiles the training steps of two weather models on a 721x1440 grid for 8, 32 and 128 H100s.

The peer is XLA's partitioning of the same model, with its inputs padded to sizes that divide, its
loss masked and its activations constrained. No GPU is needed, only its compiler:

    pip install "jax[cuda12-local]" nvidia-cuda-nvcc-cu12
    python -m benchmarks.real_size [swin | graph] [8 | 32 | 128] [jshard | XLA]
"""

import functools
import itertools
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType

import jshard
from benchmarks import grid_to_mesh, harness, swin, training

GRID, MESH_NODES = (721, 1440), 40_962
SWIN_MESHES = {8: (8, 1), 32: (8, 4), 128: (16, 8)}


def _round_up(length, multiple):
    return length + -length % multiple


def _constraint(spec):
    return lambda x: jax.lax.with_sharding_constraint(x, spec)


def swin_steps(devices):
    """The mesh, and a step with its arguments for jshard and for XLA."""
    mesh = jax.make_mesh(SWIN_MESHES[devices], ("y", "x"), (AxisType.Auto,) * 2)
    tiles = jax.NamedSharding(mesh, jax.P(None, "y", "x"))
    config = swin.Config()
    image = jshard.shard(jax.ShapeDtypeStruct((1, *GRID, config.channels), np.float32), tiles)
    step, state = training.adam_step(functools.partial(swin.UNet, config))

    # Every device gets whole windows at both resolutions. XLA cannot keep two sharded dims in one,
    # so the windows are not folded into the batch.
    units = (2 * config.patch * side * count for side, count in zip(config.window, mesh.axis_sizes))
    shape = (1, *map(_round_up, GRID, units), config.channels)
    padded = jax.ShapeDtypeStruct(shape, np.float32, sharding=tiles)
    by_hand = swin.Config(fold=False, constrain=_constraint(tiles.spec))
    peer, _ = training.adam_step(functools.partial(swin.UNet, by_hand), (1, *GRID))
    return mesh, (step, state, image, image), (peer, state, padded, padded)


def graph_steps(devices):
    """The same for the graph model, whose nodes and edges are split by latitude."""
    mesh = harness.line_mesh(devices)
    rows = jax.NamedSharding(mesh, jax.P("x"))
    config, graph = grid_to_mesh.Config(), grid_to_mesh.build_graph(*GRID, MESH_NODES)
    whole = jax.ShapeDtypeStruct((*GRID, config.channels), np.float32)
    field = jshard.shard(whole, rows)
    step, state = training.adam_step(functools.partial(grid_to_mesh.Forecaster, config))

    # Added edges would name a row out of range, which `segment_sum` drops.
    def pad(x):
        shape = (_round_up(x.shape[0], devices), *x.shape[1:])
        return jax.ShapeDtypeStruct(shape, x.dtype, sharding=rows)

    by_hand = grid_to_mesh.Config(constrain=_constraint(rows.spec))
    peer, _ = training.adam_step(functools.partial(grid_to_mesh.Forecaster, by_hand), GRID[:1])
    ours = step, state, field, field, training.shard_graph(graph, field)
    return mesh, ours, (peer, state, *jax.tree.map(pad, (whole, whole, graph)))


def _cpu_seconds():
    """The CPU time of this process and its children, one of which is the GPU's assembler."""
    return sum(os.times()[:4])


def measure(jit, step, *arguments, target):
    """A device's memory and traffic, and the CPU time of tracing, lowering and compiling."""
    jax.clear_caches()
    start = _cpu_seconds()
    report = jshard.explain(jit(step, donate_argnums=0), *arguments, target=target)
    seconds = _cpu_seconds() - start
    memory, moved = report.memory_bytes / 2**20, report.collective_bytes / 2**20
    return f"{memory:,.0f} MiB | {moved:,.0f} MiB | {seconds:.0f} s"


def main(words):
    models = {"swin": swin_steps, "graph": graph_steps}
    jits = {"jshard": jshard.jit, "XLA": jax.jit}
    choices = [*models], [str(count) for count in SWIN_MESHES], [*jits]
    if unknown := set(words).difference(*choices):
        sys.exit(f"Unknown arguments {sorted(unknown)}. Choose from {choices}.")
    names, counts, peers = ([c for c in kind if c in words] or kind for kind in choices)
    harness.simulate_devices(max(SWIN_MESHES))
    # Loading the compiler would otherwise count against the first program.
    jshard.explain(jnp.sin, np.ones(8, np.float32), target="gpu:h100:1")
    print("| Model | H100s | Partitioned by | Memory | Moved | Compile time |\n" + "|---" * 6 + "|")
    for name, devices in itertools.product(names, map(int, counts)):
        mesh, *calls = models[name](devices)
        for who, call in zip(jits, calls):
            if who in peers:
                with jax.set_mesh(mesh):
                    figures = measure(jits[who], *call, target=f"gpu:h100:{devices // 8}x8")
                print(f"| {name} | {devices} | {who} | {figures} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
