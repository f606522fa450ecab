import subprocess
import sys

from absl.testing import absltest

PROGRAM = """
import sys, jax, jshard
heavy = {"flax", "chex", "optax", "orbax", "matplotlib", "pymetis", "scipy"} & set(sys.modules)
assert not heavy, heavy
jax.config.update("jax_num_cpu_devices", 3)  # This raises once a backend has started.
jshard.ops.cross, jshard.nn.jit, jshard.graph.partition, jshard.testing.poison
jshard.checkpoint.save, jshard.validation.validate_aligned_sharding
assert all(hasattr(jshard, name) for name in jshard.__all__)
"""


class PackageTest(absltest.TestCase):
    def test_import_is_light_and_reaches_every_submodule(self):
        result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
        self.assertEqual(result.returncode, 0, result.stderr)
