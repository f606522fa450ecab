"""A sample: one small call of an operation, as data that the sweep lays out in every way."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jshard.compat import primitives as primitives

Draw = Callable[[np.random.Generator, tuple[int, ...], Mapping[str, int]], Any]


class Arg(NamedTuple):
    """How to fill an operand. Each function takes a generator, a shape and the factors' lengths.

    ``draw`` stays within the operation's domain. ``wide`` leaves it, so that running locally does
    not look right merely on values within it.
    """

    dtype: Any
    draw: Draw
    wide: Draw | None = None


def grid_step(dtype: Any) -> float:
    """A spacing of values whose sums are exact in ``dtype``."""
    return 2.0**-3 if jnp.finfo(dtype).bits < 32 else 2.0**-10


def floats(low: float = -2, high: float = 2, dtype: Any = np.float32) -> Arg:
    """Values in an open interval: distinct as far as the grid allows, and never whole numbers."""

    def draw(grid: np.ndarray, rng: Any, shape: Any, _: Any) -> Any:
        count = math.prod(shape)
        real, imag = (rng.choice(grid, shape, replace=count > len(grid)) for _ in range(2))
        return real + 1j * imag if np.dtype(dtype).kind == "c" else real

    def wide(rng: Any, shape: Any, _: Any) -> Any:
        grids = np.arange(-6, 6, step), np.arange(-2.0, 3)
        return np.where(rng.random(shape) < 0.5, *(draw(grid, rng, shape, _) for grid in grids))

    step = grid_step(dtype)
    return Arg(dtype, functools.partial(draw, np.arange(low + step, high, 2 * step)), wide)


def integers(low: int = -9, high: int = 10, dtype: Any = np.int32) -> Arg:
    """Integers in ``[low, high)``, with ties."""
    least, most = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    extremes = np.array(
        [least, least + 1, low, 0, 1, 2, 5, high - 1, most // 3, most - 1, most], dtype
    )
    return Arg(
        dtype,
        lambda rng, shape, _: rng.integers(low, high, shape),
        lambda rng, shape, _: rng.choice(extremes, shape),
    )


def indices(factor: str, beyond: int = 0) -> Arg:
    """Indices into ``factor``, with repeats, and as far as ``beyond`` past either end."""
    return Arg(np.int32, lambda rng, shape, n: rng.integers(-beyond, n[factor] + beyond, shape))


def booleans(share: float = 0.5) -> Arg:
    """True with the probability ``share``."""
    return Arg(np.bool_, lambda rng, shape, _: rng.random(shape) < share)


def given(array: Any) -> Arg:
    """These values, cut short where the sweep shortens a dim."""
    array = np.asarray(array)
    return Arg(jnp.result_type(array), lambda _, shape, __: array[(*map(slice, shape), ...)])


FLOAT, POSITIVE, COMPLEX = floats(), floats(0.25, 3), floats(dtype=np.complex64)
INT, BOOL, WORD = integers(), booleans(), integers(0, 2**32, np.uint32)

# How much of the sweep a sample gets. `placements.py` spells these out.
VARIANT, COVER, PRODUCT = range(3)


@dataclasses.dataclass(eq=False)
class Sample:
    """``fn`` on operands whose dims are named by ``dims``, as in ``"rows k, k, "``.

    Attributes:
      ops: the space-separated names of the rules that it must reach, in its value or its gradient.
      dims: operands that share a name must be aligned on it. A number is a dim of that length
        which no other operand shares.
      args: an `Arg` for each operand, or one for all.
      label: tells apart the samples of one rule.
      focus: the factors that get every pattern of sizes; by default the first.
      lengths: by default 8 for those in focus, and small lengths that differ for the others.
      static: the factors on which run-time sizes may be refused, or "*" for all.
      effort: a ``VARIANT`` gets the splits of its focus only; ``COVER`` adds each placement of each
        operand; ``PRODUCT`` adds their combinations.
      grad: whether JAX can differentiate it.
      lenient: whether it moves misaligned operands and does not refuse them.
      gathers: whether a gather is what it asks for.
      auto: whether the mesh axes must be Auto or must be Explicit; by default they take turns.
      prepare: changes the sharded operands before the call, outside jit.
    """

    ops: str
    fn: Callable[..., Any]
    dims: str = "rows columns"
    args: Arg | Sequence[Arg] = FLOAT
    label: str = ""
    _: dataclasses.KW_ONLY
    focus: str = ""
    lengths: Mapping[str, int] = dataclasses.field(default_factory=dict)
    static: str = ""
    effort: int = COVER
    grad: bool = True
    lenient: bool = False
    gathers: bool = False
    auto: bool | None = None
    prepare: Callable[..., Sequence[Any]] | None = None

    def __post_init__(self) -> None:
        self.terms = [
            [f"{word}@{i}.{d}" if word.isdigit() else word for d, word in enumerate(term.split())]
            for i, term in enumerate(self.dims.split(","))
        ]
        self.operands = [self.args] * len(self.terms) if isinstance(self.args, Arg) else self.args
        self.factors = list(dict.fromkeys(f for term in self.terms for f in term))
        self.focused = self.focus.split() or self.factors[:1]
        small = itertools.cycle([3, 5, 2])
        usual = {f: 8 if f in self.focused else next(small) for f in self.factors}
        fixed = {f: int(f.partition("@")[0]) for f in self.factors if "@" in f}
        self.lengths = usual | fixed | dict(self.lengths)

    @property
    def name(self) -> str:
        return f"{self.ops.split()[0]}({self.dims}){self.label and ' ' + self.label}"

    def is_static(self, factor: str) -> bool:
        """Whether run-time sizes may be refused on ``factor``."""
        return self.static == "*" or factor in self.static.split() or "@" in factor
