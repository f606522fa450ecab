"""A folder of a checkpoint, on a file system or in an object store.

An object store has only keys: no folders, no links and no rename. So a folder here is a prefix of
keys, and TensorStore reads and replaces each file in one step.

>>> from jshard.checkpoint.folders import Folder
>>> folder = Folder("memory://run")
>>> folder.files["arrays-1/a"] = b"text"
>>> folder.entries("arrays-"), (folder / "arrays-1").read("a")
({'arrays-1'}, b'text')
"""

from __future__ import annotations

import contextlib
import os
import pathlib
import shutil
import urllib.parse
from collections.abc import Iterable

import tensorstore as ts


class Folder:
    """The files under a path or a URL, which need not exist."""

    def __init__(self, path: str | os.PathLike[str], files: ts.KvStore | None = None) -> None:
        text = os.fspath(path)
        self._local = None if "://" in text else pathlib.Path(os.path.abspath(text))
        self._text = str(self._local or text.rstrip("/"))
        if files is None:
            url = urllib.parse.quote(f"{self}/", safe=":/")
            spec = {"driver": "file", "path": f"{self}/"} if self._local else url
            files = ts.KvStore.open(spec).result()
        self.files = files

    def __str__(self) -> str:
        return self._text

    def __truediv__(self, name: str) -> Folder:
        return Folder(f"{self}/{name}", self.files + f"{name}/")

    def read(self, name: str) -> bytes | None:
        """The bytes of a file, or ``None`` if there is none."""
        found = self.files.read(name).result()
        return found.value if found.state == "value" else None

    def entries(self, prefix: str) -> set[str]:
        """The names that start with ``prefix``, of the files and folders in this one."""
        if self._local:
            return {entry.name for entry in self._local.glob(f"{prefix}*")}
        return {prefix + key.partition("/")[0] for key in _keys(self.files + prefix)}

    def lengths(self) -> dict[str, int | None]:
        """Every file at any depth. An object is never cut short, so its length is not asked for."""
        if not self._local:
            return dict.fromkeys(sorted(_keys(self.files)))
        walk = os.walk(self._local, followlinks=True)
        paths = sorted(pathlib.Path(parent, name) for parent, _, names in walk for name in names)
        there = (path for path in paths if path.exists())
        return {path.relative_to(self._local).as_posix(): path.stat().st_size for path in there}

    def delete(self, names: Iterable[str]) -> None:
        """Deletes these files, but none behind a link, where another checkpoint's may lie."""
        if not self._local:
            for deletion in [self.files.write(name, None) for name in names]:
                deletion.result()
            return
        emptied = set()
        for name in names:
            parents = [self._local / parent for parent in pathlib.Path(name).parents]
            if not any(parent.is_symlink() for parent in parents):
                (self._local / name).unlink(missing_ok=True)
                emptied.update(parents)
        for path in sorted(emptied, reverse=True):
            # A folder in which someone has put a file of their own stays.
            with contextlib.suppress(OSError):
                path.rmdir()

    def delete_all(self) -> None:
        """Deletes the folder, with whatever it holds."""
        if not self._local:
            self.files.delete_range(ts.KvStore.KeyRange()).result()
        elif self._local.is_dir() and not self._local.is_symlink():
            shutil.rmtree(self._local)


def _keys(files: ts.KvStore) -> list[str]:
    return [key.decode() for key in files.list().result()]
