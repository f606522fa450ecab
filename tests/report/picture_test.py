import re
from xml.etree import ElementTree

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from hypothesis import strategies as st
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jshard
from tests.support import LOPSIDED, normal, on, split


def abstract(shape, sizes=None, **axes):
    mesh = AbstractMesh(tuple(axes.values()), tuple(axes))
    return jshard.shard(
        jax.ShapeDtypeStruct(shape, jnp.float32), NamedSharding(mesh, P(*axes)), sizes
    )


def boxes(drawn):
    """The width and height of each device's block, and of its true rows."""
    rects = ElementTree.fromstring(drawn._repr_html_()).iter("rect")
    sizes = np.array([[float(r.get(side)) for side in ("width", "height")] for r in rects])
    return sizes[::2], sizes[1::2]


def verdict(*arrays):
    return str(jshard.visualize(*arrays)).splitlines()[-1]


class PictureTest(absltest.TestCase):
    def test_one_dim_is_drawn_to_scale(self):
        x = split(normal(17, 3))
        bars = re.findall(r"(cpu:\d)  (#*)(\.*)  (\d+)", repr(x))
        self.assertEqual([len(b[1]) / len(b[1] + b[2]) for b in bars], [n / 9 for n in LOPSIDED])
        self.assertEqual([(b[0], int(b[3])) for b in bars][2], ("cpu:2", 9))
        self.assertIn("53% padding", repr(x))
        self.assertEqual(str(x), repr(x).splitlines()[0])
        blocks, true = boxes(x)
        np.testing.assert_allclose(true[:, 0] / blocks[:, 0], np.array(LOPSIDED) / 9, atol=0.01)

    def test_two_dims_name_the_device_that_really_holds_each_shard(self):
        sizes = {0: (12, 0, 16, 8), 2: (14, 7)}
        x = jshard.shard(normal(36, 2, 21), on((2, 4), "y", None, "x"), sizes)
        for device, piece in zip(x.layout.mesh.devices.flat, x.local_shards()):
            self.assertIn(f"cpu:{device.id}  {piece.shape[0]} x {piece.shape[2]}", repr(x))
        blocks, true = boxes(x)
        expected = [(b / 14, a / 16) for a in sizes[0] for b in sizes[2]]
        np.testing.assert_allclose(true / blocks, expected, atol=0.01)

    def test_replicas_and_a_dim_over_two_axes(self):
        self.assertIn("cpu:2,3  ", repr(jshard.shard(normal(9), on((4, 2), "x"))))
        x = jshard.shard(normal(28), on((2, 4), ("y", "x")), range(8))
        self.assertRegex(repr(x), r"cpu:4  [#.]+  1  \[0:1\]")

    def test_reads_nothing_from_the_devices(self):
        dynamic = jshard.shard(normal(9), on(4, "x"), jshard.Dynamic("points", 8))
        pending = jshard.from_shards([normal(2)] * 4, on(4), partial={"x": "sum"})
        self.assertRegex(str(jshard.visualize(dynamic)), r"cpu:0  #{12}\.{20}  3")
        for x in (split(normal(17)), dynamic, pending):
            x = jax.tree.map(jnp.copy, x)
            jax.tree.map(lambda leaf: leaf.delete(), x)
            self.assertIn("float32", repr(x))
            self.assertIn("float32", x._repr_html_())

    def test_many_shards_stay_short(self):
        for x in (abstract((10**9,), x=256), abstract((721, 1440), x=16, y=16)):
            self.assertLess(len(repr(x).splitlines()), 40)
            self.assertLen(boxes(x)[0], 256)

    def test_names_are_escaped(self):
        x = abstract((9,), jshard.Dynamic("<i>", 8), **{"<b>&": 2})
        y = abstract((9,), **{"<b>&": 2})
        for drawn in (x, y, jshard.visualize(**{"<script>": y, "<u>": y})):
            page = ElementTree.fromstring(drawn._repr_html_())
            self.assertContainsSubset(
                {e.tag for e in page.iter()}, {"div", "svg", "rect", "text", "title"}
            )
            self.assertIn("<b>&", "".join(page.itertext()))

    @hypothesis.settings(max_examples=40, deadline=None, derandomize=True)
    @hypothesis.given(st.lists(st.integers(0, 9), min_size=4, max_size=4), st.randoms())
    def test_marks_exactly_the_rows_that_differ(self, sizes, random):
        other, length = random.sample(sizes, 4), sum(sizes)
        drawn = jshard.visualize(*(abstract((length,), s, x=4) for s in (sizes, other)))
        differs = np.repeat(range(4), sizes) != np.repeat(range(4), other)
        ElementTree.fromstring(drawn._repr_html_())
        *_, marks, last = str(drawn).splitlines()
        if not differs.any():
            self.assertRegex(last, "(^|: )aligned$")
            return
        self.assertStartsWith(last, f"not aligned: {differs.sum()} of {length} rows")
        expected = "".join(" ^"[int(d)] * (64 // length) for d in differs)
        self.assertEqual(marks[len("array 0 dim 0  ") :], expected.rstrip())

    def test_verdicts(self):
        x, named = (
            abstract((8, 3), (5, 3), x=2),
            lambda n: abstract((8,), jshard.Dynamic(n, 8), x=2),
        )
        self.assertEqual(verdict(x, abstract((8,), (5, 3), x=2)), "aligned")
        self.assertIn("lengths are 8 and 9", verdict(x, abstract((9, 3), x=2)))
        self.assertIn("different meshes", verdict(x, abstract((8, 3), x=4)))
        self.assertIn("same jshard.Dynamic name", verdict(named("a"), named("b")))
        self.assertEndsWith(verdict(named("a"), named("a")), ": aligned")
        plain = jax.device_put(normal(8), on(2, "x"))
        self.assertStartsWith(verdict(split(normal(8), (5, 3)), plain), "one will adapt")
        grid = [jshard.shard(normal(8), on((2, 2), axis)) for axis in "xy"]
        self.assertIn("mesh axes ('x',) and ('y',)", verdict(*grid))

    def test_bad_input(self):
        with self.assertRaisesRegex(TypeError, "at least one"):
            jshard.visualize()
        with self.assertRaisesRegex(TypeError, "got a dict"):
            jshard.visualize({})
        with self.assertRaisesRegex(TypeError, "traced array"):
            jshard.jit(jshard.visualize)(split(normal(17)))
