import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jshard
from tests.support import LOPSIDED, check, mesh, normal, on, poison, split, traffic, with_gradients

EDGES = (1, 6, 0, 4)
# Repeats on and across shards, negative indices, and indices past both ends.
INDICES = np.array([16, 3, -1, 3, 25, 7, -20, 0, 3, 13, 7], np.int32)


def family(x, i, u):
    return (
        jnp.take(x, i, 0, fill_value=2.0),
        x.at[i].set(u),
        x.at[i].subtract(u, mode="clip"),
        jax.ops.segment_sum(u * x[i], i, x.shape[0]),
    )


class TracedIndicesTest(parameterized.TestCase):
    def test_every_kind_on_lopsided_sizes(self):
        def fn(x, i, u):
            fixed = lax.stop_gradient((x, u))
            others = fixed[0].at[i].multiply(fixed[1]), fixed[0].at[i].apply(jnp.cos)
            return *family(x, i, u), x.at[i].max(u), fixed[0].at[i].min(fixed[1]), *others

        out = check(fn, split(normal(17, 3)), split(INDICES, EDGES), split(normal(11, 3), EDGES))
        self.assertEqual([y.sizes(0) for y in out], [EDGES] + [LOPSIDED] * 7)

    @parameterized.named_parameters(
        ("features_and_indices_on_one_axis", (None, "x"), ("x",), ("x",)),
        ("rows_and_features_on_one_axis", ("x",), (), (None, "x")),
        ("rows_and_indices_on_two_axes", ("x",), ("y",), ("y",)),
        ("rows_over_both_axes", (("y", "x"),), ("x",), ("x", "y")),
    )
    def test_mesh_axes(self, *specs):
        arrays = normal(17, 3), INDICES, normal(11, 3)
        x, i, u = (poison(jshard.shard(a, on((2, 2), *s))) for a, s in zip(arrays, specs))
        out = check(lambda x, i, u: (x[i], x.at[i].add(u), x.at[i].set(u)), x, i, u, grad=False)
        self.assertEqual([y.layout for y in out[1:]], [x.layout] * 2)

    def test_run_time_sizes(self):
        def dynamic(a, name, sizes):
            return poison(jshard.shard(a, on(4, "x"), jshard.Dynamic(name, 10, sizes)))

        edges = dynamic(INDICES, "edges", EDGES), dynamic(normal(11, 3), "edges", EDGES)
        out = check(family, dynamic(normal(17, 3), "nodes", LOPSIDED), *edges)
        self.assertEqual(out[-1].sizes(0), LOPSIDED)

    def test_two_indexed_dims_and_windows(self):
        def fn(x, i):
            patch = jax.vmap(lambda a, b: lax.dynamic_slice(x, (a, b), (3, 2)))
            return x[i, i // 2], patch(i, i[::-1])

        x = jshard.shard(normal(17, 6), on((2, 2), "x", "y"), {0: (2, 15), 1: (5, 1)})
        check(fn, poison(x), poison(jshard.shard(INDICES, on((2, 2), ("x", "y")), EDGES)))

    def test_functions_built_on_indexing(self):
        def fn(x):
            knots, column = jnp.linspace(-3, 3, 9), x[:, 0]
            return jnp.interp(column, knots, knots**2), x[jnp.nonzero(column > 0, size=6)[0]]

        check(fn, split(normal(17, 3)), grad=False)

    def test_other_dtypes(self):
        def fn(x, i):
            keys = jax.vmap(jax.random.key)(x[:, 0].astype(int))
            flags, waves = x > 0, x * 1j
            found = flags.at[i].max(True), waves[i.astype(np.uint8)]
            return *found, jax.random.key_data(keys[i[:2]])

        check(fn, split(normal(17, 3) * 9), split(INDICES, EDGES), grad=False)

    def test_wide_indices_are_narrowed_as_on_one_device(self):
        with jax.enable_x64():
            i = split(np.array([2**32 + 1, 3, 2**31 + 5, 2**33]), (1, 0, 2, 1))
            check(lambda x, i: jnp.take(x, i, fill_value=2.0), split(normal(17)), i, grad=False)

    def test_unsharded_indexed_dims_need_no_communication(self):
        def fn(x, labels):
            chosen = x[jnp.arange(17), labels], jnp.take_along_axis(x, labels[:, None], 1)
            return *chosen, x.at[jnp.arange(17), labels].set(0.0), x[:, np.array([2, 0])]

        args = split(normal(17, 3)), split(np.arange(17) % 3)
        check(fn, *args)
        self.assertEmpty(traffic(with_gradients(fn), *args))

    def test_zeros_that_no_length_places(self):
        def fn(u, i):
            return [jax.ops.segment_sum(u, i, n) for n in (30, 8)] + [jnp.insert(u, 3, 1.0, 0)]

        long, pooled, inserted = check(fn, split(normal(11, 3), EDGES), split(INDICES, EDGES))
        self.assertEqual((long.sizes(0), inserted.sizes(0)), ((8, 8, 7, 7), (3, 3, 3, 3)))
        self.assertNotIsInstance(pooled, jshard.ShardArray)

    def test_embedding_table_stays_plain(self):
        def lookup(table, tokens):
            return table[tokens.reshape(-1)].reshape(2, 11, 3)

        def step(table, tokens):
            return table - jax.grad(lambda t: jnp.sin(lookup(t, tokens)).sum())(table)

        args = normal(17, 3), split(np.stack([INDICES, INDICES // 2]), EDGES, dim=1)
        self.assertNotIsInstance(check(step, *args, grad=False), jshard.ShardArray)
        self.assertEmpty(traffic(lookup, *args))
        self.assertEqual(traffic(step, *args), {"all-reduce": 17 * 3 * 4})
        pending = jshard.jit(jax.grad(lambda *a: lookup(*a).sum()), keep_partial=True)(*args)
        self.assertEqual(pending.layout.partial, {"x": "sum"})

    @parameterized.parameters(True, False)
    def test_no_device_holds_a_whole_array(self, sharded_indices):
        def fn(x, i):
            return jax.grad(lambda x: jnp.sin(jax.ops.segment_sum(x[1:][i], i, len(x))).sum())(x)

        x = jshard.shard(jax.ShapeDtypeStruct((8003, 64), np.float32), on(8, "x"))
        i = jax.ShapeDtypeStruct((8005,), np.int32)
        i = jshard.shard(i, on(8, "x")) if sharded_indices else i
        compiled = jshard.jit(fn, on_gather="raise").lower(x, i).compile()
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 8003 * 64 * 4)
        self.assertNotRegex(compiled.as_text(), r"f32\[800\d,(1,)?64\]")

    def test_program_size_does_not_grow_with_the_ring(self):
        def size(devices):
            x, i = (jshard.shard(a, on(devices, "x")) for a in (normal(170, 3), np.arange(203)))
            return jshard.jit(lambda x, i: x[i]).lower(x, i).as_text().count("stablehlo.")

        self.assertEqual(size(4), size(8))

    @hypothesis.settings(max_examples=12, derandomize=True, deadline=None, database=None)
    @hypothesis.given(st.integers(0, 2**16))
    @pytest.mark.slow
    def test_any_dimension_numbers(self, seed):
        rng = np.random.default_rng(seed)
        grid = mesh(2, 2, auto=seed % 2)
        # An indexed dim, a windowed one, a batch dim and a whole one, in any order.
        row, window, batch, full = map(int, rng.permutation(4))
        shape = rng.integers(2, 7, 4).tolist()
        sizes = [{window: 2, full: n}.get(d, 1) for d, n in enumerate(shape)]
        offsets = tuple(sorted(rng.choice(4, 2, replace=False).tolist()))
        numbers = offsets, (row,), (window, row), (batch,), (1,)
        indices = rng.integers(-1, 7, (5, shape[batch], 2)).astype(np.int32)
        mode = rng.choice(["clip", "fill", "promise_in_bounds"]).item()
        scatter = [lax.scatter, lax.scatter_add, lax.scatter_max, lax.scatter_mul][seed // 2 % 4]

        def anyhow(a, dims):
            first, second = rng.choice(dims, 2)
            axes = [(*"x" * int(d == first), *"y" * int(d == second)) for d in range(a.ndim)]
            sizes = {
                d: rng.multinomial(a.shape[d], rng.dirichlet([1] * 2 ** len(names)))
                for d, names in enumerate(axes)
                if names
            }
            return poison(
                jshard.shard(a, NamedSharding(grid, P(*(n or None for n in axes))), sizes)
            )

        def fn(x, i):
            dims = lax.GatherDimensionNumbers(*numbers)
            y = lax.gather(x, i, dims, sizes, mode=mode, fill_value=3.0)
            noise = jax.random.uniform(jax.random.key(0), y.shape)
            return y, scatter(x, i, y + noise, lax.ScatterDimensionNumbers(*numbers), mode=mode)

        check(fn, anyhow(normal(*shape), range(4)), anyhow(indices, [0]), grad=False)


class KnownIndicesTest(absltest.TestCase):
    SIZES = (50, 0, 90, 30)

    def test_a_ring_dim_that_competes_with_none_keeps_no_axis_from_the_others(self):
        def fn(x):
            i, j = jnp.indices(x.shape)
            return x.at[i - j // 5 + 2, j].add(x)

        check(fn, split(normal(17, 40)))

    def test_rows_stay(self):
        def fn(x):
            return (
                x.at[0:3].set(1),
                x.at[::2].set(x[1::2]),
                x.at[::2, ::2].multiply(2.0),
                x[np.array([3, 100, 169])],
                jax.image.resize(x, (340, 4), "nearest"),
                jnp.repeat(x, np.arange(170) % 3, 0),
            )

        x = split(normal(170, 8), self.SIZES)
        sizes = [y.sizes(0) for y in check(fn, x)]
        self.assertEqual(
            sizes, [self.SIZES] * 3 + [(1, 0, 1, 1), (100, 0, 180, 60), (49, 0, 90, 30)]
        )
        self.assertEmpty(traffic(fn, x))

    def test_nearest_resize_rounds_as_on_one_device(self):
        x = split(normal(22, 2), (3, 8, 0, 11))
        check(
            lambda x: [jax.image.resize(x, (n, 2), "nearest") for n in (41, 47, 55)], x, grad=False
        )

    def test_stencil_in_a_scan_moves_a_halo(self):
        def step(u, _):
            inner = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
            return u.at[1:-1, 1:-1].add(0.1 * inner).at[0].set(0.0), None

        def fn(u):
            return lax.scan(step, u, length=2)[0]

        u = poison(jshard.shard(normal(81, 77), on((2, 2), "x", "y"), {0: (31, 50), 1: (40, 37)}))
        self.assertEqual(check(fn, u).layout, u.layout)
        moved = traffic(fn, u)
        self.assertEqual(set(moved), {"collective-permute"})
        self.assertLessEqual(moved["collective-permute"], 2 * 12 * 50 * 4)

    def test_shuffled_rows_travel_once(self):
        order = np.arange(170)
        order[[0, 60, 169]] = 169, 0, 60

        def fn(x):
            return x[order], x.at[order[order % 7 != 1]].set(x[0] * 2)

        x = split(normal(170, 8), self.SIZES)
        check(fn, x)
        self.assertEqual(traffic(lambda x: x[order], x), {"collective-permute": 8 * 4})

    def test_out_of_range_and_crowded(self):
        def fn(x):
            ends = np.array([-300, 0, 0, 169, 400])
            window = lax.GatherDimensionNumbers((0, 1), (), (0,))
            past = lax.gather(x, np.array([169]), window, (2, 8), mode="fill", fill_value=1.0)
            return x[ends], x.at[ends].add(1.0), x.at[400].set(0.0), past, x[np.full(400, 60)]

        out = check(fn, split(normal(170, 8), self.SIZES), grad=False)
        self.assertEqual(out[-1].sizes(0), (100,) * 4)


class InPlaceTest(absltest.TestCase):
    def test_an_update_that_reads_other_rows_of_its_target(self):
        def sliced(x):
            y, one = jnp.sin(x.reshape(-1)).reshape(3, -1), jax.lax.optimization_barrier(1)
            return jax.lax.dynamic_update_slice_in_dim(y, -y[:2], one, 0).reshape(-1)

        def scattered(x):
            y = jnp.sin(x.reshape(-1)).reshape(3, -1)
            return y.at[1:].set(y[:-1] + 1).reshape(-1)

        for fn in (sliced, scattered):
            check(fn, split(normal(3, 6), (1, 1, 1, 1, 1, 1, 0, 0), 1), grad=False)
