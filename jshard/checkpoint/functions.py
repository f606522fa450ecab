"""`save` and `restore`."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import threading
import zlib
from collections.abc import Iterator
from typing import Any

import jax

from jshard.array.dispatch import is_sharded
from jshard.array.processes import from_every_process, together, without_mesh
from jshard.checkpoint import arrays, leaves, manifest, structure
from jshard.checkpoint.arrays import Path
from jshard.checkpoint.replacing import Replacement

# Orbax numbers the saves of a process with one counter, which two threads would confuse.
_saving = threading.Lock()


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Saves a pytree of arrays and Python values in the folder ``path``, at logical shapes.

    Every process calls it, and writes only its own rows. A checkpoint already at ``path`` is
    replaced in one step, once the new one is whole.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as path:
    ...     jshard.checkpoint.save(path, {"x": jshard.shard(np.ones(17), rows), "step": 3})
    ...     tree = jshard.checkpoint.restore(path)
    >>> tree["step"], tree["x"].sizes(0)
    (3, (5, 4, 4, 4))
    """
    root, first = _root(path), jax.process_index() == 0
    contents, stored = take_apart(tree)
    with _saving:
        with together():
            replacement = Replacement(root) if first else None
        folder = from_every_process(replacement and replacement.folder)[0]
        if stored:
            arrays.write(root / folder, stored)
        with together():
            if replacement:
                replacement.commit(manifest.encode(root, folder, contents))


def take_apart(tree: Any) -> tuple[manifest.Manifest, dict[str, arrays.Pieces]]:
    """What the manifest says of ``tree``, and this process's rows of each array to store."""
    records, stored = [], {}
    with without_mesh():
        with together():
            for number, (keys, leaf) in enumerate(jax.tree.leaves_with_path(tree, is_sharded)):
                with _naming("save", structure.key_names(keys)):
                    record, array = leaves.take_apart(leaf)
                records.append({"path": structure.key_names(keys), **record})
                if array is not None and array.size:
                    stored[str(number)] = array
        text = json.dumps([r | {"value": None} for r in records])
        digests = from_every_process(zlib.crc32(text.encode()))
        if others := [process for process, digest in digests.items() if digest != digests[0]]:
            raise ValueError(
                f"The trees of processes {others} differ from that of process 0, in keys, shapes, "
                "dtypes or layouts. Give every process the same tree to save."
            )
        pieces = {name: arrays.Pieces(x) for name, x in stored.items()}
    return {"tree": structure.describe(tree), "leaves": records}, pieces


def restore(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Reads the pytree saved at ``path``. Each process reads only its own rows.

    ``like`` has the saved tree's keys, and gives the result its containers and layouts. Each leaf
    is an array, real or abstract, a `Layout` or a ``NamedSharding``. Values and dtypes are always
    the saved ones. Without ``like``, the saved layouts are used.

    It raises ``FileNotFoundError`` if nothing has been saved there, and ``ValueError`` for damage.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as path:
    ...     jshard.checkpoint.save(path, jshard.shard(np.ones(17), rows))
    ...     x = jshard.checkpoint.restore(path, jshard.shard(np.zeros(17), rows, (5, 0, 9, 3)))
    >>> x.sizes(0), float(x.sum())
    ((5, 0, 9, 3), 17.0)
    """
    root = _root(path)
    while True:
        text = manifest.read(root)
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


def _changed(root: Path, text: bytes | None) -> bool:
    return any(from_every_process(manifest.read(root) != text).values())


def _put_together(root: Path, found: manifest.Manifest, like: Any) -> Any:
    records = found["leaves"]

    def read(number: int, target: Any) -> Any:
        record = records[number]
        if record["kind"] == "python":
            return structure.from_json(record["value"])
        folder = root / found["folder"] / str(number)
        with _naming("restore", record["path"]), together():
            with together():
                stored = arrays.Stored(folder, record["stored_shape"], record["dtype"])
            return leaves.put_together(record, stored, target)

    if like is None:
        return structure.rebuild(found["tree"], (read(n, None) for n in range(len(records))))
    given, treedef = jax.tree.flatten_with_path(like, is_sharded)
    numbers = _match(
        [tuple(r["path"]) for r in records], [structure.key_names(k) for k, _ in given]
    )
    return jax.tree.unflatten(treedef, [read(n, leaf) for n, (_, leaf) in zip(numbers, given)])


def _match(saved: list[tuple[str, ...]], wanted: list[tuple[str, ...]]) -> list[int]:
    """The number of the saved leaf at each wanted path."""
    for ours, theirs, side in (saved, wanted, "the checkpoint"), (wanted, saved, "`like`"):
        if extra := list(collections.Counter(ours) - collections.Counter(theirs)):
            raise ValueError(
                f"{_label(extra[0])} is only in {side}{' (among others)' * (len(extra) > 1)}. "
                "Give `like` the keys of the saved tree."
            )
    numbers = collections.defaultdict(list)
    for number, keys in enumerate(saved):
        numbers[keys].append(number)
    return [numbers[keys].pop(0) for keys in wanted]


def _root(path: str | os.PathLike[str]) -> Path:
    text = os.fspath(path)
    return Path(text if "://" in text else os.path.abspath(text))


def _label(keys: Any) -> str:
    return f"`{'/'.join(keys)}`" if keys else "the root"


@contextlib.contextmanager
def _naming(verb: str, keys: Any) -> Iterator[None]:
    """Says which leaf an error is about."""
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"Cannot {verb} {_label(keys)}. {error}") from error
