"""Compiles one training step of a neighborhood transformer on a 721x1440 grid for v5e slices.

``JAX_PLATFORMS=cpu python -m compile_tests.scaling`` prints the table in docs/accelerators.md.
"""

import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

import jshard

GRID, VARIABLES, WIDTH, HEADS, DEPTH, WINDOW = (721, 1440), 69, 256, 2, 4, 7
SLICES = {"2x4": (8, 1), "8x8": (8, 8), "16x16": (16, 16)}


class Block(nnx.Module):
    def __init__(self, **options):
        self.norms = nnx.List([nnx.LayerNorm(WIDTH, **options) for _ in range(2)])
        self.attention = jshard.nn.NeighborhoodAttention(
            HEADS, WIDTH, WINDOW, periodic=(False, True), **options
        )
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, **options)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, **options)

    def __call__(self, x):
        x += self.attention(self.norms[0](x))
        return x + self.down(nnx.gelu(self.up(self.norms[1](x))))


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.encode = nnx.Linear(VARIABLES, WIDTH, dtype=jnp.bfloat16, rngs=rngs)
        block = lambda key: Block(dtype=jnp.bfloat16, rngs=nnx.Rngs(key))
        self.blocks = nnx.vmap(block)(jax.random.split(rngs(), DEPTH))
        self.decode = nnx.Linear(WIDTH, VARIABLES, dtype=jnp.bfloat16, rngs=rngs)

    def __call__(self, x):
        layers = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)
        return self.decode(layers(self.encode(x), self.blocks))


def model_and_optimizer():
    model = Transformer(nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)


def train_step(model, optimizer, today, tomorrow):
    loss, gradients = nnx.value_and_grad(lambda m: jnp.square(m(today) - tomorrow).mean())(model)
    optimizer.update(model, gradients)
    return loss


class Measured(NamedTuple):
    report: jshard.report.Report
    cpu_seconds: float


def measure(topology):
    """The time is that of tracing, lowering and compiling, summed over the compiler's threads."""
    mesh = AbstractMesh(SLICES[topology], ("lat", "lon"))
    spec = PartitionSpec(None, *(axis for axis, size in mesh.shape.items() if size > 1))
    field = jshard.shard(
        jax.ShapeDtypeStruct((1, *GRID, VARIABLES), jnp.float32), NamedSharding(mesh, spec)
    )
    state, step = nnx.eval_shape(model_and_optimizer), jshard.nn.jit(train_step)
    target = f"tpu:v5e:{topology}"
    # Loading the compiler would otherwise count against the first slice.
    jshard.explain(jnp.sin, field, target=target)
    start = time.process_time()
    report = jshard.explain(step, *state, field, field, target=target)
    return Measured(report, time.process_time() - start)


def table(results):
    lines = [
        "| Chips | Mesh | Memory | Halos | Reductions | Padding | Compile time |",
        "|---|---|---|---|---|---|---|",
    ]
    for topology, (report, seconds) in results.items():
        halos, sums = (
            sum(t.nbytes for t in report.transfers if t.kind == kind) / 2**20
            for kind in ("exchange", "reduction")
        )
        lines.append(
            f"| {report.devices} | {'x'.join(map(str, SLICES[topology]))} "
            f"| {report.memory_bytes / 2**20:,.0f} MiB | {halos:.1f} MiB | {sums:.1f} MiB "
            f"| {report.padding:.1%} | {seconds:.0f} s |"
        )
    return "\n".join(lines)


if __name__ == "__main__":
    print(table({topology: measure(topology) for topology in SLICES}))
