"""``ShardArray``'s operators, indexing and methods. Each is a small, cached program.

``x[3, 1:] * 2.0`` is two programs. The slice is part of a cache key, while the 3 and the 2.0 are
arguments, so other numbers need no new compilation.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jshard.array import dispatch

_ARITHMETIC = "add sub mul truediv floordiv mod divmod pow matmul and or xor lshift rshift"
_COMPARISONS = "eq ne lt le gt ge"
_UNARY = "neg pos abs invert"
_METHODS = (
    "all any argmax argmin argpartition argsort astype byteswap clip conj conjugate copy cumprod "
    "cumsum diagonal dot flatten max mean min prod ptp ravel reshape round searchsorted sort "
    "squeeze std sum swapaxes take trace transpose var view __round__"
)
# Of those, the ones whose integer arguments are data. Those of the others are shapes and axes.
_WITH_OPERANDS = ("clip", "dot", "searchsorted", "take")
_PROPERTIES = "T mT real imag"
_Number = int | float | complex | np.generic
_UPDATES = "get set add subtract multiply divide power min max apply"


@dataclasses.dataclass(frozen=True)
class _Static:
    """The index ``make(*args)``, in a form that can be part of a cache key."""

    make: Callable[..., Any]
    args: tuple[Any, ...]


def _freeze(index: Any) -> tuple[Any, ...]:
    def freeze(item: Any) -> Any:
        if isinstance(item, slice):
            ends = (item.start, item.stop, item.step)
            return _Static(slice, tuple(None if n is None else operator.index(n) for n in ends))
        is_integer = isinstance(item, int | np.integer) and not isinstance(item, bool)
        if is_integer and abs(int(item)) < 2**31:
            # As an array it is traced, so that a loop over rows compiles once.
            return np.asarray(item, np.int32)
        if getattr(item, "dtype", None) != np.dtype(bool) or isinstance(item, jax.core.Tracer):
            return item
        # A mask decides the result's shape, so it cannot be traced.
        return _Static(np.ndarray, (item.shape, bool, np.asarray(item).tobytes()))

    def unmasked(item: Any) -> Any:
        # The places of a sharded mask stay on the devices, split.
        is_mask = dispatch.is_sharded(item) and item.dtype == bool and item.ndim
        return jnp.nonzero(item) if is_mask else [item]

    items = index if isinstance(index, tuple) else (index,)
    return tuple(freeze(part) for item in items for part in unmasked(item))


def _at(name: str, x: Any, index: Any, *args: Any, **kwargs: Any) -> Any:
    def thaw(item: Any) -> Any:
        if isinstance(item, _Static):
            return item.make(*item.args)
        return np.asarray(item) if isinstance(item, list) else item

    index = tuple(map(thaw, index))
    return x[index] if name == "item" else getattr(x.at[index], name)(*args, **kwargs)


def _call(name: str, x: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(x, name)(*args, **kwargs)


def _traced(number: Any) -> Any:
    """A number as an array, so that a new value needs no new compilation."""
    return jnp.asarray(number) if isinstance(number, _Number) else number


def _binary(name: str, reflected: bool = False) -> Callable[..., Any]:
    fn = divmod if name == "divmod" else getattr(operator, f"__{name}__")

    def method(self: Any, other: Any) -> Any:
        if isinstance(other, list | tuple):
            # Left to Python, `x == [1, 2]` would answer False.
            raise TypeError(f"`{name}` got a ShardArray and {type(other)}. Use np.asarray on it.")
        if not isinstance(other, jax.Array | np.ndarray | _Number):
            return NotImplemented
        # An integer exponent stays static: JAX then multiplies, which is right for negative bases.
        other = other if name == "pow" and isinstance(other, int | np.integer) else _traced(other)
        return dispatch.run_method(fn, *((other, self) if reflected else (self, other)))

    return method


def _unary(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self: dispatch.run_method(fn, self)


def _named_method(name: str) -> Callable[..., Any]:
    def number(x: Any) -> Any:
        is_plain = isinstance(x, np.ndarray | jax.Array) and not dispatch.is_sharded(x)
        is_known = is_plain and not isinstance(x, jax.core.Tracer)
        return x.tolist() if is_known and x.ndim < 2 and jnp.issubdtype(x.dtype, np.integer) else x

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if name not in _WITH_OPERANDS:
            args, kwargs = jax.tree.map(number, (args, kwargs))
        elif name == "clip":
            args, kwargs = jax.tree.map(_traced, (args, kwargs))
        return dispatch.run_method(_call, name, self, *args, **kwargs)

    return method


class _Indexed:
    """``x.at[index]``."""

    def __init__(self, array: Any, index: Any = ()) -> None:
        self._array, self._index = array, index

    def __getitem__(self, index: Any) -> _Indexed:
        return _Indexed(self._array, _freeze(index))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _UPDATES.split():
            raise AttributeError(f"`.at[]` has no method {name!r}. It has: {_UPDATES}.")
        return lambda *args, **kwargs: dispatch.run_method(
            _at, name, self._array, self._index, *map(_traced, args), **kwargs
        )


class ArrayMethods(dispatch.Sharded, jax.Array):
    """The methods of a ``jax.Array`` that compute on its values."""

    @property
    def at(self) -> _Indexed:  # type: ignore[override]
        """Indexed updates, as in ``x.at[2:5].set(0)``."""
        return _Indexed(self)

    def __getitem__(self, index: Any) -> Any:
        return dispatch.run_method(_at, "item", self, _freeze(index))

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TypeError("JAX arrays are immutable. In place of `x[i] = y`, use `x.at[i].set(y)`.")

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    @property
    def flat(self) -> NoReturn:
        raise NotImplementedError("JAX arrays have no `flat`. Use `x.flatten()`.")

    # The shape of these results depends on values, so they are not traced as a whole. JAX's own
    # code calls `_split` on any array.
    nonzero, repeat, choose, _split = jnp.nonzero, jnp.repeat, jnp.choose, jnp.split  # type: ignore[assignment]

    def compress(self, condition: Any, *args: Any, **options: Any) -> jax.Array:
        return jnp.compress(condition, self, *args, **options)

    __hash__ = None  # type: ignore[assignment]


for _name in _ARITHMETIC.split():
    setattr(ArrayMethods, f"__r{_name}__", _binary(_name, reflected=True))
for _name in f"{_ARITHMETIC} {_COMPARISONS}".split():
    setattr(ArrayMethods, f"__{_name}__", _binary(_name))
for _name in _UNARY.split():
    setattr(ArrayMethods, f"__{_name}__", _unary(getattr(operator, _name)))
for _name in _METHODS.split():
    setattr(ArrayMethods, _name, _named_method(_name))
for _name in _PROPERTIES.split():
    setattr(ArrayMethods, _name, property(_unary(operator.attrgetter(_name))))
