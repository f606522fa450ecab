"""Random chains of operations over random layouts, against one device."""

import os

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest
from hypothesis import strategies as st
from jax import lax

import jshard
from tests.support import check, normal, on, poison


def _convolve(x, n):
    kernel = jnp.asarray(normal(1 + n % 4, x.shape[2], 2))
    edges, specs = [(n % 3 + 2, 1)], ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(x, kernel, (1 + n % 3,), edges, (1 + n % 2,), None, specs)


def _pad(mode):
    return lambda x, n: jnp.pad(x, ((0, 0), (n % 3, n % 2), (0, 0)), mode)


# Each takes a 3-d array and a number, works along dim 1, and gives a 3-d array.
OPS = {
    "tanh": lambda x, n: jnp.tanh(x) + jnp.arange(x.shape[1])[:, None] / 9,
    "center": lambda x, n: x - x.mean(1, keepdims=True),
    "softmax": lambda x, n: jax.nn.softmax(x, 1),
    "matmul": lambda x, n: x @ normal(x.shape[2], 2 + n % 3),
    "slice": lambda x, n: x[:, n % x.shape[1] :: 1 + n % 3],
    "diff": lambda x, n: jnp.diff(x, axis=1, prepend=0.5),
    "flip": lambda x, n: x * x[:, ::-1],
    "roll": lambda x, n: x + jnp.roll(x, n, 1),
    "zeros": _pad("constant"),
    "edge": _pad("edge"),
    "wrap": _pad("wrap"),
    "join": lambda x, n: jnp.concatenate([x, x[:, : n + 1] ** 2], 1),
    "repeat": lambda x, n: jnp.repeat(x, 2, 1),
    "tile": lambda x, n: jnp.tile(x, (1, 2, 1)),
    "merge": lambda x, n: x.reshape(1, -1, x.shape[2]),
    "reshape": lambda x, n: x.reshape(x.shape[1], x.shape[2], x.shape[0]),
    "cumsum": lambda x, n: lax.cumsum(x, 1, n % 2 == 1) / 4,
    "convolve": _convolve,
    "pool": lambda x, n: lax.reduce_window(x, 0.0, lax.add, (1, 3, 1), (1, 2, 1), "SAME"),
    "set": lambda x, n: x.at[:, n % 3 :: 2].multiply(2.0, unique_indices=True),
    "take": lambda x, n: x[:, np.arange(n + 1) * 5 % x.shape[1]],
    "noise": lambda x, n: x * jax.random.uniform(jax.random.key(n), x.shape),
    "scan": lambda x, n: lax.fori_loop(0, 2, lambda _, y: jnp.roll(y, 1, 1) * x, jnp.ones_like(x)),
}
PLACES = [
    ((4,), ("x",)),
    ((3, 2), ("x", "y")),
    ((2, 2), (("y", "x"),)),
    ((2, 2, 2), ("z", "x", "y")),
]


@st.composite
def arrays(draw):
    shape = draw(st.tuples(*[st.integers(1, 9)] * 3))
    grid, entries = draw(st.sampled_from(PLACES))
    spec = draw(st.permutations([*entries, None, None][:3]))
    sharding, sizes = on(grid, *spec, auto=draw(st.booleans())), {}
    for dim, p in jshard.shard(jax.ShapeDtypeStruct(shape, "f"), sharding).layout.sharded.items():
        cuts = draw(st.tuples(*[st.integers(0, shape[dim])] * (p.shards - 1)))
        sizes[dim] = np.diff([0, *sorted(cuts), shape[dim]])
    return poison(jshard.shard(normal(*shape), sharding, sizes))


class ChainTest(absltest.TestCase):
    @hypothesis.seed(int(os.environ.get("JSHARD_CHAIN_SEED", 0)))
    @hypothesis.settings(max_examples=20, deadline=None, database=None, phases=["generate"])
    @hypothesis.given(
        arrays(),
        st.lists(
            st.tuples(st.sampled_from(sorted(OPS)), st.integers(0, 2), st.integers(0, 11)),
            min_size=3,
            max_size=4,
        ),
    )
    @pytest.mark.slow
    def test_chain(self, x, steps):
        def chain(x):
            for name, dim, n in steps:
                x = OPS[name](x.swapaxes(1, dim), n).swapaxes(1, dim)
            return x

        check(chain, x, tol=1e-4)
