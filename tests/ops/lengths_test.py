import numpy as np
from absl.testing import absltest

import jshard
from tests.support import normal, on


def sample(name, *shape, dtype=np.float32):
    sizes = jshard.Dynamic(name, 4) if name else None
    return jshard.shard(normal(9, *shape, dtype=dtype), on(4, "x"), sizes)


class RunTimeLengthsTest(absltest.TestCase):
    def test_attention_names_the_operands_that_differ(self):
        query, key = sample("q", 2, 4), sample("k", 2, 4)
        for name, found in [("v", "the run-time sizes 'v'"), (None, "the length 9")]:
            message = f"'k' in the key and {found} in the value"
            with self.assertRaisesRegex(jshard.ShardAlignmentError, message):
                jshard.ops.attention(query, key, sample(name, 2, 4))

    def test_neighborhood_attention_names_the_operands_that_differ(self):
        for names, message in [
            ("qkk", "'q' in the query and the run-time sizes 'k' in the key"),
            ("kkv", "'k' in the key and the run-time sizes 'v' in the value"),
        ]:
            with self.assertRaisesRegex(jshard.ShardAlignmentError, message):
                jshard.ops.na1d(*[sample(name, 5, 2, 4) for name in names], kernel_size=3)

    def test_scatter_names_the_operands_that_differ(self):
        operand, indices = sample("nodes"), sample("edges", dtype=np.int32)
        message = "'edges' in the indices and the run-time sizes 'faces' in the updates"
        with self.assertRaisesRegex(jshard.ShardAlignmentError, message):
            jshard.ops.scatter_add(operand, indices, sample("faces"))
