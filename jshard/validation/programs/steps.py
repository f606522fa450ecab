"""The steps of a random program. Each writes an expression in ``x`` that suits its shape.

For an ``x`` of shape (2, 19, 3), `merge` may write ``x.reshape(-1, 3)``. A step gives ``None``
where it does not apply. Values stay near 1, so that one tolerance serves the whole chain.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

T = TypeVar("T")


@dataclasses.dataclass
class Operand:
    """The shape of ``x``, and the one that it has if the run-time dim has a row more."""

    shape: tuple[int, ...]
    longer: tuple[int, ...]
    rng: np.random.Generator

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def pick(self, options: Sequence[T]) -> T:
        return options[self.between(0, len(options) - 1)]

    def between(self, low: int, high: int) -> int:
        return int(self.rng.integers(low, high + 1))

    def is_static(self, dim: int) -> bool:
        return self.shape[dim] == self.longer[dim]

    def dim(self, least: int = 2, static: bool = False) -> int:
        """A dim of ``least`` rows or more. It raises ``LookupError`` if there is none."""
        dims = [d for d, n in enumerate(self.shape) if n >= least]
        dims = [d for d in dims if self.is_static(d) or not static]
        return dims[self.rng.integers(max(len(dims), 1))]

    def lengths(self, dims: range) -> list[str]:
        return [str(self.shape[d]) if self.is_static(d) else f"x.shape[{d}]" for d in dims]

    def divisor(self, *dims: int) -> int:
        """A number that divides the product of these dims at any run-time length."""
        most = math.gcd(*(math.prod(s[d] for d in dims) for s in (self.shape, self.longer)))
        return self.pick([n for n in range(2, most // 2 + 1) if most % n == 0] or [most, 1])

    def reshaped(self, dims: range, *new: int) -> str:
        before, after = range(dims.start), range(dims.stop, self.ndim)
        lengths = [*self.lengths(before), *map(str, new), *self.lengths(after)]
        return f"x.reshape({', '.join(lengths)})"

    def span(self, least: int) -> range:
        """Some neighbouring dims."""
        spans = [range(a, b) for b in range(self.ndim + 1) for a in range(b - least + 1)]
        return self.pick([span for span in spans for _ in span[1:]] or [range(self.ndim)])


def _at(dim: int, index: str) -> str:
    return f"[{':, ' * dim}{index}]"


def _wave(*shape: int) -> str:
    return f"np.cos(np.arange({math.prod(shape)}, dtype=x.dtype)).reshape({shape})"


def _traced(number: int) -> str:
    return f"lax.optimization_barrier({number})"


def merge(x: Operand) -> str | None:
    return x.reshaped(x.span(2), -1) if x.ndim > 1 else None


def split(x: Operand) -> str:
    d = x.dim()
    return x.reshaped(range(d, d + 1), *x.pick([(-1, n := x.divisor(d)), (n, -1)]))


def regroup(x: Operand) -> str:
    dims = x.span(2)
    return x.reshaped(dims, *x.pick([(-1, n := x.divisor(*dims)), (n, -1)]))


def refold(x: Operand) -> str | None:
    """Folds dims into a batch, and takes the first ones out again."""
    dims = x.span(2)
    lead = range(dims.start, x.between(dims.start + 1, max(dims.stop - 1, dims.start + 1)))
    again = x.reshaped(range(lead.stop, dims.stop), -1).removeprefix("x")
    return f"jnp.sin({x.reshaped(dims, -1)}){again}" if x.ndim > 1 else None


def transpose(x: Operand) -> str | None:
    order = x.rng.permutation(x.ndim).tolist()
    return f"x.transpose({order})" if order != sorted(order) else None


def unit_dim(x: Operand) -> str:
    if ones := [d for d in range(x.ndim) if x.shape[d] == x.longer[d] == 1 and x.ndim > 1]:
        return f"x.squeeze({x.pick(ones)})"
    return f"jnp.expand_dims(x, {x.between(0, x.ndim)})"


def rotate(x: Operand) -> str:
    d, shift = x.dim(), x.between(-4, 4)
    return x.pick([f"jnp.flip(x, {d})", *[f"jnp.roll(x, {shift or _traced(3)}, {d})"] * 2])


def position(x: Operand) -> str:
    d = x.dim()
    rows = f"lax.broadcasted_iota(x.dtype, x.shape, {d})"
    options = [f"x * jnp.cos({rows})", f"jnp.where({rows} % 3 == 1, -x, x + 1)"]
    if all(map(x.is_static, range(d, x.ndim))):
        options += [f"x + {_wave(*x.shape[d:])}"] * 2
    return x.pick(options)


def noise(x: Operand) -> str:
    return "x * jax.random.uniform(jax.random.key(1), x.shape, x.dtype)"


def normalize(x: Operand) -> str:
    d = x.dim()
    reduced = f"x.{x.pick(['mean', 'mean', 'max', 'min'])}({d}, keepdims=True)"
    winner = f"jnp.cos(x.argmax({d}, keepdims=True).astype(x.dtype))"
    return x.pick([f"x - {reduced} / 2", f"x * {reduced}", f"x + {winner}", "x + x.mean()"])


def accumulate(x: Operand) -> str:
    d = x.dim()
    return x.pick([f"jnp.cumsum(x, {d}) / {x.shape[d]}", f"lax.cummax(x, {d}, reverse=True)"])


def order(x: Operand) -> str:
    d = x.dim()
    spectrum = f"jnp.fft.fft(x, axis={x.dim(static=True)}, norm='ortho')"
    return x.pick([f"jnp.sort(x, {d})", f"(lambda z: z.real + z.imag)({spectrum})"])


def write(x: Operand) -> str:
    d = x.dim(3)
    rows = f"np.array({x.rng.permutation(x.shape[d])[:3].tolist()})"
    first = f"x{_at(d, ':2')}"
    return x.pick(
        [
            f"x.at{_at(d, '1:')}.set(x{_at(d, ':-1')} + 1)",
            f"x.at{_at(d, rows)}.{x.pick(['add', 'set', 'max'])}(0.5)",
            f"lax.dynamic_update_slice_in_dim(x, -{first}, {_traced(x.shape[d] // 2)}, {d})",
        ]
    )


def cut(x: Operand) -> str:
    d = x.dim(3)
    n = x.shape[d]
    low, high = x.between(0, n // 3), x.between(1, n // 3)
    options = [f"{low}:-{high}", f"{high}:", f"{low}::{x.between(2, 3)}"]
    options += [str(x.between(0, n - 1))] * (x.ndim > 1)
    window = f"lax.dynamic_slice_in_dim(x, {_traced(low)}, {n - high}, {d})"
    return x.pick([f"x{_at(d, index)}" for index in options] + [window] * x.is_static(d))


def pad(x: Operand) -> str:
    d = x.dim(3)
    widths = [(x.between(0, 2), x.between(1, 2)) if i == d else (0, 0) for i in range(x.ndim)]
    mode = x.pick(["constant", "constant", "edge", "wrap"]) if x.is_static(d) else "constant"
    return f"jnp.pad(x, {widths}, {mode!r})"


def join(x: Operand) -> str:
    d = x.dim()
    return x.pick(
        [
            f"jnp.concatenate([x, x * x], {d})",
            f"jnp.concatenate([-x{_at(d, '1:')}, x], {d})",
            f"jnp.stack([x, x * x], {x.between(0, x.ndim)})",
            f"jnp.repeat(x, 2, {d})",
            f"jnp.tile(x, {[1 + (i == d) for i in range(x.ndim)]})",
        ]
    )


def reduce(x: Operand) -> str | None:
    return f"x.{x.pick(['mean', 'max'])}({x.dim(1)})" if x.ndim > 1 else None


def product(x: Operand) -> str:
    d = x.dim(static=True)
    n = x.shape[d]
    options = [f"jnp.tensordot(x, {_wave(n, x.between(2, 6))}, ({d}, 0)) / {n}"]
    if x.ndim > 1:
        options += [f"x.mT @ jnp.sin(x) / {x.shape[-2]}"]
        options += [f"jnp.sin(x @ x.mT / {x.shape[-1]}) @ x / {x.shape[-2]}"]
    return x.pick([options[0], *options])


def take(x: Operand) -> str:
    d = x.dim()
    rows = f"np.array({x.rng.integers(x.shape[d], size=x.between(2, 7)).tolist()})"
    computed = f"(jnp.arange(x.shape[{d}]) * {_traced(5)} + 1) % x.shape[{d}]"
    return f"jnp.take(x, {x.pick([rows, computed])}, {d})"


def pool(x: Operand) -> str:
    d, stride = x.dim(3, static=True), x.between(1, 2)
    window, strides = ([n if i == d else 1 for i in range(x.ndim)] for n in (3, stride))
    start, fn = x.pick([("0.0", "lax.add"), ("-np.inf", "lax.max")])
    return f"lax.reduce_window(x, {start}, {fn}, {window}, {strides}, 'SAME') / 2"


# The steps below call a function of further steps, which is named `f` and keeps the size of `x`.
_SAME = "f(x).reshape(x.shape)"


def residual(x: Operand) -> str:
    return x.pick([f"x * {_SAME}", "(lambda y: y * x.reshape(y.shape))(f(x))"])


def branches(x: Operand) -> str:
    flat = "jnp.concatenate([f(x).reshape(-1), x.reshape(-1)])"
    return x.pick([flat, f"jnp.concatenate([x, {_SAME}], {x.dim(1)})"])


def loop(x: Operand) -> str:
    return x.pick(
        [
            f"lax.fori_loop(0, 2, lambda _, x: {_SAME}, x)",
            f"lax.scan(lambda x, _: ({_SAME}, x), x, length=2)[1]",
            f"lax.cond({_traced(x.between(0, 1))} > 0, lambda x: {_SAME}, jnp.sin, x)",
        ]
    )


def gradient(x: Operand) -> str:
    f = x.pick(["f", "f", "jax.checkpoint(f)"])
    reverse = f"jax.grad(lambda x: jnp.sin({f}(x)).sum())(x)"
    return x.pick([reverse, reverse, "jax.jvp(f, [x], [jnp.cos(x)])[1]"])


def rows(x: Operand) -> str | None:
    """Here ``f`` gets one row of ``x``."""
    step = "lambda c, x: (c / 2 + x, f(c + x))"
    scan = f"lax.scan({step}, jnp.zeros(x.shape[1:], x.dtype), x)[1]"
    return x.pick(["jax.vmap(f)(x)", "jax.vmap(f, out_axes=1)(x)", scan]) if x.ndim > 1 else None


Write = Callable[[Operand], str | None]
# Each step, with how often it is drawn. Those that are slow to compile are drawn less often.
RESHAPES: dict[Write, float] = {
    merge: 7,
    split: 6,
    regroup: 5,
    refold: 4,
    transpose: 5,
    unit_dim: 1,
}
KEEPING_SIZE: dict[Write, float] = {
    **RESHAPES,
    **{rotate: 2, position: 2, noise: 0.2, normalize: 2, accumulate: 0.6, order: 0.4, write: 0.8},
}
CHANGING_SIZE: dict[Write, float] = {
    cut: 2,
    pad: 1,
    join: 2,
    reduce: 1,
    product: 2,
    take: 0.8,
    pool: 0.6,
}
CALLING: dict[Write, float] = {residual: 2, branches: 0.7, loop: 1.3, gradient: 1.3, rows: 0.8}
