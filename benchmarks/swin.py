"""A Swin U-Net as it is usually written: shifted, masked windows, folded into the batch.

It is plain flax and knows nothing of jshard. Images are ``[batch, rows, columns, channels]``.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


@dataclasses.dataclass(frozen=True)
class Config:
    """The model's sizes. Only XLA's own partitioning needs ``constrain`` and ``fold=False``.

    ``depth`` is the number of blocks in each of the three stages. ``constrain`` is applied to
    activations whose dims 1 and 2 are rows and columns.
    """

    channels: int = 69
    width: int = 192
    heads: int = 6
    depth: int = 2
    patch: int = 4
    window: tuple[int, int] = (6, 12)
    fold: bool = True
    constrain: Callable[[jax.Array], jax.Array] = lambda x: x


def pad_to(x, multiples):
    rows, columns = (-n % multiple for n, multiple in zip(x.shape[1:], multiples))
    return jnp.pad(x, [(0, 0), (0, rows), (0, columns), (0, 0)])


def to_windows(x, window):
    (b, h, w, c), (rows, columns) = x.shape, window
    x = x.reshape(b, h // rows, rows, w // columns, columns, c).swapaxes(2, 3)
    return x.reshape(b, h // rows, w // columns, rows * columns, c)


def from_windows(x, window):
    (b, h, w, *_), (rows, columns) = x.shape, window
    return (
        x.reshape(b, h, w, rows, columns, -1).swapaxes(2, 3).reshape(b, h * rows, w * columns, -1)
    )


def shift_mask(h, w, window):
    """Keeps apart the pixels that only the cyclic shift has put in one window."""
    bands = [
        np.digitize(np.arange(n), [n - size, n - size // 2]) for n, size in zip((h, w), window)
    ]
    regions = to_windows((3 * bands[0][:, None] + bands[1])[None, ..., None], window)
    return np.where(regions != regions.swapaxes(-1, -2), -100, 0).astype(np.float32)


def relative_positions(window):
    """For each pair of pixels in a window, its row in the table of biases."""
    rows, columns = (i.ravel()[:, None] - i.ravel() for i in np.indices(window))
    return (rows + window[0] - 1) * (2 * window[1] - 1) + columns + window[1] - 1


class Block(nnx.Module):
    def __init__(self, config, width, shifted, rngs):
        self.config, self.shifted = config, shifted
        self.norms = nnx.List([nnx.LayerNorm(width, rngs=rngs) for _ in range(2)])
        self.qkv = nnx.Linear(width, 3 * width, rngs=rngs)
        offsets = relative_positions(config.window).max() + 1
        self.bias = nnx.Param(jnp.zeros((offsets, config.heads)))
        self.out = nnx.Linear(width, width, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def attend(self, windows, mask):
        shape, heads = windows.shape, self.config.heads
        if self.config.fold:
            windows = windows.reshape(-1, *shape[-2:])
        qkv = self.qkv(windows).reshape(*windows.shape[:-1], 3, heads, -1)
        q, k, v = jnp.moveaxis(qkv, (-3, -2), (0, -3))
        bias = self.bias[relative_positions(self.config.window)].transpose(2, 0, 1)
        scores = q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5 + bias
        if mask is not None:
            masked = (
                scores.reshape(shape[0], -1, *scores.shape[-3:]) if self.config.fold else scores
            )
            masked += mask.reshape(1, *masked.shape[1:-3], 1, *mask.shape[-2:])
            scores = masked.reshape(scores.shape)
        mixed = (jax.nn.softmax(scores) @ v).swapaxes(-3, -2)
        return self.out(mixed.reshape(windows.shape)).reshape(shape)

    def __call__(self, x):
        window, constrain = self.config.window, self.config.constrain
        y, shift, mask = pad_to(self.norms[0](x), window), np.array(window) // 2, None
        if self.shifted:
            y, mask = jnp.roll(y, -shift, (1, 2)), shift_mask(*y.shape[1:3], window)
        y = from_windows(constrain(self.attend(constrain(to_windows(y, window)), mask)), window)
        if self.shifted:
            y = jnp.roll(y, shift, (1, 2))
        x = constrain(x + y[:, : x.shape[1], : x.shape[2]])
        return constrain(x + self.down(nnx.gelu(self.up(self.norms[1](x)))))


class UNet(nnx.Module):
    """Blocks at two resolutions, with patch merging on the way down and expansion on the way up."""

    def __init__(self, config, rngs):
        def stage(width):
            shifts = [(config.depth - i) % 2 == 1 for i in range(config.depth)]
            return nnx.Sequential(*(Block(config, width, shifted, rngs) for shifted in shifts))

        self.config, width, patch = config, config.width, (config.patch, config.patch)
        self.embed = nnx.Conv(config.channels, width, patch, patch, padding="VALID", rngs=rngs)
        self.encode, self.middle, self.decode = stage(width), stage(2 * width), stage(width)
        self.norm = nnx.LayerNorm(4 * width, rngs=rngs)
        self.merge = nnx.Linear(4 * width, 2 * width, rngs=rngs)
        self.expand = nnx.Linear(2 * width, 4 * width, rngs=rngs)
        self.fuse = nnx.Linear(2 * width, width, rngs=rngs)
        self.recover = nnx.Linear(width, config.patch**2 * config.channels, rngs=rngs)

    def __call__(self, image):
        patch, constrain = (self.config.patch,) * 2, self.config.constrain
        skip = self.encode(constrain(self.embed(pad_to(image, patch))))
        y = pad_to(skip, (2, 2))
        y = jnp.concatenate([y[:, i::2, j::2] for j in (0, 1) for i in (0, 1)], -1)
        y = self.middle(constrain(self.merge(self.norm(y))))
        y = from_windows(self.expand(y), (2, 2))[:, : skip.shape[1], : skip.shape[2]]
        y = self.decode(constrain(self.fuse(jnp.concatenate([y, skip], -1))))
        return constrain(
            from_windows(self.recover(y), patch)[:, : image.shape[1], : image.shape[2]]
        )
