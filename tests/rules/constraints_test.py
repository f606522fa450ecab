"""``with_sharding_constraint``, ``out_sharding`` and JAX's other requests inside a program."""

import re

import jax
import jax.numpy as jnp
from absl.testing import parameterized
from jax import lax

import jshard
from jshard.testing import poison
from tests.support import assert_close, moved, normal, on, whole


def constrain(x, *spec):
    return lax.with_sharding_constraint(x, on((4, 2), *spec, auto=True))


class ConstraintTest(parameterized.TestCase):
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

    def test_an_inner_jit_and_device_put_are_constraints(self):
        def fn(x, given):
            s = on((4, 2), None, "y", auto=True) if given is constrain else None
            jits = jax.jit(jnp.sin, in_shardings=s), jax.jit(jnp.cos, out_shardings=s)
            return *(f(x) for f in jits), jax.device_put(-x, s), jax.device_put(x @ x[1:].T, s)

        outputs, _ = self.run_with(fn)
        self.assertEqual([y.layout.spec for y in outputs], [jax.P(None, "y")] * 4)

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

    @parameterized.parameters(("x", (5, 0, 9, 3), (5, 0, 9, 3)), ("y", (11, 6), (5, 4, 4, 4)))
    def test_a_pairwise_value_that_is_split_along_both_dims(self, axis, sizes, asked):
        def fn(x, constrain):
            summed = lambda x, *spec: jnp.cumsum(constrain(x @ x.T, *spec), 1) / 9
            attend = lambda x: (jax.nn.softmax(summed(x, "y", "x") + x @ x.T) @ x).max(1).sum()
            return summed(x, "x", "y") @ x, jax.grad(attend)(x)

        x = poison(jshard.shard(normal(17, 2), on((4, 2), axis, auto=True), sizes))
        found = jshard.jit(lambda x: fn(x, constrain), on_gather="raise")(x)
        assert_close(found, fn(jnp.asarray(whole(x)), lambda x, *_: x))
        # The product has its rows over "x", as the constraint asks.
        self.assertEqual([y.sizes(0) for y in found], [asked, sizes])

    def test_no_device_holds_more_of_a_pairwise_value_than_asked(self):
        x = jshard.shard(jax.ShapeDtypeStruct((9001, 8), jnp.float32), on((4, 2), "y", auto=True))
        compiled = jshard.jit(lambda x: constrain(x @ x.T, "x", "y")).lower(x).compile()
        memory = compiled.memory_analysis()
        self.assertLess(memory.output_size_in_bytes + memory.temp_size_in_bytes, 1.2 * 9001**2 / 2)

    def test_a_constraint_on_a_small_pairwise_value_leaves_a_large_operand_split(self):
        typed = (jax.ShapeDtypeStruct((n, 512), jnp.float32) for n in (64, 100_000))
        q, x = (jshard.shard(y, on((4, 2), ("x", "y"), auto=True)) for y in typed)
        compiled = jshard.jit(lambda q, x: constrain(q @ x.T, "x", "y")).lower(q, x).compile()
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 2.5 * x.nbytes / 8)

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


class OutShardingTest(parameterized.TestCase):
    """Under Explicit axes, for rows that are split over "x"."""

    def setUp(self):
        super().setUp()
        self.x = poison(jshard.shard(normal(16, 12), on((4, 2), "x"), (5, 0, 8, 3)))

    def run_with(self, fn, *weights):
        """``fn(spec, x, *weights)``, where ``spec`` is `jax.P`, or gives ``None`` on one device."""
        with jax.set_mesh(self.x.layout.mesh):
            sharded = jshard.jit(lambda *args: fn(jax.P, *args), on_gather="raise")
            compiled = sharded.lower(self.x, *weights).compile()
            out = compiled(self.x, *weights)
        plain = (jnp.asarray(whole(x)) for x in (self.x, *weights))
        assert_close(out, fn(lambda *_: None, *plain))
        return out, moved(compiled)

    def test_it_moves_a_mesh_axis(self):
        def fn(spec, x, w):
            columns = spec(None, "x")
            reshard = jax.sharding.reshard if columns else lambda x, _: x
            return (
                jnp.einsum("ic,cd->id", x, w, out_sharding=columns),
                reshard(x, columns),
                x.at[jnp.arange(16)[::-1]].get(out_sharding=columns),
                x.reshape(16, 4, 3, out_sharding=columns)[..., 0],
                jnp.einsum("ic,jc->ij", x, x, out_sharding=columns),
                reshard(x @ x.T, spec("y", "x")),
            )

        outputs, traffic = self.run_with(fn, normal(12, 8))
        expected = [*[jax.P(None, "x")] * 5, jax.P("y", "x")]
        self.assertEqual([y.layout.spec for y in outputs], expected)
        self.assertNotIn("all-gather", traffic)

    def test_eagerly(self):
        with jax.set_mesh(self.x.layout.mesh):
            out = jax.sharding.reshard(self.x, jax.P(None, "x"))
        self.assertEqual(out.sizes(1), (3, 3, 3, 3))
        assert_close(out, whole(self.x))

    def test_gradients_are_split_like_their_arguments(self):
        def gradients(spec, x, w):
            product = lambda x, w: jnp.einsum("ic,cd->id", x, w, out_sharding=spec(None, "x"))
            loss = jax.checkpoint(lambda x, w: jnp.sin(product(x, w).cumsum(0)).sum())
            return jax.grad(loss, (0, 1))(x, w)

        (rows, weight), _ = self.run_with(gradients, normal(12, 8))
        self.assertEqual(rows.layout, self.x.layout)
        self.assertNotIsInstance(weight, jshard.ShardArray)
        loss = lambda x: jnp.sin(jax.sharding.reshard(x, jax.P(None, "x"))).sum()
        with jax.set_mesh(self.x.layout.mesh):
            found = jshard.jit(lambda x: (g := jax.grad(loss)(x), x - g)).eval_shape(self.x)
        self.assertEqual([y.layout for y in found], [self.x.layout] * 2)

    def test_the_types_of_weights_move_no_rows(self):
        def gradients(_, x, w, token):
            loss = lambda x, w: jnp.where(x[:, :1] > 1, 0, jax.nn.softmax(x @ w)).var(1).sum()
            return jnp.where(x > 0, token, jnp.where(x[:, :1] > 0, token, x)), jax.grad(
                loss, (0, 1)
            )(x, w)

        w = jax.device_put(normal(12, 8), on((4, 2), None, "x"))
        (masked, _), traffic = self.run_with(
            gradients, w, jax.device_put(normal(12), on((4, 2), "x"))
        )
        self.assertEqual(masked.layout, self.x.layout)
        self.assertContainsSubset(traffic, ["all-gather", "all-reduce"])

    def test_reshard_makes_the_type_of_a_weight_true(self):
        def fn(spec, x, w):
            return jax.sharding.reshard(x @ w, spec(None, "x")) if spec("x") else x @ w

        out, _ = self.run_with(fn, jax.device_put(normal(12, 8), on((4, 2), None, "x")))
        self.assertEqual(out.layout.spec, jax.P(None, "x"))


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
