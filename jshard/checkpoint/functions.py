"""`save` and `restore`."""

from __future__ import annotations

import contextlib
import os
import threading
import zlib
from typing import Any

import jax

from jshard.array.processes import from_every_process, together
from jshard.checkpoint import arrays, leaves, manifest, matching, structure
from jshard.checkpoint.folders import Folder
from jshard.checkpoint.replacing import Replacement
from jshard.checkpoint.snapshots import Snapshot

# Of two saves that overlap at one path, one would raise. Those of one program can wait instead.
_saving = threading.Lock()


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Saves a pytree of arrays and Python values in the folder ``path``, at logical shapes.

    ``path`` may be a ``gs://`` or ``s3://`` URL. Every process calls it, and writes only its own
    rows. A checkpoint already at ``path`` is replaced in one step, once the new one is whole.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as path:
    ...     jshard.checkpoint.save(path, {"x": jshard.shard(np.ones(17), rows), "step": 3})
    ...     tree = jshard.checkpoint.restore(path)
    >>> tree["step"], tree["x"].sizes(0)
    (3, (5, 4, 4, 4))
    """
    snapshot = Snapshot(tree)
    with _saving:
        with together():
            root = Folder(path)
            replacement = Replacement(root) if jax.process_index() == 0 else None
        folder = from_every_process(replacement and replacement.folder)[0]
        try:
            with together():
                snapshot.write(root / folder)
            with together():
                text = replacement and manifest.encode(root, folder, snapshot.contents)
        except Exception:
            # If the disk is full, the next save needs the room.
            with contextlib.suppress(OSError, ValueError):
                if replacement:
                    (root / folder).delete_all()
            raise
        with together():
            if replacement and text:
                replacement.commit(text)


def restore(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Reads the pytree saved at ``path``. Each process reads only its own rows.

    ``like`` has the saved tree's keys, and gives the result its containers and layouts. Each leaf
    is an array, real or abstract, a `Layout` or a ``NamedSharding``. Values and dtypes are always
    the saved ones. A part that is ``None`` in ``like`` is not read, and is ``None`` in the result.
    Without ``like``, the saved layouts are used.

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
        if record["kind"] == "python":
            return structure.from_json(record["value"])
        folder = root / found["folder"] / str(number)
        with structure.naming("restore", record["path"]), together():
            with together():
                stored = arrays.Stored(folder, record["stored_shape"], record["dtype"])
            return leaves.put_together(record, stored, target)

    if like is None:
        with together():
            manifest.check_files(root, found, left_out=())
        return structure.rebuild(found["tree"], (read(n, None) for n in range(len(records))))
    with together():
        pairs, treedef = matching.match([tuple(record["path"]) for record in records], like)
        manifest.check_files(root, found, set(range(len(records))) - {n for n, _ in pairs})
    return treedef.unflatten(None if n is None else read(n, leaf) for n, leaf in pairs)
