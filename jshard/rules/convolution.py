"""Convolutions: forward, transposed, and the ones that are weight gradients."""

from __future__ import annotations

from typing import Any

import jax

from jshard.exchange.local import shifted
from jshard.layout.sliding import Sliding
from jshard.layout.symbols import is_symbolic
from jshard.rules import pending
from jshard.rules.apply import Placement, apply
from jshard.rules.factors import Factors
from jshard.rules.op import Op, rule
from jshard.rules.pooling import own_steps, sliding_link, with_halos
from jshard.rules.slices import ordered
from jshard.rules.value import Value

# Up to this length, a result that every device holds is a kernel's gradient and not a field.
_KERNEL = 64


@rule("conv_general_dilated", any_order=True)
def _convolution(op: Op, lhs: Value, rhs: Value) -> list[Value]:
    params = op.params
    specs = params["dimension_numbers"]
    # Factors in the order of the specs: batch or outputs, then features, then spatial dims.
    names, whole, grouped = _channels(op, lhs, rhs)
    links, slidings = [], {}
    for i, (l, r, o) in enumerate(zip(*(spec[2:] for spec in specs))):  # noqa: E741
        stride, gap = params["window_strides"][i], params["rhs_dilation"][i]
        edge = (params["padding"][i][0], params["lhs_dilation"][i])
        rows, steps = ("rows", i), ("steps", i)
        summed = _slides_result(op, lhs, rhs, l, r, o)
        if summed:
            sliding = Sliding(
                lhs.shape[l], rhs.shape[r], (op.shape[o] - 1) * stride + 1, gap, *edge
            )
        else:
            sliding = Sliding(
                lhs.shape[l], op.shape[o], (rhs.shape[r] - 1) * gap + 1, stride, *edge
            )
        if sliding.is_pointwise:
            rows = steps
        else:
            slidings[i] = sliding, summed
            links.append(sliding_link(rows, steps, sliding))
            lhs, rhs = ordered(op, lhs, [l]), ordered(op, rhs, [r])
        for own, factor in zip(names, (rows, steps, None) if summed else (rows, None, steps)):
            own.append(factor)

    def compute(at: Placement, left: jax.Array, right: jax.Array) -> jax.Array:
        split = {}
        for i, (sliding, summed) in slidings.items():
            layout, spec = (at.operands[1], specs[1]) if summed else (at.results[0], specs[2])
            if steps := layout.partitions[spec[2 + i]]:
                split[i] = sliding.reach(steps), steps, summed, spec[2 + i]
        reaches = {specs[0][2 + i]: reach for i, (reach, *_) in split.items()}
        left, halos = with_halos(left, at.operands[0], reaches, 0)

        def convolve(left: jax.Array, right: jax.Array) -> jax.Array:
            padding = list(params["padding"])
            for i, (reach, steps, summed, dim) in split.items():
                padding[i] = reach.padding
                if summed:
                    right = shifted(right, dim, [-n for n in reach.skips], steps.axes, reach.steps)
            groups = {name: left.shape[dim] for name, dim in grouped.items()}
            out = op.bind(left, right, padding=tuple(padding), **groups)
            for reach, steps, summed, dim in split.values():
                out = out if summed else own_steps(out, dim, reach, steps)
            return out

        return at.local(convolve, left, right, layouts=[halos, at.operands[1]])

    left, right, result = (
        [own[spec.index(d)] for d in range(len(spec))] for own, spec in zip(names, specs)
    )
    factors = Factors([left, right], [result], whole=whole, links=links)
    passing = pending.singly([lhs, rhs], pending.LINEAR)
    return apply(op, [lhs, rhs], factors, compute, reduction="sum", passing=passing, any_order=True)


def _channels(op: Op, lhs: Value, rhs: Value) -> tuple[list[list[Any]], list[str], dict[str, int]]:
    """The factors of the first two dims of each spec, and those of them that are needed whole.

    With a group for each channel, the last result names the param that counts a shard's channels.
    """
    (batch, features, *_), (outputs, *_), _ = op.params["dimension_numbers"]
    by_feature, by_batch = op.params["feature_group_count"], op.params["batch_group_count"]
    if by_feature == lhs.shape[features] == rhs.shape[outputs] != 1:
        names: list[list[Any]] = [["batch", "group"], ["group", None], ["batch", "group"]]
        return names, [], {"feature_group_count": features}
    if by_batch == lhs.shape[batch] == rhs.shape[outputs] != 1:
        return [["group", "in"], ["group", "in"], [None, "group"]], [], {"batch_group_count": batch}
    if by_feature > 1:
        return [["batch", "in"], ["out", None], ["batch", "out"]], ["in", "out"], {}
    if by_batch > 1:
        return [["batch", "in"], ["out", "in"], [None, "out"]], ["batch", "out"], {}
    return [["batch", "in"], ["out", "in"], ["batch", "out"]], [], {}


def _slides_result(op: Op, lhs: Value, rhs: Value, left: int, right: int, out: int) -> bool:
    """Whether a spatial dim is that of a weight gradient: ``rhs`` is a field, and is summed over.

    The result then plays the part of the window, and needs the same halo as the forward pass.
    """
    field, length = rhs.shape[right], op.shape[out]
    if is_symbolic(field) or is_symbolic(length):
        return is_symbolic(field)
    if split := rhs.layout.partitions[right]:
        # A halo joins neighbours along one set of mesh axes only.
        alike = (lhs.layout.partitions[left] or split).axes == split.axes
        return alike and length <= max(field // 2, _KERNEL)
    if not lhs.layout.partitions[left]:
        return False
    if right not in rhs.born:
        return field > max(length, _KERNEL)
    # The gradient for the input has the flipped kernel as `rhs`; that for the kernel has not.
    backward = "transpose(" in str(op.site.name_stack) and rhs.site.op != "rev"
    return length < field or (backward and length <= _KERNEL)
