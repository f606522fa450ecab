"""Arguments are made on 8 simulated CPU devices, and `jshard.explain` retargets them."""

import jax

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
