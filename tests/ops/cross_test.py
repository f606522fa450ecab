import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest

import jshard
from tests.support import assert_close, check, normal, on, poison, split, traffic, whole


class CrossTest(absltest.TestCase):
    def test_different_boundaries_raise_until_aligned(self):
        a = split(np.array([[1.0, 0, 0], [0, 1, 0]]), (0, 2))
        b = split(np.array([[0.0, 1, 0], [0, 0, 1]]), (1, 1))
        with self.assertRaisesRegex(jshard.ShardAlignmentError, r"(?s)cross.*\(0, 2\).*\(1, 1\)"):
            jshard.ops.cross(a, b)
        product = jshard.ops.cross(a, jshard.align(b, like=a))
        self.assertEqual(product.tolist(), [[0, 0, 1], [1, 0, 0]])

    def test_gradient_of_a_replicated_operand(self):
        a, w = split(np.arange(12.0).reshape(4, 3) ** 2, (2, 2)), jnp.array([[0.25, -0.5, 2]])
        outside = jax.grad(lambda w: jshard.ops.cross(a, w).sum())(w)
        inside = jshard.jit(jax.grad(lambda w, a: jshard.ops.cross(a, w).sum()))(w, a)
        self.assertEqual([outside.tolist(), inside.tolist()], [[[48, -88, 40]]] * 2)

    def test_whole_replicated_operand(self):
        a, b = normal(4, 3), normal(4, 3, seed=1)
        product = jshard.ops.cross(split(a, (3, 1)), b)
        self.assertEqual(product.sizes(0), (3, 1))
        assert_close(product, np.cross(a, b))

    def test_equals_jnp_cross(self):
        def products(cross, a, b, w):
            each = jax.vmap(jax.checkpoint(cross), (1, None))(a, w)
            return cross(a, b), cross(w, a), cross(a.T, b.T, axis=0), each

        a = poison(
            jshard.shard(normal(17, 4, 3), on((4, 2), "x", "y"), {0: (5, 0, 9, 3), 1: (1, 3)})
        )
        args = a, a[:, :, ::-1] * 2, normal(3)
        out = check(lambda *args: products(jshard.ops.cross, *args), *args)
        assert_close(out, products(jnp.cross, *whole(args)))

    def test_sharded_components(self):
        x = split(normal(8, 3), (1, 0, 2, 0), dim=1)
        check(lambda x: jshard.ops.cross(x, jnp.sin(x)), x)

    def test_moves_nothing(self):
        a = split(normal(17, 3))
        self.assertEqual(traffic(jshard.ops.cross, a, a), {})

    def test_wrong_component_count(self):
        with self.assertRaisesRegex(ValueError, r"\(17, 4\)"):
            jshard.ops.cross(split(normal(17, 4)), normal(4))
