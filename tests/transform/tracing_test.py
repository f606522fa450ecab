"""What runs under ``jax.jit`` on one device traces under ``jshard.jit``, on any kind of mesh."""

import contextlib
import importlib.util
import pathlib
import tempfile

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax import lax
from jax.sharding import PartitionSpec as P

import jshard
from tests.support import assert_close, mesh, normal, on, split

X = normal(17, 3)


def one_device_code(x, w):
    with jax.ensure_compile_time_eval():
        table = jnp.cumsum(jnp.arange(3.0))
        assert table[2] == 3
    assert jax.eval_shape(lambda y: y * w, x) == jax.ShapeDtypeStruct(x.shape, x.dtype)
    return x * table * w


def with_refs(x, w):
    total, rows = jax.new_ref(jnp.zeros(3)), jax.new_ref(x)
    rows[...] *= w
    rows[3] = w

    @jax.jit
    def add(ref, y):
        ref[...] += jnp.sin(y).sum(0)

    lax.fori_loop(0, 2, lambda i, _: add(total, rows[...] * i), None)
    return total[...], jax.freeze(rows)


class DefaultMeshTest(parameterized.TestCase):
    @parameterized.product(fn=[one_device_code, with_refs], auto=[False, True], ambient=[0, 1])
    def test_values_and_gradients(self, fn, auto, ambient):
        x, w = split(X, auto=auto), jax.device_put(normal(3), on(4, auto=auto))
        loss = lambda x, w: sum(jnp.sin(y).sum() for y in jax.tree.leaves(fn(x, w)))
        both = jax.value_and_grad(loss, (0, 1))
        with jax.set_mesh(mesh(4, auto=auto)) if ambient else contextlib.nullcontext():
            found = jshard.jit(both, on_gather="raise")(x, w)
        assert_close(found, jax.jit(both)(X, normal(3)))

    def test_refs_with_run_time_sizes_and_a_gradient_from_outside(self):
        flipped = jax.custom_vjp(lambda x: jax.new_ref(x)[...])
        flipped.defvjp(lambda x: (x, None), lambda _, g: (-3 * g,))

        def loss(x):
            ref = jax.new_ref(flipped(x))
            ref[...] *= x
            return ref[...].mean()

        x = jshard.shard(X, on(4, "x"), jshard.Dynamic("points", 8))
        assert_close(jax.value_and_grad(jshard.jit(loss))(x), jax.value_and_grad(loss)(X))

    def test_compile_time_evaluation_beside_split_weights(self):
        def fn(x, w):
            with jax.ensure_compile_time_eval():
                scale = float(jnp.arange(3.0).sum())
            return x @ w * scale

        w = jax.device_put(normal(3, 8), on((2, 2), None, "y"))
        x = jshard.shard(X, on((2, 2), "x"))
        assert_close(jshard.jit(fn)(x, w), X @ normal(3, 8) * 3)

    def test_compile_time_evaluation_of_a_sharded_array(self):
        x = split(X)

        def fn(w):
            with jax.ensure_compile_time_eval():
                return w * float(jshard.reshard(x, on(4, None, "x")).max() + x[1:].sum())

        assert_close(jax.jit(fn)(2.0), 2 * (X.max() + X[1:].sum()))

    def test_a_bare_spec_finds_the_mesh_of_the_arguments(self):
        step = jshard.jit(lambda x: lax.with_sharding_constraint(x.sum(0), P()))
        assert_close(step(split(X)), X.sum(0))

    def test_the_error_is_that_of_the_trace_which_got_further(self):
        def needs_mesh(x):
            x = jax.sharding.reshard(x, P())
            raise LookupError

        def needs_none(x):
            one_device_code(x, 1.0)
            raise LookupError

        for fn in (needs_mesh, needs_none):
            self.assertRaises(LookupError, jshard.jit(fn), split(X))


class LineTest(absltest.TestCase):
    def test_errors_inside_any_installed_library_name_the_users_line(self):
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "unheard_of-1.0.dist-info").mkdir()
            path = pathlib.Path(folder, "unheard_of.py")
            path.write_text(
                "import jax\n"
                "def show(x):\n    return jax.pure_callback(abs, x, x)\n"
                "def size(x):\n    return len(x)\n"
            )
            spec = importlib.util.spec_from_file_location("unheard_of", path)
            library = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(library)

            def show(x):
                return library.show(x)

            line = f"tracing_test.py:{show.__code__.co_firstlineno + 1}"
            with self.assertRaisesRegex(jshard.GatherError, f"`pure_callback` .*at .*{line}"):
                jshard.jit(show, on_gather="raise")(split(X))
            points = jshard.shard(X, on(4, "x"), jshard.Dynamic("points", 8))
            with self.assertRaisesRegex(TypeError, r"library.size\(x\).*tracing_test.py:\d+"):
                jshard.jit(lambda x: library.size(x))(points)


class JitOptionsTest(parameterized.TestCase):
    @parameterized.parameters(False, True)
    def test_out_shardings(self, auto):
        fn = lambda x: {"same": x, "whole": (x * 2, x[0]), "columns": x.T, "sum": x.sum(0)}
        wishes = {"same": None, "whole": P(), "columns": on(4, "x", auto=auto), "sum": P("x")}
        out = jshard.jit(fn, out_shardings=wishes, on_gather="raise")(split(X, auto=auto))
        assert_close(out, fn(X))
        self.assertEqual(out["same"].sizes(0), (5, 0, 9, 3))
        self.assertNotIsInstance(out["whole"][0], jshard.ShardArray)
        self.assertEqual([out[k].sizes(0) for k in ("columns", "sum")], [(1, 1, 1, 0)] * 2)

    def test_out_shardings_of_a_function_with_no_arguments(self):
        out = jshard.jit(lambda: jnp.arange(17), out_shardings=on(4, "x"))()
        self.assertEqual((out.sizes(0), out.tolist()), ((5, 4, 4, 4), list(range(17))))
        with self.assertRaisesRegex(TypeError, "out_shardings holds 'x'"):
            jshard.jit(jnp.sin, out_shardings="x")

    def test_eval_shape_and_clear_cache(self):
        traces = []
        step = jshard.jit(lambda x: (traces.append(1), x[1:], x.sum())[1:])
        rows, total = step.eval_shape(split(X))
        self.assertEqual((rows.shape, rows.sizes(0), total.shape), ((16, 3), (4, 0, 9, 3), ()))
        step.eval_shape(split(X))
        step.clear_cache()
        step.eval_shape(split(X))
        self.assertLen(traces, 2)

    def test_leaves_that_are_not_arrays_are_static(self):
        def fn(layer, x, mode):
            return {**layer, "w": layer["w"] * 2}, layer["activation"](x @ layer["w"]), mode

        step = jshard.jit(fn, static_argnames="mode")
        for activation in (jnp.tanh, jax.nn.relu):
            layer = {"w": normal(3, 2), "activation": activation, "name": "first"}
            new, y, mode = step(layer, split(X), ("a", "b"))
            self.assertEqual((new["activation"], new["name"]), (activation, "first"))
            self.assertEqual(mode, ("a", "b"))
            assert_close(y, activation(X @ normal(3, 2)))
        with self.assertRaisesRegex(TypeError, "set.*not hashable"):
            step({"w": {1}}, split(X), ())
