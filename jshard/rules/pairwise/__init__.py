"""Values in which two dims want the same mesh axis, such as the scores of queries by keys.

No layout can hold such a *pairwise* value, so it is not computed where the program makes it. Each
reduction of it is a loop over tiles, with one side going round the ring, that makes the tile again
from the *thin* arrays behind it. ``jnp.exp(x @ y.T).sum(1)`` thus takes the memory of ``x`` and
``y``.

`detect` finds the values and `region` what lies behind one. `loop` is the loop, `tile` one turn
of it, and `folds` what it carries. `extremes` and `pins` keep a value in agreement with its own
maximum, though two loops may round it differently. `online` lets a softmax share one loop.
"""
