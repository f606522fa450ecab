"""Sharded programs through ``jax.export``."""

import pathlib
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jshard
from tests.support import LOPSIDED, assert_close, normal, on, split

W, X, INDICES = normal(3, 3), normal(17, 3), np.array([16, 0, 5, 5, 9], np.int32)

LOAD = """
import sys, jax, numpy as np, jshard
jax.config.update("jax_num_cpu_devices", 4)
rows = jax.NamedSharding(jax.make_mesh((4,), ("x",)), jax.P("x"))
w, x = np.load(sys.argv[1] + "/w.npy"), np.load(sys.argv[1] + "/x.npy")
exported = jax.export.deserialize(bytearray(open(sys.argv[1] + "/model", "rb").read()))
out = exported.call({"w": w}, jshard.shard(x, rows, (5, 0, 9, 3)))
assert out["rows"].sizes(0) == (5, 0, 9, 3)
np.save(sys.argv[1] + "/rows.npy", out["rows"])
"""


def model(params, x):
    y = jax.nn.softmax(x @ params["w"], 0)
    return {"rows": y, "total": (y * x).sum()}


def reloaded(fn, *args):
    return jax.export.deserialize(jax.export.export(fn)(*args).serialize())


def points(x):
    return jshard.shard(x, on(4, "x"), jshard.Dynamic("points", 9))


class ExportTest(parameterized.TestCase):
    def test_in_another_process(self):
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        exported = jax.export.export(jshard.jit(model))({"w": W}, split(X))
        (folder / "model").write_bytes(exported.serialize())
        np.save(folder / "w.npy", W)
        np.save(folder / "x.npy", X)
        done = subprocess.run([sys.executable, "-c", LOAD, folder], capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stderr)
        assert_close(np.load(folder / "rows.npy"), model({"w": W}, X)["rows"])

    @parameterized.product(wrap=[jax.jit, jshard.jit], auto=[False, True])
    def test_static_sizes(self, wrap, auto):
        x = split(X, auto=auto)
        exported = reloaded(wrap(model), {"w": W}, x)
        found = exported.call({"w": W}, x)
        self.assertEqual(found["rows"].sizes(0), LOPSIDED)
        assert_close(found, model({"w": W}, X))
        with self.assertRaisesRegex(ValueError, r"(?s)9, 0, 5, 3.*5, 0, 9, 3"):
            exported.call({"w": W}, split(X, (9, 0, 5, 3), auto=auto))

    def test_run_time_sizes_routes_and_pending_sums(self):
        def arguments(x):
            indices = jshard.shard(INDICES % len(x), on(4, "x"))
            total = jshard.jit(lambda x: x.sum(0), keep_partial=True)(points(x))
            return points(x), jshard.route(indices, points(x), ghost_capacity=2), total

        fn = lambda x, i, total: (x - total, x[i])
        exported = reloaded(jshard.jit(fn), *arguments(X))
        for x in (X, X[:6]):
            assert_close(exported.call(*arguments(x)), fn(x, INDICES % len(x), x.sum(0)))

    def test_static_arguments_are_left_out(self):
        exported = reloaded(jshard.jit(jnp.sum, static_argnums=1), split(X), 0)
        assert_close(exported.call(split(X)), X.sum(0))

    def test_what_cannot_be_exported_says_why(self):
        x = split(X)
        for fn, message in [
            (lambda y: y.sum() * x, "closes over"),
            (lambda y: y.mean() if y.size else 0.0, "branches on a run-time length"),
            (lambda y: jnp.concatenate([y, y]), "computed length"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                jax.export.export(jshard.jit(fn))(points(X))
