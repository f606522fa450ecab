"""`save` and `restore`, and the manifest whose replacement makes a save take effect."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import re
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jshard.array.dispatch import is_sharded
from jshard.checkpoint import arrays, leaves, structure
from jshard.checkpoint.arrays import Path, ts

VERSION = 1
_MANIFEST = "jshard.json"
# The folder of one save, with Orbax's suffix while it is unfinished.
_FOLDER = re.compile(r"arrays-(\d+)(\.orbax-checkpoint-tmp.*)?")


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
    root, records, stored = _root(path), [], {}
    for number, (keys, leaf) in enumerate(jax.tree.leaves_with_path(tree, is_sharded)):
        with _naming("save", structure.key_names(keys)):
            record, array = leaves.take_apart(leaf)
        records.append({"path": structure.key_names(keys), **record})
        if array is not None and array.size:
            stored[str(number)] = array
    folder = root / f"arrays-{_agreed_generation(root, records)}"
    if stored:
        arrays.write(folder, stored)
    if jax.process_index() == 0:
        manifest = {
            "version": VERSION,
            "tree": structure.describe(tree),
            "leaves": records,
            "folder": folder.name,
            "files": _file_sizes(folder) if stored else {},
        }
        ts.KvStore.open(arrays.files_in(root)).result()[_MANIFEST] = json.dumps(manifest)
        for old in root.iterdir():
            if _FOLDER.fullmatch(old.name) and old != folder:
                old.rmtree()
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("jshard.checkpoint.save")


def restore(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Reads the pytree saved at ``path``. Each process reads only its own rows.

    ``like`` has the saved tree's keys, and gives the result its containers and layouts. Each leaf
    is an array, real or abstract, a `Layout` or a ``NamedSharding``. Values and dtypes are always
    the saved ones. Without ``like``, the saved layouts are used.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as path:
    ...     jshard.checkpoint.save(path, jshard.shard(np.ones(17), rows))
    ...     x = jshard.checkpoint.restore(path, jshard.shard(np.zeros(17), rows, (5, 0, 9, 3)))
    >>> x.sizes(0), float(x.sum())
    ((5, 0, 9, 3), 17.0)
    """
    root = _root(path)
    manifest = _read_manifest(root)
    records = manifest["leaves"]

    def read(number: int, target: Any) -> Any:
        record = records[number]
        if record["kind"] == "python":
            return structure.from_json(record["value"])
        folder = root / manifest["folder"] / str(number)
        stored = arrays.Stored(folder, record["stored_shape"], record["dtype"])
        with _naming("restore", record["path"]):
            return leaves.put_together(record, stored, target)

    if like is None:
        return structure.rebuild(manifest["tree"], (read(n, None) for n in range(len(records))))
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


def _agreed_generation(root: Path, records: list[leaves.Record]) -> int:
    """The number of this save's folder, once all processes are known to save the same tree."""
    root.mkdir(parents=True, exist_ok=True)
    folders = filter(None, (_FOLDER.fullmatch(entry.name) for entry in root.iterdir()))
    generation = max((int(folder[1]) for folder in folders), default=0) + 1
    if jax.process_count() == 1:
        return generation
    digest = zlib.crc32(json.dumps([r | {"value": None} for r in records]).encode())
    votes = multihost_utils.process_allgather(np.array([generation, digest], np.uint32))
    if others := np.flatnonzero(votes[:, 1] != votes[0, 1]).tolist():
        raise ValueError(
            f"The trees of processes {others} differ from that of process 0, in keys, shapes, "
            "dtypes or layouts. Give every process the same tree to save."
        )
    return int(votes[:, 0].max())


def _file_sizes(folder: Path) -> dict[str, int]:
    files = (parent / name for parent, _, names in folder.walk() for name in names)
    return {str(file.relative_to(folder)): file.stat().length for file in sorted(files)}


def _read_manifest(root: Path) -> dict[str, Any]:
    """The manifest, once every file is known to be whole; so all processes reach one verdict."""
    if not (root / _MANIFEST).exists():
        raise FileNotFoundError(f"No checkpoint has been saved in {root}: it has no {_MANIFEST}.")
    damaged = f"The checkpoint in {root} is damaged"
    try:
        manifest = json.loads((root / _MANIFEST).read_bytes())
        version = manifest["version"]
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{damaged}: {_MANIFEST} cannot be read. Restore another.") from error
    if version != VERSION:
        raise ValueError(
            f"The checkpoint in {root} has format version {version!r}, and this jshard reads "
            f"version {VERSION}. Upgrade jshard."
        )
    found = _file_sizes(root / manifest["folder"]) if manifest["files"] else {}
    for name, size in manifest["files"].items():
        if found.get(name) != size:
            state = f"has {found[name]} bytes of {size}" if name in found else "is missing"
            raise ValueError(f"{damaged}: {manifest['folder']}/{name} {state}. Restore another.")
    return manifest
