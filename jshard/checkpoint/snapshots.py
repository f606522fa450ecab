"""The one way in which a pytree becomes a checkpoint, for `save` and for Orbax's handler alike.

Every process takes a `Snapshot` and writes it. Once all have, one of them stores the manifest.
"""

from __future__ import annotations

import json
import zlib
from typing import Any

import jax

from jshard.array.processes import from_every_process, together, without_mesh
from jshard.checkpoint import arrays, leaves, structure
from jshard.checkpoint.folders import Folder


class Snapshot:
    """This process's rows of each array of a tree, and in ``contents`` all else about the tree."""

    def __init__(self, tree: Any) -> None:
        records, stored = [], {}
        with without_mesh():
            with together():
                for number, (keys, leaf) in enumerate(jax.tree.leaves_with_path(tree)):
                    with structure.naming("save", structure.key_names(keys)):
                        record, array = leaves.take_apart(leaf)
                    records.append({"path": structure.key_names(keys), **record})
                    if array is not None and array.size:
                        stored[str(number)] = array
            _check_processes_agree(records)
            self._arrays = {name: arrays.OwnRows(x) for name, x in stored.items()}
        for name, rows in self._arrays.items():
            records[int(name)]["chunk"] = rows.chunk
        self.contents = {"tree": structure.describe(tree), "leaves": records}

    def write(self, folder: Folder) -> None:
        """Writes this process's rows. It uses no device, so it can run beside training."""
        arrays.write(folder, self._arrays)


def _check_processes_agree(records: list[leaves.Record]) -> None:
    text = json.dumps([record | {"value": None} for record in records])
    digests = from_every_process(zlib.crc32(text.encode()))
    if others := [process for process, digest in digests.items() if digest != digests[0]]:
        raise ValueError(
            f"The trees of processes {others} differ from that of process 0, in keys, shapes, "
            "dtypes or layouts. Give every process the same tree to save."
        )
