"""Values made inside a program are born sharded, even where their length is ambiguous."""

import re

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized
from flax import linen
from jax import lax

import jshard
from tests.support import assert_close, normal, split, whole


def history(u, key):
    return jax.grad(lambda u: lax.scan(lambda u, _: (u * u, u), u, length=2)[1].mean())(u)


def forcing(u, key):
    inner, noise = u[1:], jax.random.normal(key, (2, 16, 17))
    return lax.scan(lambda u, e: (u * e, None), inner, noise)[0]


def dropout(u, key):
    step = lambda u, key: (u * jax.random.bernoulli(key, 0.5, u.shape), None)
    return jax.grad(lambda u: lax.scan(step, u, jax.random.split(key))[0].sum())(u)


def masked_mean(u, key):
    mask = jax.random.bernoulli(key, 0.5, u.shape)
    return (u * mask).sum() / mask.sum()


def branch(u, key):
    return u * lax.cond(u.sum() > 0, lambda: jnp.eye(17), lambda: jnp.tri(17))


def barrier(u, key):
    return u * lax.optimization_barrier(jnp.tri(17))


class BornTest(parameterized.TestCase):
    @parameterized.parameters(history, forcing, dropout, masked_mean, branch, barrier)
    def test_no_device_holds_a_whole_square_field(self, fn):
        args = split(normal(17, 17)), jax.random.key(0)
        compiled = jshard.jit(fn, on_gather="raise").lower(*args).compile()
        self.assertEmpty(re.findall(r"[\[,]1[67],17\]", compiled.as_text()))
        assert_close(compiled(*args), jax.jit(fn)(*whole(args)))

    @parameterized.parameters(3, 17)
    def test_new_weights_are_not_split_like_the_rows(self, features):
        def create(key, x):
            params = linen.Dense(17).init(key, x)
            return params, jax.tree.map(jnp.zeros_like, params)

        state = jshard.jit(create).eval_shape(jax.random.key(0), split(normal(17, features)))
        leaves = jax.tree.leaves(state)
        self.assertEqual({type(x) for x in leaves}, {jax.ShapeDtypeStruct})


if __name__ == "__main__":
    absltest.main()
