"""A program is shaped for the chips of its mesh, and has nothing that they would get wrong."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest
from jax import lax
from jax.sharding import AbstractDevice, AbstractMesh, NamedSharding

import jshard
from jshard.ops.platforms import mesh_platform
from tests.support import check, mesh, normal, on, split


def lowered(fn, platform, *args):
    return jshard.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def abstract(dtype, *shape):
    return jshard.shard(jax.ShapeDtypeStruct(shape, dtype), on(4, "x"))


def operands(text, ops):
    """The operand types of each of ``ops``. An all-reduce has its own after its body."""
    return re.findall(rf"stablehlo\.(?:{ops})\b.*?: \((tensor<[^)]*)\) ->", text, re.DOTALL)


class TargetsTest(absltest.TestCase):
    @pytest.mark.slow
    def test_a_tpu_gets_no_wide_collective_or_bitcast(self):
        def fn(z, x, i):
            rows = z[5], z.sum(0), z[i], z[1:] - z[:-1], jnp.cumsum(z, 0), x.max(0), i.argmin()
            ordered = (
                jnp.sort(x[:, 0]),
                jnp.argsort(i),
                lax.top_k(x[:, 0], 3),
                lax.top_k(x @ x.T, 3),
            )
            return rows, ordered, jshard.ops.knn(x, x, 3, segment_ids=i)

        with jax.enable_x64():
            args = abstract(complex, 40_001, 3), abstract(float, 40_001, 3), abstract(int, 40_001)
            text = lowered(fn, "tpu", *args)
        ops = "all_reduce|all_gather|all_to_all|reduce_scatter|collective_permute|bitcast_convert"
        self.assertGreater(len(types := operands(text, ops)), 50)
        self.assertEmpty({t for t in types if re.search("complex|[fi]64", t)})

    def test_a_pairwise_top_k_compares_integers_on_accelerators(self):
        fn, x = lambda x: lax.top_k(x @ x.T, 8), abstract(np.float32, 2200, 3)
        for platform, dtype in [("cuda", "i32"), ("tpu", "i32"), ("cpu", "f32")]:
            searched = re.findall(r"top_?k.*?tensor<(?:\d+x)+(\w+)>", lowered(fn, platform, x))
            self.assertEqual(set(searched), {dtype})

    def test_the_accelerators_top_k_gives_the_same(self):
        by_default = lambda *args, default, **_: default(*args)
        with mock.patch.object(lax, "platform_dependent", by_default):
            x, y = split(normal(17, 4)), split(normal(31, 4), (12, 10, 0, 9))
            check(lambda x, y: lax.top_k(-abs(x @ y.T), 3), x, y, grad=False)

    def test_the_mesh_decides_the_tiles(self):
        def tile_elements(kind, platform):
            device = AbstractDevice(kind, None, platform)
            chips = AbstractMesh((4,), ("x",), mesh(4).axis_types, abstract_device=device)
            self.assertEqual(mesh_platform(chips), platform.replace("cuda", "gpu"))
            x = jax.ShapeDtypeStruct((40_000, 3), np.float32)
            x = jshard.shard(x, NamedSharding(chips, jax.P("x")))
            text = str(jshard.jit(lambda x: jnp.exp(x @ x.T).sum(1)).trace(x).jaxpr)
            return np.prod(list(map(int, re.search(r"\[(\d+),(\d+)\] = exp", text).groups())))

        self.assertLessEqual(tile_elements("cpu", "cpu"), 2**18)
        self.assertGreater(tile_elements("NVIDIA H100", "cuda"), 2**23)


if __name__ == "__main__":
    absltest.main()
