"""Checks `implementation=`, and wraps every call of a fused kernel so that XLA can compile it.

For example, ``check_implementation("attention", "cudnn", np.dtype("float32"))`` raises, because
cuDNN takes only floats of 16 bits.
"""

import importlib.util
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType

Implementation = Literal["xla", "pallas", "cudnn", "tokamax"] | None

# "xla" takes any floating dtype.
DTYPES = {
    "pallas": ("bfloat16", "float32"),
    "cudnn": ("bfloat16", "float16"),
    "tokamax": ("bfloat16", "float16"),
}


def check_implementation(
    op: str, implementation: str | None, dtype: np.dtype | None = None
) -> None:
    """Raises unless the implementation is known and installed, and takes ``dtype``."""
    if implementation not in (None, "xla", *DTYPES):
        raise ValueError(
            f"{op}: unknown implementation {implementation!r}. Use None or one of "
            f"{('xla', *DTYPES)}."
        )
    if implementation == "tokamax" and not importlib.util.find_spec("tokamax"):
        raise ModuleNotFoundError(
            f"{op}: implementation='tokamax' needs tokamax, and with it Python 3.12 and jax 0.12. "
            "Install jshard's `tokamax` extra, or use implementation='xla'.",
            name="tokamax",
        )
    if dtype is not None and dtype.name not in (
        taken := DTYPES.get(str(implementation), [dtype.name])
    ):
        raise ValueError(
            f"{op}: implementation={implementation!r} takes {' or '.join(taken)}, got {dtype}. "
            "Cast the operands, or use implementation='xla'."
        )


def enter(kernel: Callable[..., Any], *args: Any) -> Any:
    """``kernel(*args)`` with every mesh axis manual. Leaves that are not JAX arrays stay static.

    XLA cannot partition a fused kernel, even over mesh axes that split nothing. cuDNN's wrapper
    tries to, and fails for want of the devices, which no lowering of a primitive is told of. So
    even with no mesh there is a ``shard_map``, over one device.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        mesh = AbstractMesh((1,), ("device",), (AxisType.Auto,))
    if not mesh.auto_axes:
        return kernel(*args)
    leaves, tree = jax.tree.flatten(args)
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array)}

    def call(arrays: dict[int, jax.Array]) -> Any:
        return kernel(*jax.tree.unflatten(tree, [arrays.get(*pair) for pair in enumerate(leaves)]))

    whole, rest = jax.P(), set(mesh.auto_axes)
    return jax.shard_map(
        call, mesh=mesh, in_specs=whole, out_specs=whole, axis_names=rest, check_vma=False
    )(arrays)
