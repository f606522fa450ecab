import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax.sharding import PartitionSpec as P

import jshard
from tests.support import LOPSIDED, assert_close, mesh, normal, on


class ShardTest(parameterized.TestCase):
    @parameterized.parameters(
        (17, (5, 4, 4, 4)), (2, (1, 1, 0, 0)), (125, (32, 31, 31, 31)), (0, (0,) * 4)
    )
    def test_default_sizes(self, length, sizes):
        x = jshard.shard(np.arange(length), on(4, "x"))
        self.assertEqual((x.sizes(0), x.tolist()), (sizes, list(range(length))))

    @parameterized.parameters(np.float32, jnp.bfloat16, np.int8, np.uint32, bool, np.complex64)
    def test_round_trip(self, dtype):
        data = (abs(normal(5, 10)) * 3).round().astype(dtype)
        x = jshard.shard(data, on(4, "x"), (2, 2, 1, 0))
        self.assertEqual((x.shape, x.ndim, x.dtype), ((5, 10), 2, data.dtype))
        again = jshard.from_shards(x.local_shards(), x.sharding)
        for result in (x, again, jshard.unshard(x), jshard.reshard(x, sizes=(0, 1, 0, 4))):
            assert_close(result, data, 0)

    def test_padded_storage(self):
        x = jshard.shard(np.arange(1, 6), on(3, "x"), (2, 0, 3))
        self.assertEqual(x.padded.tolist(), [1, 2, 0, 0, 0, 0, 3, 4, 5])
        self.assertEqual(x.padded.sharding, on(3, "x"))

    @parameterized.parameters(False, True)
    def test_several_dims_and_axes(self, auto):
        data = normal(12, 3, 5)
        sharding = on((2, 2, 2), ("z", "x"), None, "y", auto=auto)
        x = jshard.shard(data, sharding, {0: (1, 2, 4, 5), -1: (0, 5)})
        self.assertEqual([x.sizes(d) for d in range(3)], [(1, 2, 4, 5), (3,), (0, 5)])
        assert_close(jshard.from_shards(x.local_shards(), sharding), data, 0)
        assert_close(jshard.unshard(x), data, 0)

    def test_spec_under_set_mesh_and_layout(self):
        with jax.set_mesh(mesh(4)):
            x = jshard.shard(jnp.ones((17, 2)), P("x"), LOPSIDED)
        self.assertEqual(jshard.shard(np.zeros((17, 2)), x.layout).sizes(0), LOPSIDED)

    def test_reads_each_part_once_and_never_the_whole(self):
        class Source:
            shape, dtype, reads = (17, 2), np.dtype("float32"), []

            def __getitem__(self, index):
                self.reads.append((index[0].start, index[0].stop))
                return np.ones(self.shape, self.dtype)[index]

        jshard.shard(Source(), on((2, 2), "x"), (10, 7))
        self.assertEqual(Source.reads, [(0, 10), (10, 17)])

    def test_abstract_array_lowers(self):
        x = jshard.shard(jax.ShapeDtypeStruct((10**9 + 1, 4), np.float32), on(8, "x"))
        self.assertEqual(x.shape, (10**9 + 1, 4))
        self.assertEqual(jshard.jit(lambda x: x.sum(0)).lower(x).out_info.shape, (4,))

    @parameterized.parameters(
        ((5, -1, 9, 4), "negative.*-1"),
        ((5, 0.5, 8.5, 3), "integers.*0.5"),
        ((8, 9), "2 entries.*4 shards"),
        ((5, 0, 9, 4), "sum to 18.*length 17"),
        ({1: (1, 1, 1, 0)}, "dim 1"),
        (17, "sequence.*17"),
    )
    def test_bad_sizes(self, sizes, message):
        with self.assertRaisesRegex(ValueError, message):
            jshard.shard(np.ones((17, 3)), on(4, "x"), sizes=sizes)

    def test_bad_mesh_axis(self):
        with jax.set_mesh(mesh(4)), self.assertRaisesRegex(ValueError, "'rows'.*'x'"):
            jshard.shard(np.ones(17), P("rows"))
        with self.assertRaisesRegex(ValueError, "jax.set_mesh"):
            jshard.shard(np.ones(17), P("x"))


class FromShardsTest(parameterized.TestCase):
    def test_shape_comes_from_all_pieces(self):
        x = jshard.from_shards([np.full((n, 2), n) for n in (3, 3, 3, 1)], on(4, "x"))
        self.assertEqual((x.shape, x[:, 0].tolist()), ((10, 2), [3] * 9 + [1]))

    @parameterized.parameters(
        ([np.ones((2, 3), np.float32), np.ones((1, 3), np.int32)], "int32.*float32"),
        ([np.ones((2, 3)), np.ones((1, 4))], r"\(1, 4\).*\(2, 3\).*dim 1"),
        ([np.ones((2, 3)), np.ones(0)], "same number of dims"),
        ([np.ones((2, 3))], "1 pieces.*2 devices"),
    )
    def test_pieces_that_disagree(self, pieces, message):
        with self.assertRaisesRegex(ValueError, message):
            jshard.from_shards(pieces, on(2, "x"))

    def test_replicas_that_differ(self):
        with self.assertRaisesRegex(ValueError, "Pieces 0 and 1 differ"):
            jshard.from_shards([np.full(2, i) for i in range(4)], on((2, 2), "x"))
