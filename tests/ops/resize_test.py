import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest

import jshard
from tests.support import assert_close, check, normal, on, poison, split, traffic, whole


class ResizeTest(absltest.TestCase):
    def test_equals_jax_on_plain_arrays(self):
        x = normal(17, 6)
        cases = [
            (shape, method, antialias)
            for shape in ((40, 4), (3, 6))
            for method in ("linear", "cubic", "lanczos3", "cubic-pytorch", "area")
            for antialias in (True, False)
        ]
        ours, theirs = (
            jax.jit(lambda x, f=f: [f(x, *case) for case in cases])(x)
            for f in (jshard.ops.resize, jax.image.resize)
        )
        assert_close(ours, theirs)

    def test_values_and_gradients_on_two_mesh_axes(self):
        x = poison(
            jshard.shard(normal(17, 7, 2), on((4, 2), "x", "y"), {0: (5, 0, 9, 3), 1: (1, 6)})
        )
        cases = [((34, 5, 2), "linear"), ((4, 16, 2), "cubic"), ((30, 3, 2), "nearest")]
        out = check(lambda x: [jshard.ops.resize(x, *case) for case in cases], x)
        assert_close(out, [jax.image.resize(whole(x), *case) for case in cases])
        self.assertEqual(out[0].sizes(0), (10, 0, 18, 6))

    def test_gradient_under_vmap_equals_that_of_jax(self):
        def gradient(resize):
            each = jax.vmap(lambda x: resize(x, (7,), "cubic"), 1)
            return jax.grad(lambda x: jnp.sin(each(x)).sum())

        x = split(normal(17, 3))
        ours = jshard.jit(gradient(jshard.ops.resize))(x)
        assert_close(ours, gradient(jax.image.resize)(whole(x)))

    def test_moves_only_a_halo(self):
        x = jshard.shard(jax.ShapeDtypeStruct((721, 100), np.float32), on(8, "x"))
        moved = traffic(lambda x: jshard.ops.resize(x, (1442, 50), "cubic"), x)
        self.assertEqual(moved, {"collective-permute": 4 * 50 * 4})

    def test_stock_linear_resize_needs_no_gather(self):
        check(lambda x: jax.image.resize(x, (34, 3), "linear"), split(normal(17, 3)))

    def test_shape_as_an_array_and_narrow_integers_under_x64(self):
        with jax.enable_x64():
            out = jshard.ops.resize(split(np.arange(17, dtype=np.uint8)), np.array([5]), "linear")
        self.assertEqual((out.shape, out.dtype), ((5,), np.float32))

    def test_bad_lengths(self):
        for shape in [(-1, 3), (8.5, 3), 34]:
            with self.assertRaisesRegex(ValueError, "non-negative integer for each dim"):
                jshard.ops.resize(split(normal(17, 3)), shape, "linear")

    def test_wrong_rank(self):
        with self.assertRaisesRegex(ValueError, r"\(17, 3\) to \(34,\)"):
            jshard.ops.resize(split(normal(17, 3)), (34,), "linear")
