"""Samples of what needs some dims whole: callbacks, sorts, FFTs and linear algebra."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import linalg

from jshard.validation.sample import COMPLEX, FLOAT, INT, VARIANT, Arg, Sample, floats, primitives


def _matrices(shape: Callable[[np.ndarray], np.ndarray]) -> Arg:
    """Matrices with a heavy diagonal of distinct entries, which are well conditioned."""

    def draw(rng: Any, size: Any, lengths: Any) -> np.ndarray:
        heavy = np.eye(*size[-2:]) * 3 * (np.arange(size[-1]) + 2)
        return shape(FLOAT.draw(rng, size, lengths) / 2 + heavy)

    return Arg(np.float32, draw)


_GENERAL, _SYMMETRIC = _matrices(np.asarray), _matrices(lambda a: a + a.mT)
_BATCH = "batch matrix_rows matrix_columns"


def _linear(op: str, fn: Any, args: Any = _GENERAL, dims: str = _BATCH, **options: Any) -> Sample:
    lengths = {"matrix_rows": 3, "matrix_columns": 3}
    # JAX's derivative of a solve compares the number of right-hand sides with that of rows.
    static = "matrix_rows matrix_columns sides"
    return Sample(op, fn, dims, args, lengths=lengths, static=static, **{"grad": False, **options})


def _tall(op: str, fn: Callable[..., Any], dims: str) -> Sample:
    options: dict[str, Any] = {"focus": "matrix_rows", "lengths": {"matrix_columns": 2}}
    return Sample(op, fn, dims, _GENERAL, "thin", static="*", effort=VARIANT, **options)


def _fft(fn: Any, label: str, dims: str, arg: Arg, **options: Any) -> Sample:
    static = "transformed transformed_too"
    return Sample("fft", fn, dims, arg, label, focus="transformed", static=static, **options)


def _watched(x: jax.Array) -> jax.Array:
    jax.debug.callback(lambda _: None, x[:2].sum())
    lax.cond(x.sum() > 1e3, lambda: jax.debug.print("Too large: {}", x.sum()), lambda: None)
    return jnp.sin(x)


SAMPLES = [
    Sample(
        "pure_callback",
        lambda x: jax.pure_callback(lambda a: np.cumsum(a, 0), x, x),
        "rows",
        static="*",
        effort=VARIANT,
        grad=False,
    ),
    Sample("debug_callback debug_print", _watched, "rows", effort=VARIANT),
    Sample("sort", lambda x: lax.sort(x, 0), "sorted kept", lengths={"kept": 9}),
    Sample(
        "sort",
        lambda k, x: lax.sort((k, x), 0),
        "sorted, sorted",
        [INT, FLOAT],
        effort=VARIANT,
    ),
    Sample(
        "approx_top_k",
        lambda x: lax.approx_max_k(x, 2),
        "kept searched",
        lengths={"searched": 5},
        static="searched",
        grad=False,
    ),
    _fft(jnp.fft.fft, "", "kept transformed", COMPLEX, lengths={"kept": 9}),
    _fft(
        jnp.fft.rfft2,
        "real",
        "transformed_too transformed",
        FLOAT,
        lengths={"transformed_too": 9},
        effort=VARIANT,
    ),
    _fft(
        lambda x: jnp.fft.irfft(x, 13),
        "inverse",
        "kept transformed",
        COMPLEX,
        lengths={"kept": 9, "transformed": 7},
        effort=VARIANT,
    ),
    _fft(jnp.fft.rfft, "only dim", "transformed", FLOAT, effort=VARIANT),
    _fft(
        jnp.fft.ifft, "prime", "transformed", COMPLEX, lengths={"transformed": 11}, effort=VARIANT
    ),
    _tall("qr", jnp.linalg.qr, "matrix_rows matrix_columns"),
    _tall("svd", lambda a: jnp.linalg.svd(a, full_matrices=False), "matrix_columns matrix_rows"),
    _linear(
        "cholesky", lambda a: linalg.cholesky(a, symmetrize_input=False), _SYMMETRIC, grad=True
    ),
    _linear("eig", lambda a: linalg.eig(a, compute_left_eigenvectors=False)),
    _linear("eigh", lambda a: linalg.eigh(a, symmetrize_input=False), _SYMMETRIC),
    _linear(
        "geqp3",
        lambda a: primitives()["geqp3"].bind(a, jnp.zeros_like(a[:, 0], np.int32), use_magma=None),
    ),
    _linear("geqrf", lambda a: jnp.linalg.qr(a, "raw")),
    _linear("hessenberg", linalg.hessenberg),
    _linear("householder_product", linalg.householder_product, floats(-1, 1), f"{_BATCH}, batch 2"),
    _linear("lu", linalg.lu),
    _linear("qr", linalg.qr),
    _linear("schur", linalg.schur),
    _linear("svd", linalg.svd),
    _linear("tridiagonal", linalg.tridiagonal, _SYMMETRIC),
    _linear(
        "lu_pivots_to_permutation",
        lambda p: linalg.lu_pivots_to_permutation(p, 3),
        Arg(np.int32, lambda rng, shape, _: rng.integers(0, 3, shape)),
        "batch matrix_rows",
    ),
    _linear(
        "triangular_solve",
        lambda a, b: linalg.triangular_solve(a, b, left_side=True),
        [_GENERAL, FLOAT],
        f"{_BATCH}, batch 3 sides",
        grad=True,
    ),
    _linear(
        "tridiagonal_solve",
        lambda side, middle, b: linalg.tridiagonal_solve(side, middle, side, b),
        [FLOAT, floats(5, 8), FLOAT],
        "batch matrix_rows, batch 3, batch 3 sides",
    ),
]
