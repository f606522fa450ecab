import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jshard
from tests.support import LOPSIDED, assert_close, moved, normal, on, poison, split, whole


class MapShardsTest(parameterized.TestCase):
    def test_pointwise_function_keeps_the_sizes(self):
        out = jshard.map_shards(lambda shard, x: x + 1, split(np.arange(5), (3, 2)))
        self.assertEqual((out.sizes(0), out.padded.tolist()), ((3, 2), [1, 2, 3, 4, 5, 0]))

    @parameterized.parameters(("zeros", "constant"), ("edge", "edge"), ("periodic", "wrap"))
    def test_stencil_with_corners_and_a_wide_halo(self, boundary, mode):
        stencil = lambda u, w: (u[:-10, 2:, 1:] + u[10:, :-2, :-1] ** 2) * w

        def ours(x, w):
            halo = {0: (4, 6), 1: 1, -1: (1, 0)}
            return jshard.map_shards(lambda _, *b: stencil(*b), x, w, halo=halo, boundary=boundary)

        def theirs(x, w):
            return stencil(jnp.pad(x, ((4, 6), (1, 1), (1, 0)), mode), w)

        def with_gradients(f):
            return jax.jit(lambda *a: (f(*a), jax.grad(lambda a: (f(*a) ** 2).sum())(a)))

        x = poison(jshard.shard(normal(17, 5, 3), on((4, 2), "x", "y"), {0: LOPSIDED, 1: (1, 4)}))
        assert_close(
            with_gradients(ours)(x, normal(3)), with_gradients(theirs)(whole(x), normal(3))
        )

    def test_block_and_shard(self):
        def fn(shard, u):
            self.assertEqual((u.shape, shard.mask.shape), ((5, 2), (3, 1)))
            facts = jnp.array([shard.offsets[0], shard.sizes[0], shard.sizes[1], shard.mask.sum()])
            return jnp.tile(u[:, 0], (3, 1)), jnp.tile(facts, (3, 1))

        x = split(np.arange(1, 6).repeat(2).reshape(5, 2), (2, 3))
        blocks, facts = jshard.map_shards(fn, x, halo={0: 1})
        self.assertEqual(whole(blocks)[[0, 2]].tolist(), [[0, 1, 2, 3, 0], [2, 3, 4, 5, 0]])
        self.assertEqual(whole(facts)[[0, 2]].tolist(), [[0, 2, 2, 2], [2, 3, 2, 3]])

    def test_operands_of_other_ranks_and_plain_ones(self):
        x, scale, plain = split(normal(17, 3)), split(normal(17)), normal(17, 1)
        out = jshard.map_shards(lambda _, x, s, p: x * s[:, None] + p, x, scale, plain)
        assert_close(out, whole(x) * whole(scale)[:, None] + plain)

    def test_run_time_sizes(self):
        x = jshard.shard(normal(17, 3), on(4, "x"), jshard.Dynamic("points", 9, LOPSIDED))
        gradient = jax.grad(lambda x: jshard.map_shards(lambda _, u: u**2, x).sum())(x)
        assert_close(gradient, 2 * whole(x))

    def test_only_the_halo_moves(self):
        fn = jax.jit(lambda x: jshard.map_shards(lambda _, u: u[2:], x, halo={0: 1}))
        compiled = fn.lower(split(normal(41, 3), (11, 10, 10, 10))).compile()
        self.assertEqual(moved(compiled), {"collective-permute": 2 * 12})

    def test_bad_input(self):
        x, same = split(normal(17, 3)), lambda shard, u, *others: u
        with self.assertRaisesRegex(ValueError, "'mirror'"):
            jshard.map_shards(same, x, boundary="mirror")
        with self.assertRaisesRegex(ValueError, "dim 0 is -1"):
            jshard.map_shards(same, x, halo={0: -1})
        with self.assertRaisesRegex(ValueError, r"\(11, 3\).*without the halo"):
            jshard.map_shards(same, x, halo={0: 1})
        with self.assertRaises(jshard.ShardAlignmentError):
            jshard.map_shards(same, x, jshard.reshard(x))

    def test_in_any_program_with_weights_that_it_closes_over(self):
        def loss(w, x):
            step = lambda _, u: jnp.tanh(u[2:] - u[:-2]) @ w
            return (jshard.map_shards(step, 2 * x, halo={0: 1}, boundary="edge") ** 2).sum()

        def reference(w, x):
            u = jnp.pad(2 * x, ((1, 1), (0, 0)), "edge")
            return ((jnp.tanh(u[2:] - u[:-2]) @ w) ** 2).sum()

        w, x, gradient = normal(3, 2), split(normal(17, 3)), jax.grad(loss, (0, 1))
        expected = jax.grad(reference, (0, 1))(w, whole(x))
        for wrap in (jshard.jit, jax.jit, lambda fn: fn):
            assert_close(wrap(gradient)(w, x), expected)
        assert_close(gradient(w, whole(x)), expected)
        many = jax.vmap(loss, (0, None))(np.stack([w, -w]), x)
        assert_close(many, jnp.stack([reference(w, whole(x))] * 2))
