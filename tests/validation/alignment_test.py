import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jshard
from jshard import ShardAlignmentError, validate_aligned_sharding
from tests.support import LOPSIDED, assert_close, check, normal, on, split, traffic, whole


class AlignmentTest(parameterized.TestCase):
    def test_message(self):
        a, b = split(np.eye(3)[:2], (0, 2)), split(np.eye(3)[1:], (1, 1))
        with self.assertRaises(ShardAlignmentError) as caught:
            jshard.jit(lambda left, right: left + right)(a, b)
        for part in (
            "add",
            "alignment_test.py:",
            "`left`",
            "`right`",
            "dim 0",
            "(0, 2)",
            "(1, 1)",
            "align",
        ):
            self.assertIn(part, str(caught.exception))
        b = jshard.align(b, like=a)
        self.assertEqual(
            [(a + b).tolist(), (a * b).tolist()], [[[1, 1, 0], [0, 1, 1]], [[0] * 3] * 2]
        )

    @parameterized.named_parameters(
        ("broadcast", ((3, 3), (2, 1)), ((3, 1), (1, 2))),
        ("rank", ((2, 3, 3), (2, 1), 1), ((3, 3), (1, 2))),
    )
    def test_broadcasting_is_checked(self, first, second):
        a, b = (split(normal(*shape), *rest) for shape, *rest in (first, second))
        self.assertRaises(ShardAlignmentError, lambda: a * b)
        self.assertRaises(ShardAlignmentError, validate_aligned_sharding, a, b)

    def test_message_outside_jit_has_the_line_too(self):
        with self.assertRaisesRegex(ShardAlignmentError, r"`mul` at .*alignment_test.py:\d+"):
            split(normal(2), (0, 2)) * split(normal(2), (1, 1))

    def test_other_mesh_axes_and_meshes(self):
        x = np.arange(12.0)
        both = on((2, 2), ("x", "y"))
        a = jshard.shard(x, both, (1, 2, 4, 5))
        self.assertEqual(a.shape, (12,))
        for b in (
            jshard.shard(x, both, (2, 1, 4, 5)),
            jshard.shard(x, on((2, 2), ("y", "x")), (1, 2, 4, 5)),
            jshard.shard(x, on((2, 2), "x")),
            jshard.shard(x, on(4, "x"), (1, 2, 4, 5)),
        ):
            self.assertRaises(ShardAlignmentError, a.__add__, b)

    def test_unequal_lengths_are_a_shape_error(self):
        with self.assertRaises((TypeError, ValueError)) as caught:
            split(normal(17)) + split(normal(16), (4,) * 4)
        self.assertNotIsInstance(caught.exception, ShardAlignmentError)

    def test_what_adapts(self):
        a = split(normal(17, 3))
        roomy = jshard.Layout(a.layout.mesh, [jshard.Partition("x", LOPSIDED, capacity=12), None])
        others = (
            normal(17, 3),
            split(normal(1, 3), (0, 0, 1, 0)),
            jshard.shard(normal(17, 3), roomy),
        )
        validate_aligned_sharding(a, *others)
        self.assertEqual(check(lambda a, b, c, d: a * b * c * d, a, *others).sizes(0), LOPSIDED)
        self.assertEqual(traffic(jnp.multiply, a, others[2]), {})

    def test_derived_boundaries_yield_outside_jit_too(self):
        x = split(normal(17))
        assert_close(x[1:] - x[:-1], np.diff(whole(x)))
        self.assertEqual((x[1:] + split(normal(16), (4,) * 4)).sizes(0), (4,) * 4)

    def test_other_dims_stay_declared(self):
        a, b = split(normal(17, 3)), split(normal(17, 2), (17, 0, 0, 0))
        self.assertRaises(ShardAlignmentError, lambda: a[:, 1:] + b)

    def test_reshard_policy(self):
        a, b = split(normal(17, 3)), split(normal(17, 3), (17, 0, 0, 0))
        self.assertEqual(check(jnp.multiply, a, b, on_misaligned="reshard").sizes(0), LOPSIDED)

    def test_nested_operands_and_dims(self):
        a, b = split(normal(17, 3)), split(normal(17), (17, 0, 0, 0))
        with self.assertRaisesRegex(ShardAlignmentError, r"(?s)`mine`.*operand 1\['mask'\]\[0\]"):
            validate_aligned_sharding(a, {"mask": [b]}, dims=0, op="mine")
        validate_aligned_sharding(a, jshard.align(b, like=a.T), dims=0)

    def test_inside_jit_it_checks_and_compiles_to_nothing(self):
        def checked(a, b):
            validate_aligned_sharding(a, b)
            return a.sum() + b.sum()

        a, b = split(normal(17)), split(normal(17), (17, 0, 0, 0))
        for fn in (checked, jax.grad(checked), jax.jit(jax.checkpoint(checked))):
            self.assertRaises(ShardAlignmentError, jshard.jit(fn).lower, a, b)
        texts = [
            jshard.jit(f).lower(a, a).as_text() for f in (checked, lambda a, b: a.sum() + b.sum())
        ]
        self.assertEqual(*(text.splitlines()[1:] for text in texts))
