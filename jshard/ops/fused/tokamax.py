"""tokamax's flash attention for NVIDIA GPUs, with its softmax's sums as arguments and results.

Arrays are `[batch, length, heads, features]`, and sums `[batch, heads, length]`.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import backend

# The public module, `tokamax.ops.gpu`, also imports Triton, and has no mask of ranges.
from tokamax._src.ops.attention import base, pallas_mosaic_gpu

Mask = base.Mask
Softmax = tuple[jax.Array, jax.Array]  # Each row's largest score, and its sum of exp(score - that).

# Products of 16-bit floats are exact in float32, whatever precision the user has asked for.
_PRECISION = lax.Precision.DEFAULT


def _op() -> pallas_mosaic_gpu.PallasMosaicGpuFlashAttention:
    op, device = pallas_mosaic_gpu.PallasMosaicGpuFlashAttention(), backend.get_default_device()
    if not op.supported_on(device):
        raise ValueError(
            "implementation='tokamax' needs an NVIDIA GPU, an A100 or later, as JAX's default "
            f"device, which is {device.device_kind}. Use implementation='xla'."
        )
    return op


def forward(inputs: Sequence[jax.Array], scale: float, **masking: Any) -> tuple[jax.Array, Softmax]:
    """The output for query, key and value. A row that sees no key has zeros, and a sum of 0."""
    return _op()(
        *inputs, logits_scale=scale, precision=_PRECISION, return_residuals=True, **masking
    )


def backward(
    inputs: Sequence[jax.Array],
    out: jax.Array,
    softmax: Softmax,
    d_out: jax.Array,
    scale: float,
    mask: Any,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """These keys' share of the inputs' cotangents. `out` and `softmax` are those of all keys."""
    op = _op()
    arguments = op.bind(*inputs, logits_scale=scale, precision=_PRECISION, mask=mask).kwargs
    found = op.vjp(softmax, out, d_out, *inputs, **arguments)
    return found["q"], found["k"], found["v"]
