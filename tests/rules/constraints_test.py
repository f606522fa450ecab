"""``with_sharding_constraint`` inside a program."""

import re

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax import lax

import jshard
from jshard.testing import poison
from tests.support import assert_close, moved, normal, on, whole


def constrain(x, *spec):
    return lax.with_sharding_constraint(x, on((4, 2), *spec, auto=True))


class ConstraintTest(absltest.TestCase):
    def run_with(self, fn):
        """The result for a field that is split over "y", which must match the one-device result."""
        x = poison(jshard.shard(normal(17, 6), on((4, 2), "y", auto=True), (11, 6)))
        compiled = jshard.jit(lambda x: fn(x, constrain), on_gather="raise").lower(x).compile()
        assert_close(out := compiled(x), fn(jnp.asarray(whole(x)), lambda x, *_: x))
        return out, moved(compiled)

    def test_an_ensemble_is_split_over_its_own_axis_too(self):
        def ensemble(x, constrain):
            noise = jax.random.normal(jax.random.key(0), (7, *x.shape))
            return jnp.sin(constrain(x + noise, "x", "y")), x * constrain(noise, "x", "y")

        outputs, traffic = self.run_with(ensemble)
        self.assertEqual([y.layout.spec for y in outputs], [jax.P("x", "y", None)] * 2)
        self.assertEqual([y.sizes(1) for y in outputs], [(11, 6)] * 2)
        self.assertEqual(traffic, {})

    def test_a_mesh_axis_moves_to_another_dim(self):
        out, traffic = self.run_with(lambda x, constrain: constrain(jnp.sin(x), None, "y"))
        self.assertEqual((out.layout.spec, list(traffic)), (jax.P(None, "y"), ["all-to-all"]))

    def test_it_never_gathers(self):
        outputs, traffic = self.run_with(lambda x, constrain: (constrain(x), constrain(x, "x")))
        self.assertEqual([y.sizes(0) for y in outputs], [(11, 6)] * 2)
        self.assertEqual(traffic, {})

    def test_the_gradient(self):
        def gradient(x, constrain):
            members = lambda x: constrain(x * jnp.arange(7.0)[:, None, None], "x", "y")
            return jax.grad(lambda x: jnp.sin(members(x)).var(0).mean())(x)

        out, traffic = self.run_with(gradient)
        self.assertEqual((out.sizes(0), list(traffic)), ((11, 6), ["all-reduce"]))

    def test_a_pairwise_value_is_stored_as_asked(self):
        def pairs(x, constrain):
            scores = x @ x[2:].T
            by_columns, batch = constrain(scores, None, "y"), jnp.stack([x, -x]) @ x.T
            both = constrain(scores, "x", "y"), constrain(scores, "y", "x"), constrain(batch, "y")
            loss = lambda x: jnp.sin(jnp.sort(constrain(x @ x.T, None, "y"), 0)).sum()
            return by_columns, jax.nn.softmax(by_columns).T, *both, jax.grad(loss)(x)

        outputs, traffic = self.run_with(pairs)
        specs = [(None, "y"), ("y", None), ("x", "y"), ("y", "x"), ("y", None, None), ("y", None)]
        self.assertEqual([tuple(y.layout.spec) for y in outputs], specs)
        self.assertNotIn("all-gather", traffic)
        _, traffic = self.run_with(lambda x, constrain: constrain(x @ x.T, None, "y"))
        self.assertEqual(list(traffic), ["collective-permute"])

    def test_a_stored_pairwise_value_and_its_gradient_with_an_empty_shard(self):
        def fn(x, constrain):
            stored = lambda x: jnp.sort(constrain(jnp.sin(x @ x.T), None, "x"), 0)
            return stored(x), jax.grad(lambda x: jnp.cos(stored(x) * jnp.arange(17)).sum())(x)

        x = poison(jshard.shard(normal(17, 6), on((4, 2), "x", auto=True), (5, 0, 9, 3)))
        found = jshard.jit(lambda x: fn(x, constrain), on_gather="raise")(x)
        assert_close(found, fn(jnp.asarray(whole(x)), lambda x, *_: x))

    def test_a_pairwise_value_that_is_only_reduced_is_not_stored(self):
        def compiled(*spec):
            attend = lambda x: jax.nn.softmax(constrain(x @ x.mT, *spec)) @ x
            x = jax.ShapeDtypeStruct((4, 9001, 8), jnp.float32)
            gradient = jax.grad(lambda x: jnp.sin(attend(x)).sum())
            return jshard.jit(gradient).lower(jshard.shard(x, on((4, 2), None, "x", auto=True)))

        usual, asked = compiled(None, "x").compile(), compiled("y", None, "x").compile()
        self.assertEqual(moved(asked), moved(usual))
        temp, expected = (c.memory_analysis().temp_size_in_bytes for c in (asked, usual))
        self.assertLessEqual(temp, expected)
        # Stored, the scores alone would take this much of each device.
        self.assertLess(temp, 4 * 9001**2 * 4 / 8)


class EnsembleTest(parameterized.TestCase):
    """The members go over the mesh axis "x", and the rows over "y"."""

    @parameterized.parameters(False, True)
    def test_keys_that_are_placed_split_the_members(self, auto):
        def member(key, x):
            step = lambda h, key: (h + jnp.roll(jax.random.normal(key, h.shape), 1, 0), h)
            return lax.scan(step, x, jax.random.split(key, 2))

        fn = jax.vmap(member, (0, None))
        x = poison(jshard.shard(normal(17, 6), on((4, 2), "y", auto=auto), (11, 6)))
        keys = jax.random.split(jax.random.key(0), 8)
        last, earlier = jshard.jit(fn)(jax.device_put(keys, on((4, 2), "x", auto=auto)), x)
        assert_close((last, earlier), fn(keys, whole(x)))
        self.assertEqual(last.padded.addressable_data(0).shape, (2, 11, 6))
        self.assertEqual(earlier.padded.addressable_data(0).shape, (2, 2, 11, 6))

    def test_out_sharding_splits_what_no_output_shows(self):
        def spread(x, w, spec):
            noise = jax.random.normal(jax.random.key(0), (8, *x.shape), out_sharding=spec)
            mixed = jnp.einsum("nc,ecd->end", x, w, out_sharding=spec)
            return jnp.sort(x + noise).var(0), jnp.sort(mixed).var(0)

        x, w = poison(jshard.shard(normal(17, 6), on((4, 2), "y"), (11, 6))), normal(8, 6, 6)
        with jax.set_mesh(x.layout.mesh):
            compiled = jshard.jit(lambda x, w: spread(x, w, jax.P("x"))).lower(x, w).compile()
            found = compiled(x, w)
        assert_close(found, spread(whole(x), w, None))
        sorted_shapes = re.findall(r"\[([\d,]+)\]\S* sort\(", compiled.as_text())
        self.assertEqual(set(sorted_shapes), {"2,11,6"})
