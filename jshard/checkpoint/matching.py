"""Pairs the leaves of ``like`` with those that were saved, by their paths.

>>> from jshard.checkpoint.matching import match
>>> match([("0", "w"), ("1", "mu"), ("2",)], ({"w": 0.5}, None, 7))[0]
[(0, 0.5), (None, None), (2, 7)]
"""

from __future__ import annotations

import collections
import warnings
from collections.abc import Sequence
from typing import Any

import jax
from jax.tree_util import GetAttrKey, PyTreeDef

from jshard.checkpoint.structure import key_names, label

Path = tuple[str, ...]


def match(saved: Sequence[Path], like: Any) -> tuple[list[tuple[int | None, Any]], PyTreeDef]:
    """Each leaf of ``like`` with the number of its saved leaf, and the tree that they make.

    ``None`` is a leaf with no number, which leaves out all that was saved at its place.
    """
    given, treedef = jax.tree.flatten_with_path(like, lambda x: x is None)
    holes = {key_names(keys): keys for keys, leaf in given if leaf is None}
    numbers, left_out = collections.defaultdict(list), collections.Counter[Path]()
    for number, path in enumerate(saved):
        if hole := next((path[:n] for n in range(len(path) + 1) if path[:n] in holes), None):
            left_out[hole] += 1
        else:
            numbers[path].append(number)
    found = collections.Counter({path: len(ours) for path, ours in numbers.items()})
    wanted = collections.Counter(key_names(keys) for keys, leaf in given if leaf is not None)
    for extra, side in (found - wanted, "the checkpoint"), (wanted - found, "`like`"):
        if extra:
            others = " (among others)" * (len(extra) > 1)
            raise ValueError(
                f"{label(next(iter(extra)))} is only in {side}{others}. Give `like` the keys of "
                "the saved tree, with None for a part to leave out."
            )
    # A layer that was built without a bias has None in its place, and would silently lose it.
    if lone := [h for h, n in left_out.items() if n == 1 and isinstance(holes[h][-1], GetAttrKey)]:
        warnings.warn(
            f"{label(lone[0])} is in the checkpoint, but is not restored, since that attribute is "
            "None in `like`. Check that `like` was built as the saved model was.",
            stacklevel=4,
        )
    pairs = [(None if x is None else numbers[key_names(keys)].pop(0), x) for keys, x in given]
    return pairs, treedef
