"""Draws a random program from a seed, writes it as Python, and lists simpler ones like it.

A step is a kind and a seed, and becomes code only once the shape before it is known. So any step
can be left out, and what remains is still a valid program.

>>> from jshard.validation.programs.drawing import draw
>>> "def program(x):" in draw(0).script()
True
"""

from __future__ import annotations

import dataclasses
import functools
import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jshard.layout import balanced_sizes
from jshard.testing.cases import size_patterns
from jshard.validation.programs import steps

MESHES = [(3,), (4,), (8,), (2, 2), (2, 4), (4, 2), (3, 2), (1, 4), (4, 1), (2, 2, 2), (2, 1, 3)]
# The ways to run a program, with how often each is drawn. Eagerly, each operation is compiled.
# For "shares", which is run on request, its sharded dims are made long, and it is only compiled.
RUNS = {"jshard.jit": 0.8, "jax.jit": 0.12, "eager": 0.08, "shares": 0}
_LENGTHS = [1, 2, 2, 3, 3, 4, 4, 5, 6, 6, 8, 9, 12, 19]
_MOST_ELEMENTS, _MOST_DIMS, _LARGE = 60_000, 5, 2**21

Shapes = tuple[tuple[int, ...], tuple[int, ...]]


class Step(NamedTuple):
    """One line of a program, and the steps of the function that it calls, if any."""

    write: steps.Write
    seed: int
    body: tuple[Step, ...] = ()


class Split(NamedTuple):
    """How one dim of the argument is sharded."""

    dim: int
    axes: tuple[str, ...]
    sizes: tuple[int, ...]
    dynamic: bool = False


@dataclasses.dataclass(frozen=True)
class Program:
    """A function of one sharded array, and all that decides how it runs.

    Attributes:
      seed: the one that drew it, which also draws the argument's values.
      auto: whether the mesh axes are Auto, and not Explicit.
      grad: whether it also returns a gradient.
      optimised: whether XLA compiles it as it does by default, and not as quickly as it can.
      run: how it is run, which is one of `RUNS`.
    """

    seed: int
    mesh: tuple[int, ...]
    shape: tuple[int, ...]
    splits: tuple[Split, ...]
    steps: tuple[Step, ...]
    auto: bool = False
    x64: bool = False
    grad: bool = False
    optimised: bool = False
    run: str = "jshard.jit"

    @property
    def dtype(self) -> str:
        return "float64" if self.x64 and self.seed % 2 else "float32"

    def _enlarged(self) -> tuple[tuple[int, ...], list[Split]]:
        """The shape and the splits with long sharded dims, in sizes that are nearly even."""
        shape, count = list(self.shape), len(self.splits)
        long = (_LARGE * math.prod(shape[s.dim] for s in self.splits) / math.prod(shape)) ** (
            1 / count
        )
        for s in self.splits:
            shape[s.dim] *= int(long / shape[s.dim]) | 1
        even = [s._replace(sizes=balanced_sizes(shape[s.dim], len(s.sizes))) for s in self.splits]
        return tuple(shape), even

    @functools.cached_property
    def source(self) -> str:
        """Code that defines ``program``, its ``data``, and ``x``, which is that sharded."""
        large = self.run == "shares"
        shape, splits = self._enlarged() if large else (self.shape, self.splits)
        dynamic = {s.dim for s in splits if s.dynamic}
        longer = tuple(n + (d in dynamic) for d, n in enumerate(shape))
        with jax.enable_x64(self.x64):
            lines, _ = _write(
                self.steps, (shape, longer), self.dtype, 16 * _LARGE if large else _MOST_ELEMENTS
            )
        functions = [_function("chain" if self.grad else "program", lines)]
        if self.grad:
            lines = ["x, pullback = jax.vjp(chain, x)", "x = x, pullback(jnp.cos(x))"]
            functions.append(_function("program", lines))
        axes = {s.dim: s.axes for s in self.splits}
        spec = ", ".join(str(axes.get(d)) for d in range(max(axes) + 1))
        sizes = ", ".join(
            f"{s.dim}: jshard.Dynamic('n{s.dim}', {max(s.sizes) + 1}, {s.sizes})"
            if s.dynamic
            else f"{s.dim}: {s.sizes}"
            for s in splits
        )
        kinds = f"(jax.sharding.AxisType.{'Auto' if self.auto else 'Explicit'},) * {len(self.mesh)}"
        data = f"np.random.default_rng({self.seed}).uniform(-1, 1, {shape}).astype({self.dtype!r})"
        data = f"jax.ShapeDtypeStruct({shape}, {self.dtype!r})" if large else data
        x = f"jshard.shard(data, sharding, {{{sizes}}})"
        x = x if large else f"jshard.testing.poison({x})"
        return "\n\n\n".join(functions) + (
            f"\n\n\nmesh = jshard.testing.cases.make_mesh({self.mesh}, {kinds})\n"
            f"data = {data}\n"
            f"sharding = jax.NamedSharding(mesh, jax.P({spec}))\n"
            f"x = {x}\n"
        )

    def script(self) -> str:
        """A script that runs the program, and fails if it differs from one device."""
        return (
            f"{IMPORTS}\n"
            'jax.config.update("jax_num_cpu_devices", 8)\n'
            f'jax.config.update("jax_enable_x64", {self.x64})\n\n\n'
            f"{self.source}"
        )

    def simpler(self) -> Iterator[Program]:
        """Programs with one thing less, the boldest cuts first."""
        change = functools.partial(dataclasses.replace, self)
        for flag in ("grad", "x64", "optimised", "auto"):
            if getattr(self, flag):
                yield change(**{flag: False})
        if self.run in ("jax.jit", "eager"):
            yield change(run="jshard.jit")
        yield from (change(steps=fewer) for fewer in _fewer(self.steps))
        for i, s in enumerate(self.splits):
            before, after = self.splits[:i], self.splits[i + 1 :]
            even = balanced_sizes(sum(s.sizes), len(s.sizes))
            if before or after:
                yield change(splits=before + after)
            for other in (s._replace(dynamic=False), s._replace(sizes=even)):
                if other != s:
                    yield change(splits=(*before, other, *after))


IMPORTS = """\
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jshard.testing
"""


def draw(seed: int) -> Program:
    """The program of a seed."""
    rng = np.random.default_rng(seed)
    mesh = MESHES[rng.integers(len(MESHES))]
    shape = rng.choice(_LENGTHS, rng.integers(2, 5)).tolist()
    if rng.random() < 0.15:
        # The planner makes more choices for large values.
        shape[rng.integers(len(shape))] *= -(-5000 // math.prod(shape))
    axes: dict[int, list[tuple[str, int]]] = {}
    dims = rng.choice(len(shape), len(mesh), replace=len(mesh) > len(shape) or rng.random() < 0.4)
    for i, (dim, axis) in enumerate(zip(dims.tolist(), rng.permutation(len(mesh)))):
        if not i or rng.random() < 0.9:
            axes.setdefault(dim, []).append(("xyz"[axis], mesh[axis]))
    splits: list[Split] = []
    dynamic = rng.random() < 0.2
    for dim, own in sorted(axes.items()):
        names, counts = zip(*own)
        is_dynamic = dynamic and (not splits or rng.random() < 0.2)
        shape[dim] = max(shape[dim], 5) if is_dynamic else shape[dim]
        patterns = list(size_patterns(shape[dim], math.prod(counts)).values())
        sizes = patterns[rng.integers(len(patterns)) if rng.random() < 0.6 else 0]
        splits.append(Split(dim, names, sizes, is_dynamic))
    every = steps.KEEPING_SIZE | steps.CHANGING_SIZE | steps.CALLING
    chain = _chain(rng, steps.RESHAPES if rng.random() < 0.2 else every, 2, 5)
    auto, x64, grad, optimised = (rng.random(4) < [0.5, 0.2, 0.2, 0.08]).tolist()
    run = str(rng.choice(list(RUNS), p=list(RUNS.values())))
    return Program(seed, mesh, tuple(shape), tuple(splits), chain, auto, x64, grad, optimised, run)


def _chain(
    rng: np.random.Generator, weights: dict[steps.Write, float], least: int, most: int
) -> tuple[Step, ...]:
    odds = np.array(list(weights.values())) / sum(weights.values())
    chosen = [
        list(weights)[i] for i in rng.choice(len(odds), rng.integers(least, most + 1), p=odds)
    ]
    return tuple(
        Step(write, int(rng.integers(2**31)), _chain(rng, steps.KEEPING_SIZE, 1, 3))
        if write in steps.CALLING
        else Step(write, int(rng.integers(2**31)))
        for write in chosen
    )


def _fewer(chain: tuple[Step, ...]) -> Iterator[tuple[Step, ...]]:
    yield from (chain[:count] for count in range(1, len(chain)))
    for i, step in enumerate(chain):
        before, after = chain[:i], chain[i + 1 :]
        yield before + after
        if step.body:
            yield before + step.body + after
            yield from ((*before, step._replace(body=b), *after) for b in _fewer(step.body))


def _function(name: str, lines: Sequence[str]) -> str:
    return f"def {name}(x):\n" + textwrap.indent("\n".join([*lines, "return x"]), "    ")


def _write(
    chain: Sequence[Step], shapes: Shapes, dtype: str, most: int
) -> tuple[list[str], Shapes]:
    """The lines of the steps that apply, and the shapes of their result."""
    lines: list[str] = []
    for write, seed, body in chain:
        try:
            expression = write(steps.Operand(*shapes, np.random.default_rng(seed)))
        except LookupError:
            continue
        if expression is None:
            continue
        own = [f"x = {expression}"]
        if write in steps.CALLING:
            inner = (shapes[0][1:], shapes[1][1:]) if write is steps.rows else shapes
            own.insert(0, _function("f", _write(body, inner, dtype, most)[0]))
        result = functools.cache(functools.partial(_shape_after, _function("step", own), dtype))
        after = result(shapes[0]), result(shapes[1])
        if math.prod(after[0]) <= most and len(after[0]) <= _MOST_DIMS:
            lines, shapes = lines + own, after
    return lines, shapes


def _shape_after(source: str, dtype: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    names: dict[str, Any] = {"jax": jax, "jnp": jnp, "np": np, "lax": lax}
    exec(source, names)
    step: Callable[[jax.Array], jax.Array] = names["step"]
    return jax.eval_shape(step, jax.ShapeDtypeStruct(shape, dtype)).shape
