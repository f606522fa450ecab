"""Runs the programs on 8 devices and on one, and writes what it finds into the manual.

Run ``python -m library_tests.cases`` to write the table in ``docs/libraries.md`` again.
"""

import importlib.metadata
import pathlib
import re
from collections.abc import Callable
from typing import NamedTuple

import dinosaur
import equinox as eqx
import jax
import numpy as np
import scipy.sparse
import transformers
from jax.experimental import sparse

import jshard
from jshard.report import hlo
from jshard.testing.compare import weighted_sum
from library_tests import programs
from tests.support import normal, on, poison

DEVICES = 8
PAGE = pathlib.Path(__file__).parents[1] / "docs/libraries.md"


class Sharded:
    """Makes the inputs of a program for some devices."""

    def __init__(self, devices=DEVICES):
        self.devices = devices

    def field(self, x, dim=0):
        return poison(jshard.shard(x, on(self.devices, *[None] * dim, "x")))

    def indices(self, i, into):
        return jshard.route(jshard.shard(i, on(self.devices, "x")), into)

    def matrix(self, a, x):
        return jshard.graph.shard_matrix(a, x)


class Whole:
    """Makes the same inputs for one device."""

    def field(self, x, dim=0):
        return x

    def indices(self, i, into):
        return i

    def matrix(self, a, x):
        return sparse.BCSR.from_scipy_sparse(a)


def laplacian(side):
    line = scipy.sparse.diags([-1, 2.1, -1], [-1, 0, 1], (side, side), dtype=np.float32)
    return scipy.sparse.kronsum(line, line, "csr")


def _bonds(make, nodes):
    receivers, senders = scipy.sparse.find(laplacian(101) < 0)[:2]
    return [make.indices(i.astype(np.int32), nodes) for i in (senders, receivers)]


def _grid(make):
    return make.field(normal(1003, 32)), np.float32(0.5)


def _graph(make):
    nodes, edges = make.field(normal(101**2, 16)), make.field(normal(4 * 101 * 100, 16))
    return nodes, edges, normal(16, 16) / 4, *_bonds(make, nodes)


def _atoms(make):
    lattice = np.indices((101, 101, 1), np.float32).reshape(3, -1).T
    positions = make.field(lattice + normal(101**2, 3) / 10)
    return positions, normal(3, 4), *_bonds(make, positions)


def _system(make):
    load = make.field(normal(201**2))
    return load, make.matrix(laplacian(201), load)


def _network(make):
    first, second = jax.random.split(jax.random.key(0))
    layers = [
        eqx.nn.Conv2d(3, 8, 3, padding=1, key=first),
        eqx.nn.GroupNorm(2, 8),
        eqx.nn.Lambda(jax.nn.gelu),
        eqx.nn.Conv2d(8, 3, 3, padding=1, key=second),
    ]
    return make.field(normal(3, 301, 64), 1), eqx.nn.Sequential(layers)


def weather(make, dim):
    """A random state of the atmosphere. Its dims are the level and the two wavenumbers."""
    mask = dinosaur.spherical_harmonic.Grid.T42().mask

    def field(levels, scale):
        x = scale * mask * normal(levels, *mask.shape, seed=round(1 / scale))
        return make.field(x.astype(np.float32), dim) if x.shape[dim] > 1 else x.astype(np.float32)

    fields = field(16, 1e-2), field(16, 1e-3), field(16, 0.2), field(1, 5e-4)
    return dinosaur.primitive_equations.State(*fields)


def vit(side, **options):
    """A small ViT with no weights, for patches of 4 x 4 pixels."""
    widths = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.ViTConfig(
        image_size=side, patch_size=4, num_hidden_layers=2, initializer_range=1, **widths, **options
    )
    return transformers.FlaxViTForImageClassification(config, _do_init=False)


def random_weights(model):
    initialize = jax.jit(model.init_weights, static_argnums=1)
    return jax.device_get(initialize(jax.random.key(0), model.input_shape))


def _picture(make):
    # The gradient of the keys' bias is only rounding error.
    model = vit(180, qkv_bias=False)
    bound = jax.tree_util.Partial(model, params=random_weights(model))
    return make.field(normal(1, 3, 180, 180), 2), bound


class Case(NamedTuple):
    """A library, its program, a function that makes the arguments, and a description of those.

    A device may receive ``most_moved`` bytes.
    """

    library: str
    program: Callable
    arguments: Callable
    sharded: str
    most_moved: int


CASES = [
    Case("diffrax", programs.reaction_diffusion, _grid, "1,003 x 32 grid", 4_000),
    Case("lineax", programs.screened_poisson, _grid, "1,003 x 32 grid", 4_000),
    Case("optimistix", programs.implicit_step, _grid, "1,003 x 32 grid", 5_000),
    Case(
        "exponax",
        programs.turbulence,
        lambda make: [make.field(normal(1, 250, 250), 1)],
        "250 x 250 grid",
        2_500_000,
    ),
    Case(
        "jax-cfd",
        programs.staggered_flow,
        lambda make: [make.field(normal(250, 250, seed=i)) for i in range(2)],
        "250 x 250 grid",
        250_000,
    ),
    Case("jraph", programs.message_passing, _graph, "10,201 nodes, 40,400 edges", 110_000),
    Case("e3nn-jax", programs.forces, _atoms, "10,201 atoms, 40,400 bonds", 25_000),
    Case("jax.experimental.sparse", programs.finite_elements, _system, "40,401 unknowns", 8_000),
    Case("equinox", programs.surrogate, _network, "3 x 301 x 64 field", 16_000),
    Case(
        "interpax",
        programs.table_lookup,
        lambda make: [make.field(normal(50_003, 2)), normal(16, 16)],
        "50,003 points",
        5_000,
    ),
    Case(
        "dinosaur",
        programs.atmosphere,
        lambda make: [weather(make, 1)],
        "T42, 16 levels, by zonal wavenumber",
        4_000_000,
    ),
    Case("transformers", programs.classification, _picture, "2,026 tokens", 6_000_000),
]


class Run(NamedTuple):
    """The loss and its gradients both ways, a device's shares of memory, and its collectives."""

    found: object
    expected: object
    shares: float
    collectives: list


def _bytes(compiled):
    memory = compiled.memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


def with_gradients(case):
    """The case's loss, and its gradient for every array of floats and every sparse matrix."""

    def loss(arguments):
        out = case.program(*arguments)
        return out if isinstance(out, jax.Array) else weighted_sum(out)

    def step(*arguments):
        value, gradients = eqx.filter_value_and_grad(loss)(arguments)
        return value, jax.tree.leaves(gradients)

    return step


def run(case):
    step = with_gradients(case)
    sharded, whole = case.arguments(Sharded()), case.arguments(Whole())
    ours = jshard.jit(step, on_gather="raise")
    compiled = ours.lower(*sharded).compile()
    theirs = eqx.filter_jit(step).lower(*whole).compile()
    shares = _bytes(compiled) / (_bytes(theirs.compiled) / DEVICES)
    return Run(ours(*sharded), theirs(*whole), shares, hlo.collectives(compiled.as_text()))


def description(case):
    """The start of a case's row in the page's table."""
    return f"| {case.library} | {case.program.__doc__} | {case.sharded} |"


def _row(case):
    found = run(case)
    version = importlib.metadata.version(case.library.partition(".")[0])
    mark = "" if all(c.exact for c in found.collectives) else "*"
    moved = f"{hlo.total_bytes(found.collectives) / 1000:,.1f} kB{mark}"
    return f"{description(case)} {version} | {found.shares:.1f} | {moved} |\n"


def main():
    jax.config.update("jax_num_cpu_devices", DEVICES)
    page = PAGE.read_text(encoding="utf-8")
    (old_rows,) = re.findall(r"(?<=---\|\n)(?:\|.*\n)+", page)
    PAGE.write_text(page.replace(old_rows, "".join(map(_row, CASES))), encoding="utf-8")


if __name__ == "__main__":
    main()
