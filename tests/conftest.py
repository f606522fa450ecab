"""Gives the tests 8 simulated CPU devices."""

import jax

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
# Compiling dominates these tests. This skips LLVM's passes, and leaves XLA's own as they are.
jax.config.update("jax_disable_most_optimizations", True)
