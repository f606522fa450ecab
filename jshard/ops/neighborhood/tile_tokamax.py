"""Tiles as a masked batch for tokamax's flash attention. `tile_xla` describes the signature."""

import functools

import jax

from jshard.ops import fused
from jshard.ops.fused import tokamax
from jshard.ops.neighborhood.tile_xla import Tiles


def _forward(tiles: Tiles, mask: jax.Array, scale: float) -> jax.Array:
    return tokamax.forward(tiles, scale, mask=mask.mT[:, None])[0]


def _backward(tiles: Tiles, d_out: jax.Array, mask: jax.Array, scale: float) -> Tiles:
    mask = mask.mT[:, None]
    out, softmax = tokamax.forward(tiles, scale, mask=mask)
    return tokamax.backward(tiles, out, softmax, d_out, scale, mask)


forward = functools.partial(fused.enter, _forward)
backward = functools.partial(fused.enter, _backward)
