"""Checks the attention kernels on one GPU, then times them in bfloat16, forward plus backward.

Run as `python -m benchmarks.gpu`. tokamax, FlexAttention and NATTEN are timed if installed.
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

TOKENS, HEADS, FEATURES = (8192, 32_768), 8, 128
GRID, KERNEL = (2, 128, 128, 8, 64), 13
IMPLEMENTATIONS = ("xla", "cudnn", *(["tokamax"] if importlib.util.find_spec("tokamax") else []))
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
    """Neighborhood attention's mask, for JAX's or PyTorch's indices into the flattened grid."""
    rows, columns = GRID[1:3]

    def near(ours: Any, theirs: Any, length: int) -> Any:
        first = (ours - KERNEL // 2).clip(0, length - KERNEL)
        return (first <= theirs) & (theirs < first + KERNEL)

    across = near(query % columns, key % columns, columns)
    return near(query // columns, key // columns, rows) & across


def dense_cudnn(*inputs: jax.Array) -> jax.Array:
    tokens = jnp.arange(GRID[1] * GRID[2])
    mask = in_window(tokens[:, None], tokens)[None, None]
    flat = (jax.lax.collapse(x, 1, 3) for x in inputs)
    return jax.nn.dot_product_attention(*flat, mask=mask, implementation="cudnn").reshape(GRID)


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


def check(step: Step, exact: Sequence[np.ndarray]) -> None:
    for part, x, y in zip(("output", "d_query", "d_key", "d_value"), step(), exact, strict=True):
        found = np.asarray(x, np.float32) if isinstance(x, jax.Array) else x.float().cpu()
        error = np.abs(np.asarray(found) - y).max() / np.abs(y).max()
        if not error <= TOLERANCE:
            raise ValueError(f"Its {part} is off by {error:.3f} of its largest.")


def compare(
    title: str,
    ours: Callable[..., Any],
    arrays: Sequence[jax.Array],
    peers: Mapping[str, Step],
    at_most: float,
) -> bool:
    """Times each implementation and peer that gives the right values. Returns whether all do."""
    print(title, flush=True)
    exact, right = in_float32(ours, arrays), {}
    steps = {n: in_jax(functools.partial(ours, implementation=n), arrays) for n in IMPLEMENTATIONS}
    for name, step in {**steps, **peers}.items():
        try:
            check(step, exact)
            right[name] = step
        except Exception as error:
            print(f"  {name} FAILED. {type(error).__name__}: {str(error)[:500]}", flush=True)
    seconds = interleaved(right, rounds=5)
    print(" ", ", ".join(f"{name} {1e3 * time:.2f} ms" for name, time in seconds.items()))
    if best := min(steps.keys() & seconds, key=seconds.__getitem__, default=None):
        for peer in (peer for peer in peers if peer in seconds):
            report(f"  {best!r} against {peer}", seconds[best] / seconds[peer], at_most=at_most)
    return len(right) == len(steps) + len(peers)


def time_attention(tokens: int, is_causal: bool) -> bool:
    arrays = operands((1, tokens, HEADS, FEATURES))
    ours = functools.partial(jshard.ops.attention, is_causal=is_causal)
    stock = functools.partial(
        jax.nn.dot_product_attention, is_causal=is_causal, implementation="cudnn"
    )
    title = f"attention {arrays[0].shape}" + ", causal" * is_causal
    return compare(title, ours, arrays, {"cuDNN alone": in_jax(stock, arrays)}, at_most=1.1)


def time_neighborhood() -> bool:
    arrays = operands(GRID)
    # A build of PyTorch for CPUs cannot take these arrays.
    has_torch = importlib.util.find_spec("torch") and importlib.import_module("torch").version.cuda
    if has_torch and importlib.util.find_spec("natten"):
        na2d = importlib.import_module("natten").na2d
        peers = {"NATTEN": in_pytorch(functools.partial(na2d, kernel_size=KERNEL), arrays)}
    else:
        peers = {"dense cuDNN": in_jax(dense_cudnn, arrays)}
    if has_torch:
        peers["FlexAttention"] = in_pytorch(flex_attention(), arrays)
    ours = functools.partial(jshard.ops.na2d, kernel_size=KERNEL)
    return compare(f"na2d {GRID}, kernel {KERNEL}", ours, arrays, peers, at_most=1)


def main() -> None:
    # PyTorch needs its share of the GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if jax.default_backend() != "gpu":
        sys.exit(
            f"This needs an NVIDIA GPU, and JAX found {jax.devices()}. Install jshard[cuda12]."
        )
    print(jax.devices()[0].device_kind, "with jax", jax.__version__)
    passed = [time_attention(tokens, is_causal=False) for tokens in TOKENS]
    passed += [time_neighborhood(), time_attention(TOKENS[0], is_causal=True)]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
