from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore as ts
from absl.testing import parameterized
from jax.sharding import PartitionSpec as P

import jshard
from jshard.io import chunks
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

    def test_host_data_under_jit_and_eval_shape(self):
        data = normal(17, 3)

        def made(scale):
            whole = jshard.shard(data, on(4, "x"), LOPSIDED)
            return whole * scale + jshard.from_shards(np.split(data, [5, 5, 14]), on(4, "x"))

        with jax.set_mesh(mesh(4)):
            assert_close(jax.jit(made)(2.0), 3 * data)
        self.assertEqual(jax.jit(made)(2.0).sizes(0), LOPSIDED)
        self.assertEqual(jshard.jit(made).eval_shape(2.0).sizes(0), LOPSIDED)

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


class Chunked:
    """An array that counts how often each of its chunks is read."""

    def __init__(self, data, chunks):
        self.data, self.shape, self.dtype, self.chunks = data, data.shape, data.dtype, chunks
        self.reads, self.largest = np.zeros(-(-np.array(data.shape) // chunks), int), 0

    def __getitem__(self, box):
        touched = (slice(s.start // n, -(-s.stop // n)) for s, n in zip(box, self.chunks))
        self.reads[tuple(touched)] += 1
        self.largest = max(self.largest, self.data[box].size)
        return self.data[box]


@parameterized.parameters(False, True)
class MoreThanValuesTest(parameterized.TestCase):
    def test_masked_cells_raise(self, auto):
        x, rows = np.ma.masked_equal([1.0, 2, 3, -9999, 4], -9999), on(2, "x", auto=auto)
        for build in (
            lambda: jshard.shard(x, rows),
            lambda: jshard.shard([x, x], rows),
            lambda: jshard.shard([(x.data,), (x,)], rows),
            lambda: jshard.shard(Chunked(x, (5,)), rows),
            lambda: jshard.from_shards([x[:0], x], rows),
            lambda: jshard.jit(lambda: jshard.shard(x, rows))(),
            lambda: jshard.graph.partition([0], [1], 5, 2, positions=x),
            lambda: jshard.graph.partition(x.astype(int), [0] * 5, 5, 2),
        ):
            with self.assertRaisesRegex(ValueError, "1 of 5 cells masked.*filled"):
                build()
        self.assertEqual(jshard.shard(x[:3], rows).tolist(), [1, 2, 3])
        self.assertEqual(jshard.shard([[x[:2]], [(4, 5)]], rows).tolist(), [[[1, 2]], [[4, 5]]])

    def test_host_memory(self, auto):
        data, rows = normal(16, 3), on(4, "x", auto=auto)
        host, sizes = rows.with_memory_kind("pinned_host"), (5, 0, 9, 2)
        first = jshard.shard(data, host, sizes)
        for x in (
            first,
            jshard.shard(data, host, jshard.Dynamic("n", 9)),
            jshard.shard(jnp.asarray(data), host),
            jshard.shard(jax.device_put(data, rows), host, sizes),
            jshard.shard(jax.device_put(data, host), host, sizes),
            jshard.shard(first, host),
            jshard.from_shards(first.local_shards(), host),
        ):
            self.assertEqual(x.padded.sharding.memory_kind, "pinned_host")
            np.testing.assert_array_equal(np.asarray(x), data)
        abstract = jshard.shard(jax.ShapeDtypeStruct((16, 3), np.float32), host)
        self.assertEqual(abstract.padded.sharding, host)
        back = jshard.shard(first, rows)
        self.assertEqual(back.padded.sharding.memory_kind, "device")
        assert_close(back.sum(0), data.sum(0))

    def test_pieces_from_a_generator(self, auto):
        x = jshard.from_shards((np.full(n, n) for n in (2, 0, 1)), on(3, "x", auto=auto))
        self.assertEqual((x.sizes(0), x.tolist()), ((2, 0, 1), [2, 2, 1]))

    def test_a_tensorstore(self, auto):
        data, rows = normal(17, 6), on(4, "x", auto=auto)
        grid = ts.ChunkLayout(chunk_shape=(4, 4))
        spec = {"driver": "zarr3", "kvstore": "memory://"}
        domain = ts.IndexDomain(shape=data.shape, labels=["lat", "lon"])
        store = ts.open(spec, create=True, domain=domain, dtype=ts.float32, chunk_layout=grid)
        store = store.result()
        store[...] = data
        for view in np.s_[...], np.s_[3:16, 1:], np.s_[::-2], np.s_[:, 2], np.s_[[5, 1, 1]]:
            assert_close(jshard.shard(store[view], rows), data[view], 0)
        x = jshard.shard(store, rows, {"lon": (1, 0, 2, 3)}, dims="lon")
        self.assertEqual(x.sizes(1), (1, 0, 2, 3))
        assert_close(jshard.from_shards([store[:9], store[9:]], on(2, "x", auto=auto)), data, 0)
        with self.assertRaisesRegex(ValueError, r"'latitude'.*\('lat', 'lon'\)"):
            jshard.shard(store, rows, dims="latitude")
        with self.assertRaisesRegex(ValueError, "no names"):
            jshard.shard(data, rows, dims="lat")

    def test_each_chunk_is_read_once_and_a_few_at_a_time(self, auto):
        self.enter_context(mock.patch.object(chunks, "_TILE_BYTES", 0))
        data, random = normal(3, 23, 11), np.random.default_rng(0)
        for _ in range(30):
            source = Chunked(data, tuple(random.integers(1, [4, 25, 12]).tolist()))
            sizes = {1: random.multinomial(23, [0.1, 0, 0.6, 0.3]), 2: (4, 7)}
            x = jshard.shard(source, on((2, 4), None, "y", "x", auto=auto), sizes)
            np.testing.assert_array_equal(np.asarray(x), data)
            np.testing.assert_array_equal(source.reads, 1)
            self.assertLessEqual(source.largest, 4 * np.prod(source.chunks))

    def test_dtypes_of_files(self, auto):
        rows = on(2, "x", auto=auto)
        self.assertEqual(jshard.shard(np.arange(3, dtype=">f4"), rows).tolist(), [0, 1, 2])
        for x in np.array(["a"]), np.arange(2).astype("datetime64[s]"):
            with self.assertRaisesRegex(TypeError, "does not hold numbers"):
                jshard.shard(x, rows)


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
