"""Replaces the checkpoint in a folder, and deletes nothing there that jshard did not write."""

from __future__ import annotations

import itertools
import warnings
from typing import Any

from jshard.checkpoint import manifest
from jshard.checkpoint.folders import Folder

# A save of release 0.2 that was killed left its arrays under this ending.
_UNFINISHED = ".orbax-checkpoint-tmp"


class Replacement:
    """One save, as the first process sees it. Its arrays go in ``folder``, and then it commits.

    A folder is known to be jshard's only from the manifest or the journal, never from its name.
    Both files are replaced only if they are still as this save found them, so of two saves that
    overlap one raises, and neither deletes the other's checkpoint.
    """

    def __init__(self, root: Folder) -> None:
        self._root, self._files = root, root.files
        self._old = self._files.read(manifest.NAME).result()
        journal = self._files.read(manifest.JOURNAL).result()
        self._obsolete = manifest.journal(journal.value)
        current, self._damaged = self._current()
        if self._damaged:
            # The folder of a damaged checkpoint may be among these, and may still be repaired.
            self._obsolete = {}
        self._obsolete |= current
        taken = {entry.partition(_UNFINISHED)[0] for entry in root.entries("arrays-")}
        last = max((int(name.partition("-")[2]) for name in self._obsolete), default=0)
        names = (f"arrays-{n}" for n in itertools.count(last + 1))
        self.folder = next(name for name in names if name not in taken)
        text = manifest.with_checksum({"folders": self._obsolete | {self.folder: None}})
        self._journal = self._replace(manifest.JOURNAL, text, journal.stamp.generation)

    def _current(self) -> tuple[dict[str, Any], bool]:
        """The files of the checkpoint that is to be replaced, and whether it is damaged."""
        if self._old.state != "value":
            return {}, bool(manifest.orphans(self._root))
        try:
            found = manifest.decode(self._root, self._old.value)
        except manifest.UnknownVersionError:
            raise
        except ValueError:
            return {}, True
        return {found["folder"]: found["files"]}, False

    def commit(self, text: bytes) -> None:
        """Makes ``text`` the manifest, and deletes the old arrays and what killed saves left."""
        if self._damaged and self._old.state == "value":
            self._files[f"jshard-damaged-before-{self.folder}.json"] = self._old.value
        self._replace(manifest.NAME, text, self._old.stamp.generation)
        for folder, names in self._obsolete.items():
            self._delete(folder, names)
        self._files.write(manifest.JOURNAL, None, if_equal=self._journal).result()
        if self._damaged:
            warnings.warn(
                f"The new checkpoint is saved, but {self._root} held one whose {manifest.NAME} was "
                f"damaged or missing. Its files are still there, beside {self.folder}.",
                stacklevel=3,
            )

    def _replace(self, name: str, text: bytes, generation: bytes) -> bytes:
        written = self._files.write(name, text, if_equal=generation).result().generation
        if not written:
            raise RuntimeError(
                f"Another program is saving in {self._root} too, so this save was given up. Give "
                "each program its own path."
            )
        return written

    def _delete(self, folder: str, names: dict[str, int | None] | None) -> None:
        if names is not None:
            (self._root / folder).delete(names)
            return
        for entry in self._root.entries(folder):
            if entry.partition(_UNFINISHED)[0] == folder:
                (self._root / entry).delete_all()
