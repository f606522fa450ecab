"""Convolutions: forward, transposed, and the ones that are weight gradients.

With a 3x3 kernel, each shard fetches one row from each neighbour and convolves its extended block.
The kernel's gradient takes the same halo, and is then summed over the shards.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax

from jshard.exchange.local import shifted
from jshard.layout import Layout
from jshard.layout.sliding import Sliding
from jshard.layout.symbols import is_symbolic
from jshard.plan import pending
from jshard.plan.apply import Blocks, Description
from jshard.plan.describe import Op
from jshard.plan.factors import Factors
from jshard.plan.graph import Offer, Placement, Value, elements
from jshard.plan.lineage import is_backward
from jshard.rules.lax.pooling import sliding_link, with_halos
from jshard.rules.table import rule

# Up to this length, a result that every device holds is a kernel's gradient and not a field.
_KERNEL = 64


@rule("conv_general_dilated")
def _convolution(op: Op, lhs: Value, rhs: Value) -> list[Value]:
    params = op.params
    specs = params["dimension_numbers"]
    channels, whole, grouped = _channels(op, lhs, rhs)
    spatial = list(zip(*(spec[2:] for spec in specs)))

    def sliding(i: int, summed: bool) -> Sliding:
        stride, gap = params["window_strides"][i], params["rhs_dilation"][i]
        edge = (params["padding"][i][0], params["lhs_dilation"][i])
        rows, window, out = (
            shape[d] for shape, d in zip((lhs.shape, rhs.shape, op.shape), spatial[i])
        )
        if summed:
            return Sliding(rows, window, (out - 1) * stride + 1, gap, *edge)
        return Sliding(rows, out, (window - 1) * gap + 1, stride, *edge)

    def factors(summed: tuple[bool, ...]) -> Factors:
        # In the order of the specs: batch or outputs, then features, then spatial dims.
        names, links = [list(own) for own in channels], []
        for i, is_summed in enumerate(summed):
            rows, steps = ("rows", i), ("steps", i)
            if sliding(i, is_summed).is_pointwise:
                rows = steps
            else:
                links.append(sliding_link(rows, steps, sliding(i, is_summed)))
            factors = (rows, steps, None) if is_summed else (rows, None, steps)
            for own, factor in zip(names, factors):
                own.append(factor)
        left, right, result = (
            [own[spec.index(d)] for d in range(len(spec))] for own, spec in zip(names, specs)
        )
        return Factors([left, right], [result], whole=whole, links=links)

    def compute(at: Blocks, left: jax.Array, right: jax.Array) -> jax.Array:
        split = {}
        for i, (_, kernel_dim, out_dim) in enumerate(spatial):
            summed = at.factors.operands[1][kernel_dim] is not None
            layout, dim = (at.operands[1], kernel_dim) if summed else (at.results[0], out_dim)
            if (steps := layout.partitions[dim]) and not sliding(i, summed).is_pointwise:
                split[i] = sliding(i, summed).reach(steps), steps, summed, dim
        reaches = {spatial[i][0]: reach for i, (reach, *_) in split.items()}
        left, halos = with_halos(left, at.operands[0], reaches, 0)

        def convolve(left: jax.Array, right: jax.Array) -> jax.Array:
            padding = list(params["padding"])
            for i, (reach, steps, summed, dim) in split.items():
                padding[i] = reach.padding
                if summed:
                    right = shifted(right, dim, [-n for n in reach.skips], steps.axes, reach.steps)
            groups = {name: left.shape[dim] for name, dim in grouped.items()}
            out = op.bind(left, right, padding=tuple(padding), **groups)
            # A shard drops the steps that it took only to be in phase.
            for reach, steps, summed, dim in split.values():
                out = out if summed else shifted(out, dim, reach.skips, steps.axes, steps.capacity)
            return out

        return at.local(convolve, left, right, layouts=[halos, at.operands[1]])

    @functools.cache
    def description(summed: tuple[bool, ...]) -> Description:
        passing = pending.singly(pending.LINEAR)
        return Description(op, [lhs, rhs], factors(summed), compute, "sum", passing)

    def summed_in(layouts: Sequence[Layout]) -> tuple[bool, ...]:
        own = [_slides_result(op, rhs, layouts, *dims) for dims in spatial]
        # A kernel's gradient along one dim is that along the others too.
        longer = ((rhs.shape[right], op.shape[out]) for _, right, out in spatial)
        fields = (any(own) and type(m) is type(n) is int and m > n for m, n in longer)
        return tuple(map(operator.or_, own, fields))

    def place(offer: Offer) -> Placement:
        summed = summed_in(offer.layouts)
        fields = [dims[:2] for dims, is_summed in zip(spatial, summed) if is_summed]
        return description(summed).place(offer._replace(layouts=_alike(offer.layouts, fields)))

    created_dims = description(summed_in([lhs.forward, rhs.forward])).created_dims()
    terms = elements([rhs.shape[d] for d in specs.rhs_spec[1:]])
    return op.node([lhs, rhs], place, created_dims, terms=terms).results


def _alike(layouts: Sequence[Layout], dims: Sequence[tuple[int, ...]]) -> Sequence[Layout]:
    """Two fields' layouts, of which one gives up its pairs of ``dims`` if their mesh axes differ.

    A halo joins neighbours along one set of mesh axes only. The field with more of those leads.
    """
    left, right = layouts
    pairs = [(left.partitions[a], right.partitions[b]) for a, b in dims]
    if all(p.axes == q.axes for p, q in pairs if p and q):
        return layouts
    if len(left.axes) >= len(right.axes):
        return left, right.with_partitions({b: None for _, b in dims})
    return left.with_partitions({a: None for a, _ in dims}), right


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


def _slides_result(
    op: Op, rhs: Value, layouts: Sequence[Layout], left: int, right: int, out: int
) -> bool:
    """Whether a spatial dim is that of a weight gradient: ``rhs`` is a field, and is summed over.

    The result then plays the part of the window, and needs the same halo as the forward pass.
    """
    field, length = rhs.shape[right], op.shape[out]
    if is_symbolic(field) or is_symbolic(length):
        return is_symbolic(field)
    if layouts[1].partitions[right]:
        return length <= max(field // 2, _KERNEL)
    if not layouts[0].partitions[left]:
        return False
    if right not in rhs.created_dims:
        return field > max(length, _KERNEL)
    # The gradient for the input has the flipped kernel as `rhs`; that for the kernel has not.
    backward = is_backward(op.site) and rhs.site.op != "rev"
    return length < field or (backward and length <= _KERNEL)
