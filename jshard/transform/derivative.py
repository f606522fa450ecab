"""Differentiates a program from outside, at logical shapes.

Differentiating the padded program would multiply the padding's NaN by zero cotangents, and would
miss the user's custom derivatives, which planning inlines. So the tangent of a program is one
linear primitive: evaluating it runs the program of ``jax.jvp``, and transposing it runs the
program of ``jax.vjp``.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jshard.array import ShardArray, dispatch, seal
from jshard.transform.program import Program

# linear(*residuals, *tangents) is `forward(residuals, tangents)`, and its transpose is
# `backward(residuals, cotangents)`. Both take and return lists of arrays.
_linear_p = core.Primitive("jshard_linear")
_linear_p.multiple_results = True


def call(program: Program, inputs: list[Any]) -> list[Any]:
    """``program.run(inputs)``, with derivatives of any order."""
    run = jax.custom_jvp(lambda inputs: program.run(inputs))

    def jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
        outputs = run(*primals)
        return outputs, _tangents(program, primals[0], tangents[0], outputs)

    run.defjvp(jvp, symbolic_zeros=True)
    return run(inputs)


def _data(x: Any) -> Any:
    return x.padded if isinstance(x, ShardArray) else x


def _layouts(arrays: Sequence[Any]) -> list[Any]:
    return [x.layout if isinstance(x, ShardArray) else None for x in arrays]


def _unsealed(arrays: Sequence[Any], layouts: Sequence[Any]) -> list[Any]:
    """A tangent's own seal means nothing; the primal inputs give the sizes."""
    return [ShardArray(_data(x), layout) if layout else x for x, layout in zip(arrays, layouts)]


def _zero(x: Any) -> Any:
    inexact = jnp.issubdtype(x.dtype, np.inexact)
    return (
        SymbolicZero(jax.typeof(x).to_tangent_aval()) if inexact else np.zeros(x.shape, jax.float0)
    )


def _tangents(program: Program, inputs: list[Any], tangents: list[Any], outputs: list[Any]) -> Any:
    moved = [i for i, t in enumerate(tangents) if not isinstance(_data(t), SymbolicZero)]
    smooth = [i for i, x in enumerate(outputs) if jnp.issubdtype(x.dtype, np.inexact)]
    result = jax.tree.map(_zero, outputs)
    if not moved or not smooth:
        return result
    residuals, input_tree = jax.tree.flatten(inputs)
    perturbations, moved_tree = jax.tree.flatten([tangents[i] for i in moved])
    out_leaves, smooth_tree = jax.tree.flatten([outputs[i] for i in smooth])
    moved_layouts = _layouts([inputs[i] for i in moved])
    smooth_layouts = _layouts([outputs[i] for i in smooth])
    count, jaxpr = len(inputs), program.jaxpr

    def partly(primals: Sequence[Any]) -> tuple[Callable[..., Any], list[Any]]:
        def fn(*varied: Any) -> list[Any]:
            args = dict(enumerate(primals)) | dict(zip(moved, varied))
            results = core.jaxpr_as_fun(jaxpr)(*args.values())
            return [results[i] for i in smooth]

        return fn, [primals[i] for i in moved]

    def pushforward(*args: Any) -> Any:
        return jax.jvp(*partly(args[:count]), list(args[count:]))[1]

    def pullback(*args: Any) -> Any:
        fn, at = partly(args[:count])
        return jax.vjp(fn, *at)[1](list(args[count:]))

    def forward(residuals: Any, leaves: Any) -> list[Any]:
        extra = _unsealed(jax.tree.unflatten(moved_tree, leaves), moved_layouts)
        types = [jaxpr.in_avals[i] for i in moved]
        derived = _derived(program, pushforward, types, smooth_layouts)
        return jax.tree.leaves(call(derived, jax.tree.unflatten(input_tree, residuals) + extra))

    def backward(residuals: Any, leaves: Any) -> list[Any]:
        extra = _unsealed(jax.tree.unflatten(smooth_tree, leaves), smooth_layouts)
        types = [jaxpr.out_avals[i] for i in smooth]
        derived = _derived(program, pullback, types, moved_layouts)
        grads = call(derived, jax.tree.unflatten(input_tree, residuals) + extra)
        return jax.tree.leaves(
            [
                ShardArray(g.padded, g.layout, seal.gradient_seal(g._seal)) if layout else g
                for g, layout in zip(grads, moved_layouts)
            ]
        )

    leaves = _linear_p.bind(
        *residuals,
        *(ad.zeros_like_aval(t.aval) if isinstance(t, SymbolicZero) else t for t in perturbations),
        forward=forward,
        backward=backward,
        residuals=len(residuals),
        avals=tuple(jax.typeof(x).to_tangent_aval() for x in out_leaves),
    )
    for i, tangent in zip(smooth, jax.tree.unflatten(smooth_tree, leaves)):
        result[i] = tangent
    return result


def _derived(program: Program, fn: Callable[..., Any], extra: list[Any], layouts: Any) -> Program:
    """The program of ``fn``, which takes the inputs of ``program`` and then ``extra`` ones."""
    types = [
        jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding, weak_type=a.weak_type)
        for a in (*program.jaxpr.in_avals, *extra)
    ]
    typed_on = program.jaxpr.in_avals[-1].sharding.mesh
    with dispatch.inside_program(True), jax.sharding.use_abstract_mesh(typed_on):
        jaxpr = program.trace(fn, *types)
    return dataclasses.replace(
        program,
        jaxpr=jaxpr,
        labels=[*program.labels, *["a tangent"] * len(extra)],
        out_layouts=layouts,
        # The program itself has been checked; its cotangents meet where its operands never did.
        options=dataclasses.replace(program.options, on_misaligned="reshard", keep_partial=False),
    )


def _evaluate(*args: Any, forward: Any, residuals: int, **_: Any) -> list[Any]:
    return forward(args[:residuals], args[residuals:])


def _transpose(cts: Any, *args: Any, backward: Any, residuals: int, **_: Any) -> list[Any]:
    grads = backward(args[:residuals], [ad.instantiate_zeros(ct) for ct in cts])
    pairs = zip(args[residuals:], grads)
    return [None] * residuals + [g if ad.is_undefined_primal(x) else None for x, g in pairs]


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    filled = [ad.instantiate_zeros(t) for t in tangents]
    return jax.jvp(lambda *args: _evaluate(*args, **params), list(primals), filled)


def _batch(args: Any, dims: Any, *, forward: Any, backward: Any, residuals: int, avals: Any) -> Any:
    size = next(x.shape[d] for x, d in zip(args, dims) if d is not None)
    axes = list(dims[:residuals]), list(dims[residuals:])

    def batched_forward(known: Any, tangents: Any) -> list[Any]:
        return jax.vmap(forward, axes, axis_size=size)(list(known), list(tangents))

    def batched_backward(known: Any, cts: Any) -> list[Any]:
        grads = jax.vmap(backward, (axes[0], 0), axis_size=size)(list(known), list(cts))
        return [g.sum(0) if d is None else jnp.moveaxis(g, 0, d) for g, d in zip(grads, axes[1])]

    out = _linear_p.bind(
        *args,
        forward=batched_forward,
        backward=batched_backward,
        residuals=residuals,
        avals=tuple(core.unmapped_aval(size, 0, aval) for aval in avals),
    )
    return out, [0] * len(out)


_linear_p.def_impl(lambda *args, **params: jax.jit(lambda: _evaluate(*args, **params))())
_linear_p.def_abstract_eval(lambda *args, avals, **params: avals)
mlir.register_lowering(_linear_p, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch
