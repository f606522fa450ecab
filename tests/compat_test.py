"""What `jshard.compat` assumes of JAX beyond its public API."""

from unittest import mock

import jax
import jax.numpy as jnp
from absl.testing import absltest

from jshard import compat
from jshard.layout import shape_guards, symbols
from tests.primitives import primitive


class AssumptionsTest(absltest.TestCase):
    def test_a_backward_pass_is_told_from_a_scope_of_its_name(self):
        scoped = jax.named_scope("transpose")(lambda x: jax.lax.sin(x))
        eqns = jax.make_jaxpr(jax.grad(scoped))(1.0).eqns
        found = {e.primitive.name: compat.transforms(e.source_info.name_stack) for e in eqns}
        self.assertEqual((found["cos"], found["mul"]), ({"jvp"}, {"jvp", "transpose"}))

    def test_a_lowering_for_export_is_told_by_its_options(self):
        lower = jax.stages.Traced.lower
        with mock.patch.object(jax.stages.Traced, "lower", autospec=True, side_effect=lower) as spy:
            jax.export.export(jax.jit(jnp.sin))(1.0)
            jax.jit(jnp.sin).trace(1.0).lower(lowering_platforms=("cpu",))
        found = [compat.lowers_for_export(call.kwargs) for call in spy.call_args_list]
        self.assertEqual(found, [True, False])

    def test_constant_folding_is_suspended(self):
        with jax.ensure_compile_time_eval(), compat.without_constant_folding():
            self.assertLen(jax.make_jaxpr(lambda: jax.lax.sin(1.0))().eqns, 1)

    def test_every_primitive_is_found(self):
        self.assertIs(compat.primitives()["sin"], jax.lax.sin_p)
        self.assertContainsSubset({"dim_as_value", "geqp3"}, compat.primitives())

    def test_the_function_behind_a_lowering_is_found(self):
        self.assertIs(compat.lowered_function(primitive(jnp.sin)), jnp.sin)
        self.assertIsNone(compat.lowered_function(jax.lax.sin_p))

    def test_the_option_for_names_in_the_cache_key_is_put_back(self):
        with compat.names_in_cache_key():
            self.assertTrue(jax.config.jax_compilation_cache_include_metadata_in_key)
        self.assertFalse(jax.config.jax_compilation_cache_include_metadata_in_key)

    def test_questions_about_our_symbols_are_seen_and_no_others(self):
        def ask(n):
            return [
                bool(n),
                n == 2,
                n != 3,
                n > -4,
                n >= -5,
                n < -6,
                n <= -7,
                jax.core.max_dim(n, 1),
            ]

        (theirs,), ours = jax.export.symbolic_shape("n"), symbols.symbol("points")
        for n, count in [(theirs, 0), (ours, 8)]:
            ledger = shape_guards.Ledger()
            with shape_guards.recording(ledger):
                self.assertEqual(ask(n), [True, False, True, True, True, False, False, n])
            self.assertLen(ledger.answers, count)

    def test_top_k_is_granted_its_rows_for_our_symbols_and_no_others(self):
        def best(n):
            return jax.eval_shape(lambda x: jax.lax.top_k(x, 3), jax.ShapeDtypeStruct((n,), "f4"))

        self.assertEqual(best(symbols.symbol("points"))[0].shape, (3,))
        self.assertRaisesRegex(Exception, "inconclusive", best, *jax.export.symbolic_shape("n"))

    def test_our_symbols_are_indexed_with_32_bits_and_no_others(self):
        def index_bits(n):
            jaxpr = jax.make_jaxpr(lambda x, i: x[i])(
                jax.ShapeDtypeStruct((n,), "f4"), jnp.arange(2)
            )
            return jaxpr.eqns[-1].invars[1].aval.dtype.itemsize * 8

        lengths = [17, symbols.symbol("points"), *jax.export.symbolic_shape("n")]
        with jax.enable_x64():
            self.assertEqual(list(map(index_bits, lengths)), [32, 32, 64])

    def test_the_text_of_an_expression_can_be_read(self):
        def length(n, m):
            return jax.core.min_dim(n**2 // m, 7 - n) - 2 * (n % m) * jax.core.max_dim(n, m)

        expression = length(symbols.symbol("lambda"), symbols.symbol("2 max"))
        found = symbols.fold(expression, {"lambda": 11, "2 max": 4}.get, symbols.INTEGERS)
        self.assertEqual(found, length(11, 4))
