"""Sends the key blocks round the ring, with each transfer beside the work on another block.

Of 4 shards, shard 1 visits the keys of shards 1, 0, 3 and 2 in the forward pass. While it works on
one block, the next is on its way.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jshard.exchange.ring import Index, repeat, rotate
from jshard.ops.derivatives import Arrays, primal_of
from jshard.ops.platforms import mesh_platform

# Adds to the sums the key block that is here after so many rotations.
Visit = Callable[[Index, Arrays, Arrays], Arrays]
# The keys, the sums that stay, and the sums that are about to leave.
_State = tuple[Arrays, Arrays, Arrays]


def _send(
    arrays: Arrays, ring: tuple[str, ...], work: Callable[[], Arrays] = dict
) -> tuple[Arrays, Arrays]:
    """`rotate(arrays)`, and the result of the `work` that is to run meanwhile.

    On a GPU, XLA keeps only one transfer in flight, so keys, values and their derivatives go side
    by side in one array. And it may wait for that before the work, unless a barrier joins the two.
    """
    if mesh_platform(jax.sharding.get_abstract_mesh()) != "gpu":
        return rotate(arrays, ring), work()
    wide = {name: x for name, x in arrays.items() if primal_of(name) in ("key", "value")}
    rest = {name: x for name, x in arrays.items() if name not in wide}
    word = jnp.dtype(f"uint{8 * min((x.dtype.itemsize for x in wide.values()), default=4)}")
    words = [x.view(word) for x in wide.values()]
    packed = jnp.concatenate(words, -1) if words else None
    (packed, rest), done = lax.optimization_barrier((rotate((packed, rest), ring), work()))
    start = 0
    for (name, x), width in zip(wide.items(), (x.shape[-1] for x in words)):
        rest[name] = packed[..., start : start + width].view(x.dtype)
        start += width
    return rest, done


def circulate(
    visit: Visit, keys: Arrays, sums: Arrays, zeros: Arrays, ring: tuple[str, ...]
) -> Arrays:
    """Visits every key block. No transfer depends on the visit that it runs beside.

    Sums of the shape of `zeros` belong to each key block. They follow it one step behind, and the
    last visit is to this device's own block, so that their transfers too have a visit beside them.
    """
    hops = lax.axis_size(ring) - 1

    def pass_on(step: Index, carry: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
        return _send(carry[0], ring, lambda: visit(step, *carry))

    if not zeros:
        return visit(hops, *repeat(hops, pass_on, (keys, sums)))

    def add(step: Index, keys: Arrays, sums: Arrays, sent: Arrays) -> _State:
        arrived, new = _send(sent, ring, lambda: visit(step, keys, sums | zeros))
        return (
            {name: arrived[name] for name in keys if name in sent},
            {name: new[name] for name in sums},
            {name: new[name] + arrived.get(name, zeros[name]) for name in zeros},
        )

    def hop(step: Index, carry: _State) -> _State:
        keys, sums, leaving = carry
        return add(step + 1, keys, sums, keys | leaving if hops > 1 else keys)

    _, sums, leaving = repeat(hops, hop, (_send(keys, ring)[0], sums, zeros))
    _, sums, of_keys = add(0, keys, sums, leaving)
    return sums | of_keys
