"""A Swin U-Net as it is usually written: shifted, masked windows, folded into the batch."""

import jax
import jax.numpy as jnp
import numpy as np


def to_windows(x, window):
    (b, h, w, c), (rows, columns) = x.shape, window
    x = x.reshape(b, h // rows, rows, w // columns, columns, c)
    return x.transpose(0, 1, 3, 2, 4, 5).reshape(-1, rows * columns, c)


def from_windows(x, window, h, w):
    rows, columns = window
    x = x.reshape(-1, h // rows, w // columns, rows, columns, x.shape[-1])
    return x.transpose(0, 1, 3, 2, 4, 5).reshape(-1, h, w, x.shape[-1])


def shift_mask(h, w, window):
    """Keeps apart the pixels that only the cyclic shift has put in one window."""
    bands = [
        np.digitize(np.arange(n), [n - size, n - size // 2]) for n, size in zip((h, w), window)
    ]
    regions = to_windows((3 * bands[0][:, None] + bands[1])[None, ..., None], window)[..., 0]
    return np.where(regions[:, None] != regions[:, :, None], -100, 0).astype(np.float32)


def norm(x):
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def block(weights, x, window, shifted, heads=2):
    b, h, w, c = x.shape
    y = jnp.pad(norm(x), [(0, 0), (0, -h % window[0]), (0, -w % window[1]), (0, 0)])
    _, padded_h, padded_w, _ = y.shape
    shift = np.array(window) // 2
    y = to_windows(jnp.roll(y, -shift, (1, 2)) if shifted else y, window)
    count, n, _ = y.shape
    q, k, v = (y @ weights["qkv"]).reshape(count, n, 3, heads, -1).transpose(2, 0, 3, 1, 4)
    scores = q @ k.swapaxes(-1, -2) * (c // heads) ** -0.5 + weights["bias"]
    if shifted:
        mask = shift_mask(padded_h, padded_w, window)
        scores = scores.reshape(b, -1, heads, n, n) + mask[None, :, None]
        scores = scores.reshape(-1, heads, n, n)
    y = (jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(count, n, c) @ weights["out"]
    y = from_windows(y, window, padded_h, padded_w)
    x = x + (jnp.roll(y, shift, (1, 2)) if shifted else y)[:, :h, :w]
    return x + jax.nn.gelu(norm(x) @ weights["up"]) @ weights["down"]


def unet(weights, x, window):
    """Blocks at two resolutions, with patch merging on the way down and expansion on the way up."""
    b, h, w, c = x.shape
    skip = block(weights["encode"], x, window, shifted=True)
    y = jnp.pad(skip, [(0, 0), (0, h % 2), (0, w % 2), (0, 0)])
    y = jnp.concatenate([y[:, i::2, j::2] for j in (0, 1) for i in (0, 1)], -1)
    y = block(weights["middle"], norm(y) @ weights["merge"], window, shifted=True)
    _, half_h, half_w, _ = y.shape
    y = (y.reshape(b, -1, 2 * c) @ weights["expand"]).reshape(b, half_h, half_w, 2, 2, c)
    y = y.transpose(0, 1, 3, 2, 4, 5).reshape(b, 2 * half_h, 2 * half_w, c)[:, :h, :w]
    y = jnp.concatenate([y, skip], -1) @ weights["fuse"]
    return block(weights["decode"], y, window, shifted=False)


def _matrix(rng, rows, columns):
    return (rng.standard_normal((rows, columns)) / rows**0.5).astype(np.float32)


def block_weights(rng, c, window):
    n = window[0] * window[1]
    shapes = {
        "qkv": (c, 3 * c),
        "bias": (n, n),
        "out": (c, c),
        "up": (c, 2 * c),
        "down": (2 * c, c),
    }
    return {name: _matrix(rng, *shape) for name, shape in shapes.items()}


def unet_weights(rng, c, window):
    widths = {"encode": c, "middle": 2 * c, "decode": c}
    shapes = {"merge": (4 * c, 2 * c), "expand": (2 * c, 4 * c), "fuse": (2 * c, c)}
    blocks = {name: block_weights(rng, width, window) for name, width in widths.items()}
    return blocks | {name: _matrix(rng, *shape) for name, shape in shapes.items()}
