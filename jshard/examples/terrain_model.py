"""The terrain example's model: ordinary flax, which knows nothing of meshes or padding."""

import jax
import jax.numpy as jnp
from flax import nnx

import jshard

# A scattered point adds 1, its height and its unit normal to its cell.
CHANNELS = 5
_BLURS = (3, 3, 5, 9)
_LANDMARKS = 10  # Along each side of the grid.


def _blur(x: jax.Array, size: int) -> jax.Array:
    for window in ((size, 1), (1, size)):
        x = nnx.avg_pool(x, window, padding="SAME")
    return x


def local_means(sums: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A blurred first guess at the heights, and features: how nearer points differ from it."""
    blurred = [sums]
    for size in _BLURS:
        blurred.append(_blur(blurred[-1], size))
    means = [x[..., 1:] / (x[..., :1] + 1e-3) for x in blurred]
    guess = means[-1][..., :1]
    features = []
    for x, mean in zip(blurred, means):
        near = jnp.tanh(20 * x[..., :1])
        features += [near, near * (mean[..., :1] - guess), mean[..., 1:3]]
    return guess[..., 0], jnp.concatenate([guess, *features], -1)


class LocalBlock(nnx.Module):
    """Each cell attends to the 7x7 cells around it."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.attention = jshard.nn.NeighborhoodAttention(2, width, kernel_size=7, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.attention(self.norm(x))


class GlobalBlock(nnx.Module):
    """Each cell attends to a coarse lattice of cells that spans the whole grid."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            1, width, attention_fn=jshard.nn.attention_fn, decode=False, keep_rngs=False, rngs=rngs
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        batch, rows, columns, width = x.shape
        cells = self.norm(x)
        landmarks = cells[:, :: -(-rows // _LANDMARKS), :: -(-columns // _LANDMARKS)]
        queries, keys = (tokens.reshape(batch, -1, width) for tokens in (cells, landmarks))
        return x + self.attention(queries, keys).reshape(x.shape)


class TerrainModel(nnx.Module):
    """Maps the sums of scattered points, `[rows, columns, CHANNELS]`, to each cell's height."""

    def __init__(self, width: int = 24, *, rngs: nnx.Rngs) -> None:
        self.layers = nnx.Sequential(
            nnx.Conv(5 + 4 * len(_BLURS), width, (3, 3), rngs=rngs),
            nnx.silu,
            LocalBlock(width, rngs),
            GlobalBlock(width, rngs),
            nnx.Linear(width, width, rngs=rngs),
            nnx.silu,
            nnx.Linear(width, 1, kernel_init=nnx.initializers.normal(0.02), rngs=rngs),
        )

    def __call__(self, sums: jax.Array) -> jax.Array:
        guess, features = local_means(sums[None])
        return (guess + self.layers(features)[..., 0])[0]
