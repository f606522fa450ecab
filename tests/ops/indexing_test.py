import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jshard
from jshard import ops
from tests.support import LOPSIDED, assert_close, check, normal, on, poison, split

EDGES = (1, 6, 0, 4)
INDICES = np.array([16, 3, -1, 3, 25, 7, -20, 1, 3, 13, 7], np.int32)


def overwritten(x, indices, updates):
    x = np.array(x)
    for i, row in zip(indices.ravel(), updates.reshape(indices.size, -1)):
        if -len(x) <= i < len(x):
            x[i] = row
    return x


class ValuesTest(parameterized.TestCase):
    def test_called_directly(self):
        x, u = normal(17, 3), normal(11, 3)
        # The padding of these indices is zero, and no true index is.
        args = split(x), jshard.shard(INDICES, on(4, "x"), EDGES), split(u, EDGES)
        at = jnp.asarray(x).at[INDICES]
        assert_close(ops.take(*args[:2]), at.get())
        for op, expected in [
            (ops.scatter_add, at.add(u)),
            (ops.scatter_max, at.max(u)),
            (ops.scatter_min, at.min(u)),
            (ops.scatter_update, overwritten(x, INDICES, u)),
        ]:
            out = op(*args)
            assert_close(out, expected)
            self.assertEqual(out.layout, args[0].layout)
            assert_close(op(x, INDICES, u), expected)

    @parameterized.named_parameters(
        ("both_dims", ("x", "y"), ("y",)), ("second_dim", (None, "x"), ("x",))
    )
    def test_last_update_wins_and_gets_the_gradient(self, index_spec, operand_spec):
        indices = np.random.default_rng(0).integers(0, 5, (3, 7)).astype(np.int32)
        x, u = normal(6, 2), normal(3, 7, 2)
        sharded = [
            poison(jshard.shard(a, on((2, 2), *spec)))
            for a, spec in [(x, operand_spec), (indices, index_spec), (u, index_spec)]
        ]
        assert_close(ops.scatter_update(*sharded), overwritten(x, indices, u))
        grad = jax.grad(lambda u: ops.scatter_update(*sharded[:2], u).sum())(sharded[2])
        winners = overwritten(np.full((6, 1), -1), indices, np.arange(21))
        np.testing.assert_array_equal(np.asarray(grad)[..., 0].ravel(), np.isin(range(21), winners))

    @parameterized.parameters("sum", "mean", "max")
    def test_pending_operand_stays_pending(self, kind):
        x = jshard.from_shards([normal(17, 3, seed=s) for s in range(4)], on(4), {"x": kind})
        kernels = [ops.scatter_update, ops.scatter_add] + [ops.scatter_max] * (kind == "max")

        def fn(x, i, u):
            whole = INDICES, normal(11, 3)
            return [op(x, *args) for op in kernels for args in (whole, (i, u))]

        out = check(fn, x, split(INDICES, EDGES), split(normal(11, 3), EDGES), grad=False)
        self.assertEqual([y.layout.partial for y in out], [{"x": kind}] * 2 * len(kernels))

    def test_empty_and_scalar_indices(self):
        x, none = split(normal(17, 3)), split(INDICES[:0], (0,) * 4)
        self.assertEqual(ops.take(x, none).shape, (0, 3))
        assert_close(ops.scatter_add(x, none, normal(0, 3)), normal(17, 3))
        assert_close(ops.take(x, -2), normal(17, 3)[-2])
        self.assertEqual(ops.scatter_update(x, 3, 0.0).sizes(0), LOPSIDED)

    def test_plain_arrays_with_explicit_axes(self):
        arrays = normal(16, 3), INDICES[:8], normal(8, 3)
        x, i, u = jax.device_put(arrays, on(4, "x"))
        assert_close(ops.take(x, i), ops.take(*arrays[:2]))
        out = ops.scatter_add(x, i, u)
        assert_close(out, ops.scatter_add(*arrays))
        self.assertTrue(out.sharding.is_equivalent_to(x.sharding, 2))


class ErrorsTest(absltest.TestCase):
    def test_indices_misaligned_with_updates(self):
        args = split(normal(4), (2, 2)), split(np.arange(3), (2, 1)), split(normal(3), (1, 2))
        message = r"(?s)scatter_add.*indices.*\(2, 1\).*updates.*\(1, 2\)"
        with self.assertRaisesRegex(jshard.ShardAlignmentError, message):
            ops.scatter_add(*args)
        check(ops.scatter_add, *args, grad=False, on_misaligned="reshard")

    def test_features_misaligned(self):
        x, u = split(normal(5, 4), (3, 1), dim=1), split(normal(2, 3, 4), (1, 3), dim=2)
        message = r"(?s)scatter_update.*operand.*dim 1.*\(3, 1\).*updates.*dim 2.*\(1, 3\)"
        with self.assertRaisesRegex(jshard.ShardAlignmentError, message):
            ops.scatter_update(x, np.zeros((2, 3), int), u)

    def test_bad_shapes_and_dtypes(self):
        x = split(normal(17, 3))
        with self.assertRaisesRegex(ValueError, r"shape \(11, 3\).*rank 1 and not 2.*dim 1"):
            ops.scatter_add(x, INDICES, normal(11))
        with self.assertRaisesRegex(ValueError, "dim 1 should have length 3"):
            ops.scatter_max(x, INDICES, normal(11, 4))
        with self.assertRaisesRegex(TypeError, "integer indices, got float32"):
            ops.take(x, normal(2))
        with self.assertRaisesRegex(ValueError, "got a scalar"):
            ops.take(1.0, INDICES)
