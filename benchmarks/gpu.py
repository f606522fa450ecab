"""Checks both attention kernels on one GPU, then times them in bfloat16, forward plus backward.

Run as `python -m benchmarks.gpu`. PyTorch's FlexAttention and NATTEN are timed if installed.
"""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jshard
from benchmarks.attention import with_gradients
from benchmarks.harness import interleaved, report

SEQUENCE = (1, 8192, 8, 128)
GRID, KERNEL = (2, 128, 128, 8, 64), 13
IMPLEMENTATIONS = ("xla", "cudnn")
# The error allowed against float32, as a share of the largest element: 8 roundings of bfloat16.
TOLERANCE = 2**-5

# Gives the output and the three gradients.
Step = Callable[[], Sequence[Any]]


def operands(shape: tuple[int, ...]) -> list[jax.Array]:
    """Query, key, value and the output's cotangent."""
    return list(jax.random.normal(jax.random.key(0), (4, *shape), jnp.bfloat16))


def in_jax(attend: Callable[..., Any], arrays: Sequence[jax.Array]) -> Step:
    step = jax.jit(with_gradients(attend))
    return lambda: jax.tree.leaves(step(*arrays))


def in_float32(attend: Callable[..., Any], arrays: Sequence[jax.Array]) -> list[np.ndarray]:
    with jax.default_matmul_precision("highest"):
        return jax.device_get(in_jax(attend, [x.astype(jnp.float32) for x in arrays])())


def in_pytorch(attend: Callable[..., Any], arrays: Sequence[jax.Array]) -> Step:
    import torch

    *inputs, cotangent = (torch.from_dlpack(x).clone() for x in arrays)
    inputs = [x.requires_grad_() for x in inputs]

    def step() -> Sequence[Any]:
        out = attend(*inputs)
        results = out.detach(), *torch.autograd.grad(out, inputs, cotangent)
        torch.cuda.synchronize()
        return results

    return step


def in_window(query: Any, key: Any) -> Any:
    """Neighborhood attention's mask, for PyTorch's indices into the flattened grid."""
    rows, columns = GRID[1:3]

    def near(ours: Any, theirs: Any, length: int) -> Any:
        first = (ours - KERNEL // 2).clamp(0, length - KERNEL)
        return (first <= theirs) & (theirs < first + KERNEL)

    across = near(query % columns, key % columns, columns)
    return near(query // columns, key // columns, rows) & across


def flex_attention(device: str = "cuda") -> Callable[..., Any]:
    import torch
    from torch.nn.attention import flex_attention as flex

    tokens = GRID[1] * GRID[2]
    blocks = flex.create_block_mask(
        lambda batch, head, query, key: in_window(query, key), None, None, tokens, tokens, device
    )
    compiled = torch.compile(flex.flex_attention)

    def attend(*inputs: Any) -> Any:
        out = compiled(*(x.flatten(1, 2).transpose(1, 2) for x in inputs), block_mask=blocks)
        return out.transpose(1, 2).reshape(GRID)

    return attend


def measure(title: str, steps: Mapping[str, Step], exact: Sequence[np.ndarray]) -> dict[str, float]:
    """The seconds of each step. It exits if one is wrong."""
    for name, step in steps.items():
        for part, x, y in zip(("output", "d_query", "d_key", "d_value"), step(), exact):
            found = np.asarray(x, np.float32) if isinstance(x, jax.Array) else x.float().cpu()
            error = np.abs(np.asarray(found) - y).max() / np.abs(y).max()
            if not error <= TOLERANCE:
                sys.exit(f"{title}: the {part} of {name} is off by {error:.3f} of its largest.")
    seconds = interleaved(steps, rounds=20)
    print(f"{title}: values agree;", ", ".join(f"{n} {1e3 * t:.2f} ms" for n, t in seconds.items()))
    return seconds


def time_attention(is_causal: bool) -> None:
    arrays = operands(SEQUENCE)
    ours = functools.partial(jshard.ops.attention, is_causal=is_causal)
    stock = functools.partial(jax.nn.dot_product_attention, is_causal=is_causal)
    steps = {n: in_jax(functools.partial(ours, implementation=n), arrays) for n in IMPLEMENTATIONS}
    steps["cuDNN alone"] = in_jax(functools.partial(stock, implementation="cudnn"), arrays)
    title = f"attention {SEQUENCE}" + ", causal" * is_causal
    seconds = measure(title, steps, in_float32(stock, arrays))
    report("  'xla' against cuDNN alone", seconds["xla"] / seconds["cuDNN alone"])
    report("  'cudnn' against cuDNN alone", seconds["cudnn"] / seconds["cuDNN alone"], at_most=1.1)


def time_neighborhood() -> None:
    arrays = operands(GRID)
    ours = functools.partial(jshard.ops.na2d, kernel_size=KERNEL)
    steps = {n: in_jax(functools.partial(ours, implementation=n), arrays) for n in IMPLEMENTATIONS}
    peers = {}
    if importlib.util.find_spec("torch"):
        peers["FlexAttention"] = in_pytorch(flex_attention(), arrays)
    if importlib.util.find_spec("natten"):
        na2d = importlib.import_module("natten").na2d
        peers["NATTEN"] = in_pytorch(functools.partial(na2d, kernel_size=KERNEL), arrays)
    seconds = measure(f"na2d {GRID}, kernel {KERNEL}", steps | peers, in_float32(ours, arrays))
    best = min(IMPLEMENTATIONS, key=seconds.__getitem__)
    for peer in peers:
        report(f"  {best!r} against {peer}", seconds[best] / seconds[peer], at_most=1)
    if not peers:
        print("  Install a CUDA build of torch, and natten, to time the peers.")


def main() -> None:
    # PyTorch needs its share of the GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if jax.default_backend() != "gpu":
        sys.exit(
            f"This needs an NVIDIA GPU, and JAX found {jax.devices()}. Install jshard[cuda12]."
        )
    print(jax.devices()[0].device_kind, "with jax", jax.__version__)
    time_attention(is_causal=False)
    time_attention(is_causal=True)
    time_neighborhood()


if __name__ == "__main__":
    main()
