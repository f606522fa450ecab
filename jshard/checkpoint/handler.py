"""Lets Orbax's ``CheckpointManager`` and checkpointers save and restore ``ShardArray``s."""

from __future__ import annotations

import asyncio
import concurrent.futures
import dataclasses
import json
from collections.abc import Coroutine
from typing import Any

import jax
import numpy as np

from jshard.array.dispatch import is_sharded
from jshard.checkpoint import arrays, functions, manifest
from jshard.checkpoint.arrays import Path, ocp

_FOLDER = "arrays-1"
_CONTENTS = "jshard-contents.json"


class Handler(ocp.AsyncCheckpointHandler):
    """Orbax's handler for `Save` and `Restore`. Name it in a registry or in a ``Checkpointer``.

    Each item that it writes is a checkpoint that `restore` reads too.
    """

    async def async_save(self, directory: Path, args: Save) -> list[ocp.future.Future]:
        """Copies this process's rows to the host, and writes them in the background."""
        return [ocp.future.CommitFutureAwaitingContractedSignals(_writing(directory, args.tree))]

    def save(self, directory: Path, args: Save) -> None:
        """Writes this process's rows."""
        # The caller's thread may have an event loop running, as in a notebook.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, _writing(directory, args.tree)).result()

    def finalize(self, directory: Path) -> None:
        """Writes the manifest. Orbax calls it in one process, once all have written their rows."""
        files = manifest.files(directory)
        files[manifest.NAME] = manifest.encode(directory, _FOLDER, json.loads(files[_CONTENTS]))
        del files[_CONTENTS]

    def restore(self, directory: Path, args: Restore | None = None) -> Any:
        """The tree that was saved, placed like ``args.like``."""
        try:
            return functions.restore(directory, args.like if args else None)
        except FileNotFoundError as error:
            if not directory.exists():
                raise
            if (directory / "_METADATA").exists():
                raise ValueError(
                    f"{directory} was saved by Orbax's own handler, and not with "
                    "jshard.checkpoint.Save. Restore it with Orbax's args, and then shard it."
                ) from error
            # Orbax found a finished step, so this must not look like a run that never saved.
            raise manifest.damaged(directory, f"it has no {manifest.NAME}") from error


def _writing(directory: Path, tree: Any) -> Coroutine[None, None, None]:
    """Takes the values of ``tree`` now, and writes them when it is awaited."""
    # Training goes on meanwhile, and may change a NumPy array in place.
    copied = lambda x: x.copy() if isinstance(x, np.ndarray) else x
    contents, stored = functions.take_apart(jax.tree.map(copied, tree, is_leaf=is_sharded))

    async def write() -> None:
        await arrays.write_bare(directory / _FOLDER, stored)
        if jax.process_index() == 0:
            await manifest.files(directory).write(_CONTENTS, json.dumps(contents))

    return write()


@ocp.args.register_with_handler(Handler, for_save=True)
@dataclasses.dataclass
class Save(ocp.args.CheckpointArgs):
    """The ``args`` with which Orbax's ``CheckpointManager`` saves any tree that `save` takes.

    >>> import tempfile, orbax.checkpoint as ocp
    >>> x = jshard.shard(np.ones(17), rows, sizes=(5, 0, 9, 3))
    >>> with tempfile.TemporaryDirectory() as path, ocp.CheckpointManager(path) as manager:
    ...     saved = manager.save(100, args=jshard.checkpoint.Save({"x": x}))
    ...     manager.wait_until_finished()
    ...     manager.restore(100, args=jshard.checkpoint.Restore())["x"].sizes(0)
    (5, 0, 9, 3)
    """

    tree: Any


@ocp.args.register_with_handler(Handler, for_restore=True)
@dataclasses.dataclass
class Restore(ocp.args.CheckpointArgs):
    """The ``args`` with which Orbax restores what `Save` saved. ``like`` is as in `restore`."""

    like: Any = None
