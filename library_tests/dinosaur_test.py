"""A time step of dinosaur, the dynamical core of NeuralGCM, split on each of its dims."""

import functools

import jax
from absl.testing import parameterized

import jshard
from jshard.testing import compare
from library_tests import cases, programs
from tests.support import moved, shares


@functools.cache
def on_one_device():
    state = cases.weather(cases.Whole(), 0)
    compiled = jax.jit(programs.atmosphere).lower(state).compile()
    return compiled, compiled(state)


class DinosaurTest(parameterized.TestCase):
    @parameterized.named_parameters(("levels", 0), ("zonal_wavenumber", 1), ("total_wavenumber", 2))
    def test_a_step_matches_one_device_in_few_shares_of_memory(self, dim):
        theirs, expected = on_one_device()
        state = cases.weather(cases.Sharded(), dim)
        ours = jshard.jit(programs.atmosphere, on_gather="raise").lower(state).compile()
        compare.assert_close(ours(state), expected, 1e-5)
        self.assertNotIn("all-gather", moved(ours))
        memory, arithmetic = shares(ours, theirs)
        self.assertLessEqual(memory, 2.5)
        self.assertLessEqual(arithmetic, 1.5)
