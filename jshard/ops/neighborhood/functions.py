"""Defines `na1d`, `na2d` and `na3d`, which check their arguments and bind one primitive.

The three differ only in the number of spatial dims. For ``x`` of shape (1, 17, 12, 2, 8),
``na2d(x, x, x, 7)`` has each cell of a 17 by 12 grid attend to the 7 by 7 cells around it.
"""

import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jshard.array.dispatch import accepts_shard_arrays
from jshard.ops.attention.arguments import key_head_copies
from jshard.ops.attention.fused import Implementation, check_implementation
from jshard.ops.lengths import broadcasts_to, check_run_time_lengths
from jshard.ops.neighborhood.local import NeighborhoodOptions
from jshard.ops.neighborhood.sharded import PASSES
from jshard.ops.neighborhood.window import Neighborhood, PerDim, PerDimFlag, make_windows
from jshard.ops.primitive import AnyArray


class Inputs(NamedTuple):
    """The differentiable operands."""

    query: Any
    key: Any
    value: Any
    additional_keys: Any = None
    additional_values: Any = None
    relative_bias: Any = None


@accepts_shard_arrays
def na1d(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    kernel_size: PerDim,
    stride: PerDim = 1,
    dilation: PerDim = 1,
    is_causal: PerDimFlag = False,
    scale: ArrayLike | None = None,
    additional_keys: AnyArray | None = None,
    additional_values: AnyArray | None = None,
    *,
    periodic: PerDimFlag = False,
    key_mask: AnyArray | None = None,
    relative_bias: AnyArray | None = None,
    implementation: Implementation = None,
) -> Any:
    """Neighborhood attention over `[batch, length, heads, dim]`. `na2d` explains the arguments.

    >>> x = jnp.ones((1, 17, 2, 8))
    >>> jshard.ops.na1d(x, x, x, kernel_size=5, is_causal=True).shape
    (1, 17, 2, 8)
    """
    inputs = Inputs(query, key, value, additional_keys, additional_values, relative_bias)
    window = kernel_size, stride, dilation, is_causal, periodic
    return _checked_call(1, inputs, window, scale, key_mask, implementation)


@accepts_shard_arrays
def na2d(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    kernel_size: PerDim,
    stride: PerDim = 1,
    dilation: PerDim = 1,
    is_causal: PerDimFlag = False,
    scale: ArrayLike | None = None,
    additional_keys: AnyArray | None = None,
    additional_values: AnyArray | None = None,
    *,
    periodic: PerDimFlag = False,
    key_mask: AnyArray | None = None,
    relative_bias: AnyArray | None = None,
    implementation: Implementation = None,
) -> Any:
    """Neighborhood attention on a grid: each query attends to a window of keys around it.

    The semantics are NATTEN's. Batch, spatial and head dims may be sharded, alike in query, key and
    value; only the halo of keys and values moves. Window arguments take one value or one a dim.

    Args:
        query: `[batch, rows, columns, heads, dim]`.
        key: `[batch, rows, columns, kv_heads, dim]`, where `kv_heads` divides `heads`.
        value: `[batch, rows, columns, kv_heads, value_dim]`.
        kernel_size: The window's keys, at least 2. At an edge the window shifts inward.
        stride: How many consecutive queries share a window. The output does not shrink.
        dilation: The step between a window's keys. `kernel_size * dilation` must fit in the dim.
        is_causal: Whether the window ends at the query.
        scale: Multiplies the scores; `dim ** -0.5` by default. It may be a traced scalar.
        additional_keys: `[batch, count, kv_heads, dim]`, seen by every query in the same softmax.
        additional_values: `[batch, count, kv_heads, value_dim]`.
        periodic: Whether the window wraps around the dim and does not shift.
        key_mask: Booleans that broadcast to `[batch, rows, columns]`. Keys and values under False
            are ignored, even if NaN. A query left with no key gives zeros.
        relative_bias: `[heads, 2 * k0 - 1, 2 * k1 - 1]` for a `kernel_size` of `(k0, k1)`, added
            to the scaled scores. Along each dim its index is the key's position less the query's,
            in steps of the dilation, plus `k - 1`. Only "xla" takes it.
        implementation: "xla" (the default), "pallas" for TPUs, or "tokamax" or "cudnn" for
            NVIDIA GPUs.

    Returns:
        `[batch, rows, columns, heads, value_dim]`, split like the query.

    >>> grid = NamedSharding(mesh, P(None, "x"))
    >>> x = jshard.shard(np.ones((1, 17, 12, 2, 8)), grid, sizes=(5, 0, 9, 3))
    >>> jshard.ops.na2d(x, x, x, kernel_size=7, periodic=(False, True)).sizes(1)
    (5, 0, 9, 3)
    """
    inputs = Inputs(query, key, value, additional_keys, additional_values, relative_bias)
    window = kernel_size, stride, dilation, is_causal, periodic
    return _checked_call(2, inputs, window, scale, key_mask, implementation)


@accepts_shard_arrays
def na3d(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    kernel_size: PerDim,
    stride: PerDim = 1,
    dilation: PerDim = 1,
    is_causal: PerDimFlag = False,
    scale: ArrayLike | None = None,
    additional_keys: AnyArray | None = None,
    additional_values: AnyArray | None = None,
    *,
    periodic: PerDimFlag = False,
    key_mask: AnyArray | None = None,
    relative_bias: AnyArray | None = None,
    implementation: Implementation = None,
) -> Any:
    """Neighborhood attention over `[batch, x, y, z, heads, dim]`. `na2d` explains the arguments.

    >>> video = jnp.ones((1, 4, 6, 6, 2, 8))
    >>> jshard.ops.na3d(video, video, video, 3, is_causal=(True, False, False)).shape
    (1, 4, 6, 6, 2, 8)
    """
    inputs = Inputs(query, key, value, additional_keys, additional_values, relative_bias)
    window = kernel_size, stride, dilation, is_causal, periodic
    return _checked_call(3, inputs, window, scale, key_mask, implementation)


def _checked_call(
    rank: int,
    inputs: Inputs,
    window: Any,
    scale: Any,
    key_mask: AnyArray | None,
    implementation: Implementation,
) -> jax.Array:
    op = f"na{rank}d"
    _check_shapes(op, rank, inputs)
    windows = make_windows(op, inputs.query.shape[1:-2], *window)
    dtype = _common_dtype(op, inputs)
    if inputs.relative_bias is not None:
        _check_relative_bias(op, inputs, windows, implementation)
    check_implementation(op, implementation, dtype)
    if key_mask is not None:
        key_mask = jnp.asarray(key_mask)
        _check_key_mask(op, key_mask, inputs.key.shape[:-2])
    if scale is None:
        scale = max(inputs.query.shape[-1], 1) ** -0.5
    if np.ndim(scale) != 0:
        raise ValueError(
            f"{op}: scale must be a scalar, but has shape {np.shape(scale)}. To scale each head "
            "differently, multiply the query."
        )
    static = isinstance(scale, numbers.Real)
    # The kernel is traced later, perhaps outside the caller's `jax.default_matmul_precision`.
    precision = jax.default_matmul_precision.value
    options = NeighborhoodOptions(
        windows, float(scale) if static else 1.0, implementation or "xla", precision
    )
    query, key, value, *additional, bias = jax.tree.map(lambda x: jnp.asarray(x, dtype), inputs)
    shape = (*query.shape[:-1], value.shape[-1])
    if 0 in shape:
        return jnp.zeros(shape, dtype)
    if not static:
        query = (query * scale).astype(dtype)
    if (copies := key_head_copies(query, key.shape[-2])) > 1:
        key, value, *additional = jax.tree.map(
            lambda x: x.repeat(copies, axis=-2), (key, value, *additional)
        )
    kv_heads = key.shape[-2]
    query = query.reshape(*key.shape[:-1], query.shape[-2] // kv_heads, query.shape[-1])
    additional = [
        jnp.broadcast_to(x, (shape[0], *x.shape[1:]))
        for x in additional
        if x is not None and x.shape[1]
    ]
    if bias is not None:
        bias = bias.reshape(*query.shape[-3:-1], *bias.shape[1:])
    operands = Inputs(query, key, value, *additional)._replace(relative_bias=bias)._asdict()
    if key_mask is not None:
        operands["key_mask"] = jnp.broadcast_to(key_mask, key.shape[:-2])
    return PASSES(operands, options)["out"].reshape(shape)


def _check_shapes(op: str, rank: int, inputs: Inputs) -> None:
    query, key, value = (x.shape for x in inputs[:3])
    for name, shape in zip(Inputs._fields, (query, key, value)):
        if len(shape) != rank + 3:
            raise ValueError(
                f"{op}: {name} has shape {shape}, but must have {rank + 3} dims: "
                f"[batch, {rank} spatial, heads, dim]. Add a batch or head dim of length 1."
            )
    check_run_time_lengths(op, {"the query": query[:-2], "the key": key[:-2]})
    check_run_time_lengths(op, {"the key": key[:-2], "the value": value[:-2]})
    if query[:-2] != key[:-2] or query[-1] != key[-1] or key[:-1] != value[:-1] or not key[-1]:
        raise ValueError(
            f"{op}: query {query}, key {key} and value {value} do not fit. All need the same batch "
            "and spatial dims, query and key the same nonzero last dim, and key and value the "
            "same heads."
        )
    if not key[-2] or query[-2] % key[-2]:
        raise ValueError(
            f"{op}: the query's {query[-2]} heads must be a multiple of the key's {key[-2]}."
        )
    if (inputs.additional_keys is None) != (inputs.additional_values is None):
        raise ValueError(f"{op}: give both additional_keys and additional_values, or neither.")
    if inputs.additional_keys is None:
        return
    count = inputs.additional_keys.shape[1:2]
    for name, x, like in zip(Inputs._fields[3:], inputs[3:], (key, value)):
        expected = (like[0], *count, *like[-2:])
        if x.shape not in (expected, (1, *expected[1:])):
            raise ValueError(
                f"{op}: {name} has shape {x.shape}, but must be [batch, count, kv_heads, dim], "
                f"here {expected}."
            )


def _common_dtype(op: str, inputs: Inputs) -> np.dtype:
    dtype = jnp.result_type(*(x.dtype for x in inputs[:5] if x is not None))
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{op}: the operands are {dtype}. Cast them to a floating-point dtype.")
    return dtype


def _check_relative_bias(
    op: str, inputs: Inputs, windows: tuple[Neighborhood, ...], implementation: Implementation
) -> None:
    bias, expected = inputs.relative_bias, (inputs.query.shape[-2], *(w.offsets for w in windows))
    if (shape := getattr(bias, "shape", None)) != expected:
        raise ValueError(
            f"{op}: relative_bias must be an array of shape {expected}: the query's heads, then "
            f"2 * kernel_size - 1 for each spatial dim. Got {bias if shape is None else shape}."
        )
    if not jnp.issubdtype(bias.dtype, jnp.floating):
        raise TypeError(f"{op}: relative_bias is {bias.dtype}. Cast it to a floating-point dtype.")
    if implementation not in (None, "xla"):
        raise ValueError(
            f"{op}: implementation={implementation!r} cannot take a relative_bias. Use "
            "implementation='xla'."
        )


def _check_key_mask(op: str, key_mask: jax.Array, shape: tuple[int, ...]) -> None:
    if key_mask.dtype != bool:
        raise TypeError(
            f"{op}: key_mask is {key_mask.dtype}. Give booleans, True for the keys that count."
        )
    if not broadcasts_to(key_mask.shape, shape):
        raise ValueError(
            f"{op}: key_mask has shape {key_mask.shape}, which does not broadcast to the key's "
            f"batch and spatial dims, {shape}."
        )
