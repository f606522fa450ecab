import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jshard
from tests.support import assert_close, compilations, normal, split, whole


class MethodsTest(parameterized.TestCase):
    def test_equal_those_of_a_jax_array(self):
        x = split(normal(17, 3))
        uses = [
            lambda x: 2 - x / 3,
            lambda x: np.ones(3, np.float32) * x**3,
            lambda x: ~(x > 0) | (abs(x) < 1),
            lambda x: x.T @ x,
            lambda x: (9 * x).astype(np.int8) ** np.int32(2),
            lambda x: x[-3:0:-2, None, 1],
            lambda x: x[6],
            lambda x: x[np.array([16, 0, 7])],
            lambda x: x.at[3:8].set(1.5),
            lambda x: x.at[np.array([1, 1, 9]), 0].add(2.0),
            lambda x: x.std(axis=0, keepdims=True),
            lambda x: x.reshape(-1).astype(jnp.bfloat16),
            lambda x: x.argmax(0),
        ]
        assert_close([use(x) for use in uses], [use(jnp.asarray(whole(x))) for use in uses])

    def test_compilations_are_cached(self):
        x = split(normal(17, 5))
        use = lambda x, n: (
            (x * n)[1:].at[int(n)].set(n).clip(n).sum(axis=0),
            x[int(n), :1] + jnp.full_like(x, n),
            jshard.reshard(x),
        )
        use(x, 1.0)
        with compilations() as seen:
            use(x, 2.0)
        self.assertEmpty(seen)
