"""What each of the two processes of `hosts_test.py` checks. Both run the tests in one order."""

import os
import pathlib
import sys
import unittest
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jshard
from tests.support import LOPSIDED, assert_close, moved, normal, on

POINTS, GRID = normal(17, 3), normal(5, 7)
INDICES = np.array([16, 0, 7, 7, 3, 14, 5, -1, 4, 15, 2], np.int32)
INDEX_SIZES = (4, 3, 0, 4)


def saved_tree(sizes):
    rows = on(4, "x")
    points = jshard.shard(POINTS, rows, sizes)
    pending = jshard.Layout(rows.mesh, [None, None], {"x": "sum"})
    return {
        "points": points,
        "grid": jshard.shard(GRID.astype(jnp.bfloat16), on((2, 2), "y", "x"), {1: (1, 6)}),
        "copied": jshard.shard(POINTS, on((2, 2), "y")),
        "dynamic": jshard.shard(POINTS, rows, jshard.Dynamic("points", 9, sizes)),
        "routed": jshard.route(jshard.shard(INDICES, rows), points),
        "pending": jshard.shard(GRID, pending),
        "plain": [jax.device_put(POINTS[:16], rows), jax.device_put(GRID, on(4)), jnp.arange(3)],
        "step": np.int64(7),
    }


def own_pieces(x, sizes):
    first = 2 * jax.process_index()
    return np.split(x, np.cumsum(sizes)[:-1])[first : first + 2]


def own_shards(tree):
    def shards(x):
        if isinstance(x, jshard.ShardArray):
            return x.local_shards()
        return [s.data for s in x.addressable_shards] if isinstance(x, jax.Array) else x

    return jax.tree.map(shards, tree)


# One compilation for a whole tree.
gathered = jshard.jit(jshard.unshard)


class Watched:
    """A memmap that notes which of its elements are read."""

    def __init__(self, path):
        self.data = np.load(path, mmap_mode="r")
        self.shape, self.dtype = self.data.shape, self.data.dtype
        self.reads = np.zeros(self.shape, int)

    def __getitem__(self, rows):
        self.reads[rows] += 1
        return self.data[rows]


class WorkerTest(unittest.TestCase):
    folder = None

    def setUp(self):
        self.rows, self.first = on(4, "x"), jax.process_index() == 0
        self.points = jshard.shard(POINTS, self.rows, LOPSIDED)

    def test_each_process_reads_only_its_own_rows(self):
        source = Watched(self.folder / "points.npy")
        x = jshard.shard(source, self.rows, LOPSIDED)
        np.testing.assert_array_equal(source.reads[:, 0], (np.arange(17) < 5) == self.first)
        assert_close(x.local_shards(), own_pieces(POINTS, LOPSIDED))
        assert_close((x, jshard.unshard(x)), (POINTS, POINTS))

        source = Watched(self.folder / "grid.npy")
        x = jshard.shard(source, on((2, 2), "y", "x"))
        np.testing.assert_array_equal(source.reads, [(np.arange(7) < 4) == self.first] * 5)
        assert_close(x, GRID)

    def test_pieces(self):
        pieces = own_pieces(POINTS, (0, 0, 16, 1))
        x = jshard.from_shards(pieces, self.rows)
        self.assertEqual(x.sizes(0), (0, 0, 16, 1))
        assert_close(jshard.align(x, self.points) + self.points, 2 * POINTS)
        assert_close(jshard.reshard(x, on((2, 2), "y", "x")), POINTS)
        x = jshard.from_shards(pieces, self.rows, sizes=jshard.Dynamic("points", 20))
        assert_close((x.mean(0), jshard.unshard(x)), (POINTS.mean(0), POINTS))
        x = jshard.from_shards(own_pieces(POINTS[:16], [4] * 4), on(4), {"x": "max"})
        assert_close(x, POINTS[:16].reshape(4, 4, 3).max(0))

    def test_misalignment_raises_on_every_process(self):
        # The first process's own pieces are aligned.
        other = jshard.from_shards(own_pieces(POINTS, (5, 0, 3, 9)), self.rows)
        with self.assertRaisesRegex(jshard.ShardAlignmentError, r"5, 0, 3, 9"):
            jshard.ops.cross(self.points, other)
        a, b = (
            jshard.from_shards(x.local_shards(), self.rows, sizes=jshard.Dynamic("points", 9))
            for x in (self.points, other)
        )
        with self.assertRaisesRegex(jshard.ShardAlignmentError, r"5, 0, 3, 9"):
            a + b
        add = jax.jit(lambda a, b: a + b)
        with self.assertRaisesRegex(Exception, r"5, 0, 3, 9"):
            add(a, b).block_until_ready()
        assert_close(add(a, a).local_shards(), own_pieces(2 * POINTS, LOPSIDED))
        routed = jshard.route(jshard.shard(INDICES, self.rows), self.points)
        with self.assertRaises(jshard.ShardAlignmentError):
            jshard.ops.take(other, routed)

    def test_one_process_with_bad_input_raises_on_every_process(self):
        good = own_pieces(POINTS, LOPSIDED)
        for bad, message in [
            ([x[:, :2] for x in good], "must agree"),
            ([x.astype(int) for x in good], "int32"),
            ([good[0], good[1].astype(int)], "dtype"),
            ([good[0], good[1][:, 0]], "number of dims"),
            (good[:1], "1 pieces"),
            ([], "0 pieces"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                jshard.from_shards(good if self.first else bad, self.rows)
        with self.assertRaisesRegex(ValueError, "copies of one shard"):
            jshard.from_shards([POINTS, POINTS + self.first], on((2, 2), "x"))
        with self.assertRaisesRegex(ValueError, "copies of one shard"):
            jshard.from_shards([POINTS, POINTS + self.first], on((2, 2), "y"))
        for x, sizes in (POINTS, (5, 0, 3, 9)), (POINTS[1:], LOPSIDED):
            with self.assertRaisesRegex(jshard.ShardAlignmentError, "on process 1"):
                jshard.shard(
                    POINTS if self.first else x, self.rows, LOPSIDED if self.first else sizes
                )
        with self.assertRaisesRegex(ValueError, "ghost_capacity"):
            indices = jshard.shard(np.array([0, 0, 0, 0, 0, 0, 1, 2]), self.rows)
            jshard.route(indices, self.points, ghost_capacity=1)
        with self.assertRaisesRegex(ValueError, r"processes \[1\] differ"):
            jshard.checkpoint.save(self.folder / "unequal", [np.ones(2 + self.first)])

    def test_kernels(self):
        def kernels(a, qkv, indices, routed):
            image = qkv.reshape(1, 17, 2, 1, 4)
            values = jshard.ops.take(a, routed) * jshard.ops.take(a, indices)
            return (
                jshard.ops.cross(a, a * a),
                jshard.ops.attention(qkv, qkv * 2, qkv + 1, is_causal=True),
                jshard.ops.na2d(image, image * 2, image + 1, (5, 2)),
                jshard.ops.scatter_add(a, routed, values),
                jshard.ops.scatter_max(a, indices, values),
            )

        def with_gradients(a, qkv, *indices):
            out, pull_back = jax.vjp(lambda a, qkv: kernels(a, qkv, *indices), a, qkv)
            return out, pull_back(jax.tree.map(jnp.cos, out)), jshard.ops.knn(a, a[::2], 3)

        qkv = normal(1, 17, 2, 4)
        indices = jshard.from_shards(own_pieces(INDICES, INDEX_SIZES), self.rows)
        sharded = jshard.shard(qkv, on(4, None, "x"), LOPSIDED)
        routed = jshard.route(indices, self.points)
        out = jshard.jit(with_gradients, on_gather="raise")(self.points, sharded, indices, routed)
        assert_close(gathered(out), jax.jit(with_gradients)(POINTS, qkv, INDICES, INDICES))

    def test_loading_while_a_program_runs(self):
        mesh = on((2, 2)).mesh

        @jax.jit
        @jax.shard_map(mesh=mesh, in_specs=jax.P("x", "y"), out_specs=jax.P("x", "y"))
        def busy(x):
            # It talks for a long time, between the devices over which `shard` compares notes.
            return jax.lax.fori_loop(0, 300, lambda _, x: x + jax.lax.all_gather(x, "x").min(0), x)

        start = jax.device_put(np.array([[0, 0], [1, 2]], np.int32), on((2, 2), "x", "y"))
        column = jax.NamedSharding(jax.sharding.Mesh(mesh.devices[:, 1], "x"), jax.P("x"))
        for sharding in [self.rows, column] * 5:
            running = busy(start)
            x = jshard.shard(POINTS, sharding)
            assert_close(own_shards(running), own_shards(start), tol=0)
            assert_close(x, POINTS)

    def test_pending_sums_keep_clear_of_the_reduce_scatter_of_gloo(self):
        # Its fault shows only now and then, and in blocks of megabytes.
        parts = normal(4, 17, 3)
        for kind in "sum", "mean":
            x = jshard.from_shards(
                [p[0] for p in own_pieces(parts, [1] * 4)], on(4), partial={"x": kind}
            )
            program = jshard.jit(lambda x: jshard.reshard(x, self.rows)).lower(x).compile()
            self.assertEqual(set(moved(program)), {"all-to-all"})
            assert_close(program(x), getattr(parts, kind)(0))
        ones = jshard.from_shards([np.ones(4, jnp.int4)] * 2, on(4), partial={"x": "sum"})
        self.assertEqual(np.ravel(jshard.reshard(ones, self.rows).local_shards()).tolist(), [4, 4])

    def test_loading_under_transformations(self):
        def total(scale):
            return (jshard.shard(POINTS, self.rows, LOPSIDED) * scale).sum()

        with jax.set_mesh(self.rows.mesh):
            assert_close(jax.grad(total)(1.0), POINTS.sum())
            assert_close(jax.vmap(total)(np.ones(2, np.float32)), np.full(2, POINTS.sum()))
            self.assertEqual(jax.eval_shape(total, 1.0).shape, ())
        with jax.disable_jit():
            x = jshard.shard(POINTS, self.rows, LOPSIDED)
        assert_close(x, POINTS)

    def test_training_steps(self):
        def step(model, optimizer, x):
            loss, gradients = nnx.value_and_grad(lambda m: ((m(x) - x) ** 2).mean())(model)
            optimizer.update(model, gradients)
            return loss

        def train(step, x):
            rngs = nnx.Rngs(0)
            layers = nnx.Conv(3, 3, 3, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
            model = nnx.Sequential(*layers, nnx.BatchNorm(3, rngs=rngs))
            optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
            losses = [step(model, optimizer, x) for _ in range(3)]
            return losses, nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat))

        expected = train(nnx.jit(step), POINTS)
        for jit in (jshard.nn.jit, nnx.jit):
            assert_close(train(jit(step), self.points), expected)

    def test_eager_code(self):
        def fn(x):
            loss = lambda w, x: jnp.tanh(x @ w).mean() + jnp.zeros_like(x).sum()
            return x.max() - x, jax.vmap(jnp.sum)(x), jax.grad(loss, (0, 1))(jnp.ones((3, 2)), x)

        assert_close(fn(self.points), fn(jnp.asarray(POINTS)))
        pieces = [shard.data for shard in self.points.addressable_shards]
        assert_close(pieces, own_pieces(POINTS, LOPSIDED))

    def test_checkpoints(self):
        tree = saved_tree(LOPSIDED)
        for like, expected in (None, saved_tree((1, 9, 7, 0))), (tree, tree):
            restored = jshard.checkpoint.restore(self.folder / "one process", like)
            assert_close(own_shards(restored), own_shards(expected), tol=0)
        jshard.checkpoint.save(self.folder / "two processes", {"replaced": tree["points"]})
        jshard.checkpoint.save(self.folder / "two processes", tree)


if __name__ == "__main__":
    folder, port, process = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        num_processes=2,
        process_id=int(process),
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"127.0.0.1:{port}",
    )
    warnings.simplefilter("error", jshard.GatherWarning)
    WorkerTest.folder = pathlib.Path(folder)
    program = unittest.main(argv=["worker", "--verbose", "--failfast"], exit=False)
    if not program.result.wasSuccessful():
        # A normal exit would wait for the other process, which may be inside a collective.
        os._exit(1)
    jax.distributed.shutdown()
