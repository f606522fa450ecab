"""Domain sharding beside data, FSDP and tensor parallelism."""

import jax
import jax.numpy as jnp
import optax
from absl.testing import parameterized
from jax import lax

import jshard
from jshard.report import hlo
from tests.support import LOPSIDED, assert_close, normal, on, poison, traffic, whole

OPTIMIZER = optax.adam(1e-2)
WEIGHTS = {
    "tensor": {"up": (None, "y"), "down": ("y",), "kernel": ()},
    "fsdp": {"up": ("y",), "down": (None, "y"), "kernel": (None, None, "y")},
}


def train_step(params, state, x, sharding=None):
    def loss(params):
        h = lax.conv_general_dilated(
            x, params["kernel"], (1,), "SAME", None, None, ("NWC", "WIO", "NWC")
        )
        h = jax.nn.gelu(
            jnp.dot(h, params["up"], out_sharding=sharding and sharding(None, None, "y"))
        )
        h = jnp.diff(h, axis=1).cumsum(1)
        return (jnp.dot(h, params["down"], out_sharding=sharding and sharding()) ** 2).mean()

    updates, state = OPTIMIZER.update(jax.grad(loss)(params), state)
    return optax.apply_updates(params, updates), state


class ParallelTest(parameterized.TestCase):
    @parameterized.parameters(("tensor", False), ("tensor", True), ("fsdp", True))
    def test_weights_keep_their_shardings(self, kind, auto):
        place = lambda *spec: on((4, 2), *spec, auto=auto)
        start = {"up": normal(4, 16), "down": normal(16, 6), "kernel": normal(3, 4, 4)}
        params = {name: jax.device_put(w, place(*WEIGHTS[kind][name])) for name, w in start.items()}
        batch = "y" if kind == "fsdp" else None
        x = poison(jshard.shard(normal(3, 17, 4), place(batch, "x"), {1: LOPSIDED}))
        step = jshard.jit(lambda *a: train_step(*a, None if auto else place), on_gather="raise")
        before = params, OPTIMIZER.init(params)
        after = step(*before, x)
        assert_close(after, jax.jit(train_step)(start, OPTIMIZER.init(start), whole(x)), 1e-4)
        for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after)):
            if old.ndim:
                self.assertTrue(
                    new.sharding.is_equivalent_to(old.sharding, old.ndim),
                    (old.sharding, new.sharding),
                )
        collectives = hlo.collectives(step.lower(*before, x).compile().as_text())
        gathered = {c.shape for c in collectives if c.kind == "all-gather"}
        self.assertContainsSubset(gathered, [w.shape for w in start.values()] * (kind == "fsdp"))

    @parameterized.parameters(False, True)
    def test_a_numpy_argument_is_not_split_and_gathered(self, auto):
        x = jshard.shard(normal(16, 3), on(4, "x", auto=auto))
        self.assertEqual(traffic(lambda x, w: (x * w, jnp.sort(w, 0)), x, normal(16, 3)), {})

    @parameterized.parameters(False, True)
    def test_a_plain_sharded_array_adapts(self, auto):
        rows = on(4, "x", auto=auto)
        x, plain = (
            jshard.shard(normal(16, 3), rows, (5, 3, 4, 4)),
            jax.device_put(normal(16, 3), rows),
        )
        out = jshard.jit(jnp.multiply, on_gather="raise")(x, plain)
        self.assertEqual(out.sizes(0), (5, 3, 4, 4))
        assert_close(out, normal(16, 3) ** 2)
