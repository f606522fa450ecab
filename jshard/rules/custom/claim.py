"""Holds what a user states about a primitive, and checks it once on the user's samples.

For the factors ``"n c -> c"``, the check cuts a sample along ``n``, and expects the results of the
two parts to add up to that of the whole.
"""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jshard.rules.custom.notation import Shapes, Words, name_dims

# How the results of two parts of the rows combine. Means are weighted first.
COMBINE = {"sum": jnp.add, "mean": jnp.add, "max": jnp.maximum, "min": jnp.minimum}


class Call(NamedTuple):
    """A sample: arrays or ``ShapeDtypeStruct``s, and the primitive's params."""

    args: tuple[Any, ...]
    params: Mapping[str, Any]


def read_sample(sample: Any) -> Call:
    """Reads ``(*arguments, params)``, ``(arguments, params)`` or the same with no params."""

    def is_shape(x: Any) -> bool:
        return isinstance(x, tuple | list) and all(type(n) is int for n in x)

    def argument(x: Any) -> Any:
        if is_shape(x):
            return jax.ShapeDtypeStruct(tuple(x), np.float32)
        if isinstance(x, int | float | complex):
            return np.asarray(x)
        if not (hasattr(x, "shape") and hasattr(x, "dtype")):
            raise TypeError(
                f"The sample {sample!r} holds {x!r}. Give each sample as a tuple of arrays or "
                "shapes, then a dict of params if there are any: [((8, 3), (3,), {'scale': 2})]."
            )
        return x

    items = list(sample) if isinstance(sample, tuple | list) and not is_shape(sample) else [sample]
    params = items.pop() if isinstance(items[-1], Mapping) else {}
    if len(items) == 1 and isinstance(items[0], tuple | list) and not is_shape(items[0]):
        items = list(items[0])
    return Call(tuple(map(argument, items)), params)


@dataclasses.dataclass
class Claim:
    """The arguments of `jshard.register_rule`."""

    primitive: core.Primitive
    factors: str | Callable[..., str]
    samples: Sequence[Call]
    whole: frozenset[str]
    reduction: str

    def names(
        self, operands: Shapes, results: Shapes | None, params: Mapping[str, Any]
    ) -> tuple[list[Words], list[Words]]:
        """The factor of each dim of each operand, and of each result if their shapes are given."""
        text = self.factors(*operands, **params) if callable(self.factors) else self.factors
        try:
            return name_dims(text, operands, results)
        except (TypeError, ValueError) as error:
            raise type(error)(f"The rule for `{self.primitive.name}`: {error}") from None

    def needs_whole(self, factor: str, terms: Sequence[Words]) -> bool:
        """Whether the user said so, gave a fixed length, or named two dims of one array with it."""
        said = factor in self.whole or factor.rstrip("0123456789") in self.whole & {"..."}
        return said or factor.isdigit() or any(term.count(factor) > 1 for term in terms)

    @functools.cached_property
    def refuted(self) -> frozenset[str]:
        """The factors along which two parts of a sample's rows do not give its result."""
        nowhere = jax.sharding.AbstractMesh((), ())
        with jax.sharding.use_abstract_mesh(nowhere), jax.ensure_compile_time_eval():
            return frozenset(f for sample in self.samples for f in self._refuted_by(sample))

    def _refuted_by(self, sample: Call) -> list[str]:
        rng = np.random.default_rng(0)
        arrays = [
            rng.uniform(0.5, 2.5, x.shape).astype(x.dtype)
            if isinstance(x, jax.ShapeDtypeStruct)
            else x
            for x in sample.args
        ]
        run = jax.jit(lambda *args: jax.tree.leaves(self.primitive.bind(*args, **sample.params)))
        try:
            expected = run(*arrays)
        except Exception as error:
            warnings.warn(f"A sample of `{self.primitive.name}` fails: {error}", stacklevel=2)
            return []
        shapes = [[x.shape for x in side] for side in (arrays, expected)]
        ins, outs = self.names(shapes[0], shapes[1], sample.params)
        lengths = {f: n for term, s in zip(ins, shapes[0]) for f, n in zip(term, s) if n > 1}

        def on_rows(factor: str, rows: slice) -> list[Any]:
            def cut(x: Any, term: Words) -> Any:
                held = (f == factor and n > 1 for f, n in zip(term, x.shape))
                return x[tuple(rows if h else slice(None) for h in held)]

            return run(*map(cut, arrays, ins))

        def holds(factor: str, length: int) -> bool:
            at = max(length // 3, 1)
            try:
                pieces = on_rows(factor, slice(at)), on_rows(factor, slice(at, None))
            except (TypeError, ValueError, AssertionError):
                return False
            for first, second, whole, term in zip(*pieces, expected, outs):
                if factor in term:
                    joined = jnp.concatenate([first, second], term.index(factor))
                elif self.reduction == "mean":
                    joined = (first * at + second * (length - at)) / length
                else:
                    joined = COMBINE[self.reduction](first, second)
                if not _close(joined, whole):
                    return False
            return True

        free = (item for item in lengths.items() if not self.needs_whole(item[0], ins + outs))
        return [factor for factor, length in free if not holds(factor, length)]


def _close(actual: jax.Array, expected: jax.Array) -> bool:
    if actual.shape != expected.shape or not jnp.issubdtype(expected.dtype, np.inexact):
        return actual.shape == expected.shape and bool((actual == expected).all())
    # Loose, since accelerators multiply matrices in fewer bits; the validator is strict.
    tolerance = max(8 * float(jnp.finfo(expected.dtype).eps), 1e-2)
    a, e = (np.asarray(x).astype(np.complex128) for x in (actual, expected))
    scale = np.abs(e[np.isfinite(e)]).max(initial=0)
    return np.allclose(a, e, tolerance, tolerance * scale + 1e-5, equal_nan=True)
