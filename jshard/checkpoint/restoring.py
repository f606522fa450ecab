"""`restore`: finds the manifest, pairs its leaves with those of ``like``, and reads them."""

from __future__ import annotations

import collections
import os
import warnings
import zlib
from collections.abc import Sequence
from typing import Any

import jax
from jax.tree_util import GetAttrKey, PyTreeDef

from jshard.array.processes import from_every_process, together
from jshard.checkpoint import arrays, leaves, manifest, structure
from jshard.checkpoint.folders import Folder
from jshard.checkpoint.structure import key_names, label

Path = tuple[str, ...]


def restore(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Reads the pytree saved at ``path``. Each process reads only its own rows.

    ``like`` has the saved tree's keys, and gives the result its containers and layouts. Each leaf
    is an array, real or abstract, a `Layout` or a ``NamedSharding``. Values and dtypes are the
    saved ones, except that a NumPy array gets JAX's precision on a device. A part that is ``None``
    in ``like`` is not read, and is ``None`` in the result. Without ``like``, the layouts are as
    saved.

    It raises ``FileNotFoundError`` if nothing has been saved there, and ``ValueError`` for damage.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as path:
    ...     jshard.checkpoint.save(path, jshard.shard(np.ones(17), rows))
    ...     x = jshard.checkpoint.restore(path, jshard.shard(np.zeros(17), rows, (5, 0, 9, 3)))
    >>> x.sizes(0), float(x.sum())
    ((5, 0, 9, 3), 17.0)
    """
    with together():
        root = Folder(path)
    while True:
        with together():
            text = root.read(manifest.NAME)
        if len(set(from_every_process(zlib.crc32(text or b"")).values())) > 1:
            if _changed(root, text):
                continue
            raise ValueError(
                f"The processes find different checkpoints in {root}. Give all of them one path, "
                "on a file system that they share."
            )
        try:
            with together():
                found = manifest.checked(root, text)
            with manifest.blamed(root, found):
                return _put_together(root, found, like)
        except (OSError, ValueError):
            # A save may have replaced this checkpoint, and deleted its arrays, meanwhile.
            if not _changed(root, text):
                raise


def _changed(root: Folder, text: bytes | None) -> bool:
    return any(from_every_process(root.read(manifest.NAME) != text).values())


def _put_together(root: Folder, found: manifest.Manifest, like: Any) -> Any:
    records = found["leaves"]

    def read(number: int, target: Any) -> Any:
        record = records[number]
        folder = root / found["folder"] / str(number)
        with structure.naming("restore", record["path"]), together():
            if record["kind"] == "python":
                return structure.from_json(record["value"])
            with together():
                stored = arrays.Stored(folder, record["stored_shape"], record["dtype"])
            return leaves.put_together(record, stored, target)

    if like is None:
        with together():
            manifest.check_files(root, found, left_out=())
        return structure.rebuild(found["tree"], (read(n, None) for n in range(len(records))))
    with together():
        pairs, treedef = _match([tuple(record["path"]) for record in records], like)
        manifest.check_files(root, found, set(range(len(records))) - {n for n, _ in pairs})
    return treedef.unflatten(None if n is None else read(n, leaf) for n, leaf in pairs)


def _match(saved: Sequence[Path], like: Any) -> tuple[list[tuple[int | None, Any]], PyTreeDef]:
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
