"""A user's own shard_map and kernels, on a sharded batch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import PartitionSpec as P

import jshard
from tests.ops import cudnn_on_cpu
from tests.support import (
    assert_close,
    check,
    mesh,
    normal,
    on,
    split,
    traffic,
    whole,
    with_gradients,
)


def strictly(fn, *args):
    compiled = jshard.jit(fn, on_gather="raise").lower(*args).compile()
    return compiled(*args), compiled.as_text()


class ShardMapTest(parameterized.TestCase):
    @parameterized.parameters(False, True)
    def test_it_gets_the_even_shards_that_it_asks_for(self, auto):
        def fn(x):
            x = x if auto else jax.sharding.reshard(x, on(4, "x"))
            body = lambda a: a - a.mean(0) + lax.psum(a[0], "x")
            return jax.shard_map(body, mesh=mesh(4, auto=auto), in_specs=P("x"), out_specs=P("x"))(
                x
            )

        def reference(x):
            a = x.reshape(4, 4, 3)
            return (a - a.mean(1, keepdims=True) + a[:, 0].sum(0)).reshape(16, 3)

        x = split(normal(16, 3), (5, 0, 9, 2), auto=auto)
        out, text = strictly(fn, x)
        self.assertNotIn("all-gather", text)
        self.assertEqual(out.layout, x.layout)
        assert_close(out, reference(whole(x)))

    @parameterized.parameters(False, True)
    def test_a_batch_stays_split_beside_tensor_parallelism(self, auto):
        @functools.partial(
            jax.shard_map,
            mesh=mesh(4, 2, auto=auto),
            in_specs=(P(), P(None, "y"), P("y")),
            out_specs=P(),
        )
        def layer(x, up, down):
            h = jnp.tanh(x @ up) * (1 + lax.axis_index("y"))
            return lax.psum((h - h.mean(0)) @ down, "y")

        def reference(x, up, down):
            h = jnp.tanh(x @ up) * np.repeat([1, 2], 2).astype(np.float32)
            return (h - h.mean(0)) @ down

        x = jshard.shard(normal(17, 3), on((4, 2), "x", auto=auto), (5, 0, 9, 3))
        up = jax.device_put(normal(3, 4), on((4, 2), None, "y", auto=auto))
        down = jax.device_put(normal(4, 3), on((4, 2), "y", auto=auto))
        with jax.set_mesh(x.layout.mesh):
            out, text = strictly(with_gradients(layer), x, up, down)
        self.assertNotIn("all-gather", text)
        assert_close(out, with_gradients(reference)(*whole((x, up, down))))

    def test_its_shards_may_take_different_branches(self):
        def body(a):
            a = lax.cond(lax.axis_index("y") == 0, lambda: 9 * a, lambda: a[::-1])
            return lax.while_loop(lambda a: abs(a).max() < 40, lambda a: 2 * a[::-1], a)

        specs = {"in_specs": P(None, "y"), "out_specs": P(None, "y")}
        fn = jax.shard_map(body, mesh=mesh(2, 2, auto=True), **specs)
        check(fn, jshard.shard(normal(7, 4), on((2, 2), "x", auto=True), (6, 1)), grad=False)


class KernelTest(absltest.TestCase):
    def kernel(self, body, rows, shape):
        blocks = pl.BlockSpec((rows, shape[1]), lambda i: (i, 0))
        shared = pl.BlockSpec(shape[1:], lambda i: (0,))
        out, grid = jax.ShapeDtypeStruct(shape, np.float32), (shape[0] // rows,)
        specs = {"in_specs": [blocks, shared], "out_specs": blocks}
        return pl.pallas_call(body, out, grid=grid, interpret=True, **specs)

    def test_pallas_along_its_grid_and_under_vmap(self):
        def centered(x, w, out):
            out[...] = (x[...] - x[...].mean(0)) * w[...]

        def numbered(x, w, out):
            out[...] = x[...] + pl.program_id(0)

        x, w = split(normal(18, 3), (5, 0, 10, 3)), normal(3)
        self.assertEqual(
            check(self.kernel(centered, 2, (18, 3)), x, w, grad=False).layout, x.layout
        )
        batched, x3 = jax.vmap(self.kernel(numbered, 2, (4, 3)), (0, None)), split(normal(17, 4, 3))
        check(batched, x3, w, grad=False)
        self.assertEqual(traffic(batched, x3, w), {})
        with self.assertRaisesRegex(jshard.GatherError, "pallas_call"):
            traffic(self.kernel(numbered, 2, (18, 3)), x, w)

    def test_cudnn_attention(self):
        def attend(q, lengths):
            options = {"query_seq_lengths": 0 * lengths + 8, "key_value_seq_lengths": lengths}
            return jax.nn.dot_product_attention(q, q, q, implementation="cudnn", **options)

        def fn(q, lengths):
            out, pullback = jax.vjp(lambda q: attend(q, lengths), q)
            return out, pullback(out)

        q, lengths = normal(5, 8, 2, 8).astype(jnp.bfloat16), np.int32([8, 8, 8, 8, 8])
        with cudnn_on_cpu.installed():
            args = split(q, (2, 0, 3)), split(lengths, (2, 0, 3))
            check(fn, *args, grad=False, tol=1e-2)
            self.assertEqual(traffic(fn, *args), {})


if __name__ == "__main__":
    absltest.main()
