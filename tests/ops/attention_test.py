import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from hypothesis import strategies as st
from jax import lax
from jax.extend import core
from jax.extend.random import threefry2x32_p
from jax.sharding import PartitionSpec as P

import jshard
from jshard.errors import RunTimeSizeError
from jshard.ops import attention
from jshard.ops.attention import dropout
from tests.ops.attention_reference import build, compare, dense, expected, inputs, placed, using
from tests.support import LOPSIDED, assert_close, mesh, moved, normal, on, split, with_gradients

KEY_SIZES = (1, 6, 0, 6)


def on_ring(query, key, value, query_sizes=LOPSIDED, key_sizes=KEY_SIZES):
    return split(query, query_sizes, 1), split(key, key_sizes, 1), split(value, key_sizes, 1)


class ArgumentsTest(parameterized.TestCase):
    def test_equals_jax_with_all_its_arguments(self):
        args = (*inputs(9, 11, heads=4, key_heads=2, value_features=4), normal(4, 9, 11))
        options = {
            "mask": (normal(2, 1, 9, 11) > 0) | np.eye(9, 11, dtype=bool),
            "scale": 0.3,
            "is_causal": True,
            "query_seq_lengths": np.array([9, 4], np.int32),
            "key_value_seq_lengths": np.array([10, 6], np.int32),
            "local_window_size": (4, 2),
            "return_residual": True,
        }
        values, gradients = zip(
            *(
                build(with_gradients(functools.partial(f, **options)), *args, jit=jax.jit)(*args)
                for f in (attention, jax.nn.dot_product_attention)
            )
        )
        assert_close(*values)
        assert_close(*gradients)

    def test_ring_with_every_kind_of_mask(self):
        bias = normal(4, 17, 13)
        bias[0, 3], bias[1, 4, :2] = -np.inf, -np.inf
        segments = tuple(np.arange(n, dtype=np.int32) // 6 for n in (17, 13))

        def use(attend, query, key, value, scale, bias, mask, ours, theirs):
            lengths = {
                "query_seq_lengths": np.array([17, 11]),
                "key_value_seq_lengths": np.array([12, 0]),
            }
            options = {"scale": scale, "is_causal": True, "segment_ids": (ours, theirs)}
            return attend(query, key, value, bias, mask, **options, **lengths)

        out, gradients, _ = compare(
            use,
            *on_ring(*inputs(17, 13, heads=4, key_heads=2)),
            np.float32(0.4),
            split(bias, KEY_SIZES, 2),
            split(normal(2, 1, 1, 13) > -1, KEY_SIZES, 3),
            split(segments[0]),
            split(segments[1], KEY_SIZES),
        )
        self.assertEqual(out.sizes(1), LOPSIDED)
        self.assertEqual([gradients[1].sizes(1), gradients[-1].sizes(2)], [KEY_SIZES] * 2)
        self.assertFalse(np.asarray(out)[1].any() or np.asarray(out)[0, 3, 0].any())

    def test_bfloat16_sums_in_float32(self):
        # A running total in bfloat16 would stop growing at 256.
        query, key, value = (x.astype(jnp.bfloat16) for x in inputs(17, 3000, batch=1))
        args = on_ring(query / 8, key, value + 3, key_sizes=(1, 1999, 0, 1000))
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            out = attention(*args)
        self.assertEqual(out.dtype, jnp.bfloat16)
        exact = jax.jit(dense)(*(np.asarray(x).astype(np.float32) for x in args))
        np.testing.assert_allclose(np.asarray(out).astype(np.float32), exact, rtol=2**-8)

    def test_no_keys_give_zeros(self):
        np.testing.assert_array_equal(attention(*inputs(3, 0)), np.zeros((2, 3, 2, 3)))

    def test_dropout_counts_past_32_bits(self):
        row, column, columns = np.uint32([3, 70_000, 2**31]), np.uint32([5, 9, 2**20]), 2**21 + 7
        high, low = np.divmod(row.astype(np.uint64) * columns + column, 2**32)
        seed = np.uint32([[1] * 3, [2] * 3])
        left, right = threefry2x32_p.bind(*seed, high.astype(np.uint32), low.astype(np.uint32))
        uniform = (np.asarray(left) ^ np.asarray(right)) / 2**32
        for rate in (1 - uniform[2] - 1e-4, 1 - uniform[2] + 1e-4):
            found = dropout.keeps(seed, jnp.asarray(row), column, jnp.uint32(columns), rate)
            np.testing.assert_array_equal(found, uniform < 1 - rate)

    @parameterized.parameters(
        ({"query": normal(17, 4)}, r"\[\*batch, length, heads, features\]"),
        ({"query": normal(2, 17, 3, 4)}, "3 heads must be a multiple of the key's 2"),
        ({"query": normal(2, 17, 2, 5)}, "same batch and features"),
        ({"query": normal(2, 17, 2, 4, dtype=np.float16)}, "one floating dtype"),
        ({"value": normal(2, 12, 2, 3)}, "same batch, length and heads"),
        ({"mask": normal(17, 13)}, "additive mask as bias"),
        ({"bias": normal(17, 6)}, r"bias must broadcast to .* \(2, 2, 17, 13\)"),
        ({"query_seq_lengths": np.ones(3, int)}, "query_seq_lengths must broadcast"),
        ({"segment_ids": np.ones(17, int)}, "segment_ids must broadcast"),
        ({"local_window_size": (1, -1)}, "non-negative"),
        ({"scale": np.ones(2)}, "one number"),
        ({"dropout_rate": 0.1}, "needs dropout_rng"),
        ({"dropout_rate": 1.0}, r"in \[0, 1\)"),
        ({"implementation": "triton"}, "unknown implementation 'triton'"),
        ({"implementation": "cudnn"}, "takes bfloat16 or float16, got float32"),
    )
    def test_bad_input(self, changes, message):
        given = dict(zip(("query", "key", "value"), on_ring(*inputs(17, 13))))
        with self.assertRaisesRegex(ValueError, message):
            attention(**given | changes)


class LayoutsTest(parameterized.TestCase):
    def test_misaligned_operands_raise(self):
        query, key, value = inputs(17, 3, heads=4, key_heads=2)
        cases = {
            r"(?s)the key.*\(2, 1\).*the value.*\(1, 2\)": (
                (query, split(key, (2, 1), 1), split(value, (1, 2), 1))
            ),
            "(?s)the query.*the bias": (
                (split(query, (9, 8), 1), key, value, split(normal(17, 3), (8, 9)))
            ),
            "(?s)the key.*the mask": (
                (query, split(key, (2, 1), 1), value, None, split(np.ones(3, bool), (1, 2)))
            ),
            "(?s)the query.*the key": (split(query, (2, 0)), split(key, (1, 1)), value),
            r"query's heads.*\(3, 1\)": (split(query, (3, 1), 2), split(key, (1, 1), 2), value),
        }
        for message, args in cases.items():
            with self.assertRaisesRegex(jshard.ShardAlignmentError, message):
                attention(*args)

    def test_misaligned_operands_move_on_request(self):
        query, key, value = inputs(3, 5)
        args = query, split(key, (4, 1), 1), split(value, (0, 5), 1)
        assert_close(
            jshard.jit(attention, on_misaligned="reshard")(*args), jax.jit(dense)(query, key, value)
        )

    def test_latent_queries_move_no_keys(self):
        query, key, value = inputs(3, 900)
        sizes = (500, 0, 399, 1)
        out, _, traffic = compare(using(), query, split(key, sizes, 1), split(value, sizes, 1))
        self.assertNotIsInstance(out, jshard.ShardArray)
        self.assertEqual(list(traffic), ["all-reduce"])
        self.assertLess(traffic["all-reduce"], 3 * query.nbytes)

    def test_replicated_keys_move_only_their_gradients(self):
        query, key, value = inputs(17, 5)
        *_, traffic = compare(using(is_causal=True), split(query, dim=1), key, value)
        self.assertEqual(traffic, {"all-reduce": key.nbytes + value.nbytes})

    def test_batch_sequence_and_heads_on_three_axes(self):
        sizes = {0: (1, 2), 2: (2, 1)}
        args = [placed(x, (2, 2, 2), "y x z", sizes, auto=True) for x in inputs(7, 5, 3, 3)]
        compare(using(), *args, normal(7, 5))

    @pytest.mark.slow
    def test_sequences_over_different_axes_with_one_key_head(self):
        query, key, value = inputs(17, 13, heads=3, key_heads=1)
        compare(
            using(local_window_size=(6, 3)),
            placed(query, (2, 2, 2), ". y z", {1: (3, 14)}),
            *(placed(x, (2, 2, 2), ". yx", KEY_SIZES) for x in (key, value)),
        )

    def test_merged_batch_moves_nothing(self):
        def along_columns(attend, grid):
            lines = grid.reshape(-1, *grid.shape[2:])
            return attend(lines, lines, lines).reshape(grid.shape)

        self.assertEmpty(compare(along_columns, split(normal(2, 17, 5, 2, 4), dim=1))[-1])

    @pytest.mark.slow
    def test_long_causal_sequence_in_many_tiles(self):
        def use(attend, query, key, value, ids):
            return attend(query, key, value, is_causal=True, segment_ids=ids)

        sizes = (1001, 0, 333)
        args = on_ring(*inputs(1334, 1334, batch=1), sizes, sizes)
        compare(use, *args, split(np.int32(np.arange(1334) > 600), sizes))

    @pytest.mark.slow
    def test_window_moves_its_halo_and_drops_as_one_device(self):
        options = {"dropout_rate": 0.3, "dropout_rng": jax.random.key(1)}
        query, key, value = inputs(61, 61, batch=1)
        args = on_ring(query, key, value, (30, 0, 15, 16), (30, 0, 15, 16))
        *_, traffic = compare(using(local_window_size=(2, 1), **options), *args)
        # Three rows out, and their gradients back. The empty shard makes a second round of each.
        row = (key.nbytes + value.nbytes) // 61
        self.assertEqual(list(traffic), ["collective-permute"])
        self.assertLessEqual(traffic["collective-permute"], 2 * 2 * 3 * row)

    @parameterized.parameters(False, True)
    def test_tensor_parallel_heads_stay_split(self, auto):
        def use(attend, x, weights):
            heads = jnp.einsum("btc,chd->bthd", x, weights)
            return attend(heads, heads, heads).sum(2)

        weights = jax.device_put(normal(4, 4, 4) / 2, on((2, 2), None, "y", auto=auto))
        compare(use, placed(normal(2, 7, 4), (2, 2), ". x", auto=auto), weights)

    @pytest.mark.slow
    def test_plain_arrays_on_explicit_axes_use_the_ring(self):
        args = jax.device_put(inputs(8, 12, heads=4, key_heads=2), on((4, 2), None, "x", "y"))
        compiled = build(with_gradients(attention), *args, jit=jax.jit)
        self.assertEqual(list(moved(compiled)), ["collective-permute"])
        found = compiled(*args)
        self.assertEqual(found[0].sharding.spec[:3], (None, "x", "y"))
        assert_close(found, expected(using(), *args))

    def test_explicit_axis_that_cuts_through_groups_of_heads(self):
        query, key, value = inputs(3, 5, heads=8, key_heads=2)
        out = attention(jax.device_put(query, on(4, None, None, "x")), key, value)
        assert_close(out, jax.jit(dense)(query, key, value))

    def test_inside_shard_map(self):
        query, key, value = inputs(8, 5)
        specs = {"in_specs": (P(None, "x"), P(), P()), "out_specs": P(None, "x")}
        args = jax.device_put(query, on(4, None, "x")), key, value
        with jax.set_mesh(mesh(4)):
            found = build(with_gradients(jax.shard_map(attention, **specs)), *args, jit=jax.jit)(
                *args
            )
        assert_close(found, expected(using(), query, key, value))

    def test_stock_attention_needs_no_gather(self):
        args = on_ring(*inputs(17, 13, value_features=4))
        out = jshard.jit(jax.nn.dot_product_attention, on_gather="raise")(*args)
        assert_close(out, jax.jit(dense)(*map(np.asarray, args)))


class TransformationsTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_jvp(self):
        def pushed(attend, *args):
            return jax.jvp(
                functools.partial(attend, is_causal=True), args, jax.tree.map(jnp.sin, args)
            )

        args = (*on_ring(*inputs(17, 13)), normal(17, 13))
        found = build(functools.partial(pushed, attention), *args, on_gather="raise")(*args)
        assert_close(found, jax.jit(functools.partial(pushed, dense))(*map(np.asarray, args)))

    def test_vmap_in_remat_in_scan(self):
        def use(attend, x, memory):
            layer = jax.vmap(lambda x: attend(x, memory, memory))
            return lax.scan(jax.checkpoint(lambda x, _: (layer(x), None)), x, length=2)[0]

        compare(use, split(normal(3, 17, 2, 4), dim=1), split(normal(13, 2, 4), KEY_SIZES))

    def test_gradient_along_a_tangent_and_a_cotangent(self):
        def squared_norm(attend, x, direction):
            out, pull_back = jax.vjp(lambda x: attend(x, x, x), x)
            pushed = jax.jvp(lambda x: attend(x, x, x), (x,), (direction,))[1]
            return (pull_back(pushed + out)[0] ** 2).sum()

        x, direction = normal(5, 1, 2), normal(5, 1, 2, seed=1)
        found = [jax.grad(functools.partial(squared_norm, f), 1) for f in (attention, dense)]
        assert_close(*(jax.jit(f)(x, direction) for f in found))

    @pytest.mark.slow
    def test_gradient_of_a_tangent_on_the_ring(self):
        def use(attend, *args):
            options = {"is_causal": True, "dropout_rate": 0.2, "dropout_rng": jax.random.key(0)}
            direction = jax.tree.map(jnp.sin, args)
            return jax.jvp(functools.partial(attend, **options), args, direction)[1]

        args = on_ring(*inputs(7, 6, batch=1, key_heads=1), (5, 0, 2), (1, 5, 0))
        compare(use, *args, split(normal(2, 1, 6), (1, 5, 0), 2), tol=5e-5)

    @pytest.mark.slow
    def test_third_derivative_by_reverse_and_forward_mode(self):
        def third(attend, x):
            force = jax.grad(lambda x: attend(x, x, x)[0, 0, 0])
            return jax.jvp(jax.grad(lambda x: (force(x) ** 2).sum()), (x,), (jnp.cos(x),))[1]

        x = normal(4, 1, 2)
        found = [jax.jit(functools.partial(third, f))(x) for f in (attention, dense)]
        assert_close(*found, 5e-5)


class CostTest(parameterized.TestCase):
    def test_memory_is_linear_and_each_block_goes_round_once(self):
        def compiled(tokens):
            x = jshard.shard(jax.ShapeDtypeStruct((1, tokens, 4, 64), np.float32), on(8, None, "x"))
            return build(with_gradients(attention), x, x, x)

        tokens = 40_990
        program, block = compiled(tokens), -(-tokens // 8) * 4 * 64 * 4
        self.assertLess(program.memory_analysis().temp_size_in_bytes, 14 * block)
        self.assertEqual(moved(program), {"collective-permute": 2 * (7 + 8 + 8) * block})

    def test_second_derivatives_take_linear_memory(self):
        x = jshard.shard(jax.ShapeDtypeStruct((1, 80_003, 1, 16), np.float32), on(8, None, "x"))
        curvature = lambda x: jax.jvp(jax.grad(lambda x: attention(x, x, x).sum()), (x,), (x,))[1]
        program = build(curvature, x, on_gather="raise")
        self.assertEqual(list(moved(program)), ["collective-permute"])
        # One block of scores would be 625 times a block of rows.
        self.assertLess(program.memory_analysis().temp_size_in_bytes, 50 * 10_001 * 16 * 4)

    def test_masked_blocks_are_skipped(self):
        # A block that was computed and then masked would give 0 * NaN.
        query, key, value = inputs(batch=1)
        value[:, 14:] = np.nan
        args = on_ring(query, key, value, key_sizes=LOPSIDED)
        options = [{"is_causal": True}, {"mask": np.arange(17) < 14}]
        for out in build(lambda *x: [attention(*x, **o) for o in options], *args)(*args):
            self.assertTrue(np.isfinite(np.asarray(out)[:, :14]).all())

    def test_no_transfer_waits_for_the_compute_beside_it(self):
        traced = jshard.jit(with_gradients(attention)).trace(*on_ring(*inputs(17, 13)))

        def loops(jaxpr):
            for eqn in jaxpr.eqns:
                for inner in core.jaxprs_in_params(eqn.params):
                    yield from [inner] * (eqn.primitive.name in ("scan", "while"))
                    yield from loops(inner)

        sent = [
            set(eqn.invars) <= set(body.invars)
            for body in loops(traced.jaxpr)
            for eqn in body.eqns
            if eqn.primitive.name == "ppermute"
        ]
        self.assertEqual(sent, [True] * 6)


def step(attend, query, key, value, mask, cotangent, **options):
    out, pull_back = jax.vjp(
        lambda *x: attend(*x, mask=mask[:, None, None], is_causal=True, **options),
        query,
        key,
        value,
    )
    return out, *pull_back(cotangent)


class RunTimeSizesTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_one_compilation_serves_any_sizes(self):
        full = (*inputs(20, 20, heads=4, key_heads=2), normal(2, 20) > -1, normal(2, 20, 4, 3))
        names = ("queries", "keys", "keys", "keys", "queries")

        def sharded(sizes):
            return [
                placed(x[:, : sum(sizes[name])], 4, ". x", jshard.Dynamic(name, 5, sizes[name]))
                for x, name in zip(full, names)
            ]

        ours = build(functools.partial(step, attention), *sharded(dict.fromkeys(names, (5,) * 4)))
        theirs = jax.jit(functools.partial(step, dense))
        sizes = st.tuples(*[st.integers(0, 5)] * 4).filter(sum)

        @hypothesis.settings(max_examples=15, deadline=None, derandomize=True, database=None)
        @hypothesis.given(sizes, sizes)
        def check(query_sizes, key_sizes):
            found = ours(*sharded({"queries": query_sizes, "keys": key_sizes}))
            lengths = {
                "query_seq_lengths": np.array([sum(query_sizes)]),
                "key_value_seq_lengths": np.array([sum(key_sizes)]),
            }
            for x, y in zip(found, theirs(*full, **lengths)):
                assert_close(x, np.asarray(y)[:, : x.shape[1]])

        check()

    def test_latent_queries_with_dropout(self):
        query, key, value = inputs(3, 13)
        points = jshard.Dynamic("points", 7, KEY_SIZES)
        use = using(dropout_rate=0.4, dropout_rng=jax.random.key(2), broadcast_dropout=True)
        compare(use, query, *(placed(x, 4, ". x", points) for x in (key, value)))

    def test_dense_mask_names_the_way_out(self):
        x = placed(normal(17, 2, 4), 4, "x", jshard.Dynamic("points", 9))
        fn = lambda x: attention(x, x, x, mask=jnp.tri(x.shape[0], dtype=bool))
        with self.assertRaisesRegex(RunTimeSizeError, "'points'.*Use is_causal"):
            jshard.jit(fn)(x)
