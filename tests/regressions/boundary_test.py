"""What crosses the boundary of `jshard.jit`: types, tree structures, mutations and errors."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from flax import nnx
from jax.sharding import PartitionSpec as P

import jshard
from tests.support import assert_close, check, mesh, normal, on, split

X = normal(17, 3)


def count(total, x):
    total[...] += x.sum()
    return total[...]


def store(total, x):
    total.set_value(x)


class BoundaryTest(parameterized.TestCase):
    def test_an_array_sharded_under_jit_has_the_structure_of_one_sharded_outside(self):
        place = lambda x: jshard.shard(x, P("x"))
        with jax.set_mesh(mesh(4)):
            assert_close(jax.tree.map(jnp.add, jshard.jit(place)(X), place(X)), 2 * X)

    def test_weak_types_survive(self):
        mask = jshard.jit(lambda x: jnp.where(x > 0, 1.0, 0.0))(split(X))
        self.assertEqual((mask * split(X.astype(jnp.bfloat16))).dtype, jnp.bfloat16)

    def test_disable_jit(self):
        with jax.disable_jit():
            assert_close(jshard.jit(lambda x: x - x.mean())(split(X)), X - X.mean())

    def test_gradient_of_a_row_with_run_time_sizes_under_x64(self):
        with jax.enable_x64(True):
            check(lambda x: x[-1], jshard.shard(X, on(4, "x"), jshard.Dynamic("points", 8)))

    def test_device_get_keeps_the_values(self):
        np.testing.assert_array_equal(np.asarray(jax.device_get(split(X))), X)

    def test_python_protocols(self):
        x = split(np.arange(17, dtype=np.int32))
        total = jshard.jit(jnp.sum, keep_partial=True)(x)
        self.assertEqual((f"{total:.1f}", complex(total), x.nbytes), ("136.0", 136, 68))
        assert_close(divmod(x, 5), divmod(jnp.arange(17), 5))
        with self.assertRaisesRegex(TypeError, "np.asarray"):
            _ = x == list(range(17))

    def test_masks(self):
        x, positive = split(X), X[:, 0] > 0
        assert_close((x[X > 0], x[jnp.asarray(positive)]), (X[X > 0], X[positive]))
        assert_close((x[x > 0], x[x[:, 0] > 0, 1:]), (X[X > 0], X[positive, 1:]))

    def test_maximum_of_a_float_without_infinities(self):
        check(lambda x: x.astype(jnp.float8_e4m3fn).max(0).astype(float), split(X), grad=False)

    @parameterized.parameters(count, store)
    def test_a_mutation_is_found_though_its_value_is_known_outside(self, fn):
        with self.assertRaisesRegex(ValueError, "mutated.*jshard.nn.jit"):
            jshard.jit(fn)(nnx.Variable(jnp.zeros(())), split(X))

    def test_a_mutated_argument_may_be_returned(self):
        fn = jshard.jit(lambda total, x: (count(total, x), total)[1])
        assert_close(fn(nnx.Variable(jnp.zeros(())), split(X))[...], X.sum())

    def test_run_time_sizes_against_a_fixed_length(self):
        x = jshard.shard(X, on(4, "x"), jshard.Dynamic("points", 8))
        with self.assertRaisesRegex(jshard.ShardAlignmentError, "'points'.*Dynamic"):
            jshard.jit(jnp.multiply)(x, split(X))
        with self.assertRaisesRegex(TypeError, "'points'.*Dynamic"):
            jshard.jit(jnp.multiply)(x, X)
        assert_close(x * X, X * X)
        self.assertRaises(jshard.ShardAlignmentError, lambda: x * split(X))


if __name__ == "__main__":
    absltest.main()
