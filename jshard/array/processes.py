"""Keeps the processes of a multi-host program in step, also when one of them fails."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jshard import compat


def without_mesh() -> contextlib.AbstractContextManager[Any]:
    """Lifts ``jax.set_mesh``, under which JAX refuses to compute on any other mesh."""
    return contextlib.nullcontext() if compat.is_tracing() else jax.set_mesh(None)


def from_every_process(value: Any) -> list[Any]:
    """Each process's ``value``, which is JSON data."""
    if jax.process_count() == 1:
        return [json.loads(json.dumps(value))]
    text = json.dumps(value).encode()
    with without_mesh():
        lengths = multihost_utils.process_allgather(np.int32(0 if value is None else len(text)))
        if not (longest := int(lengths.max())):
            return [None] * jax.process_count()
        # Each new length costs a compilation.
        padded = np.frombuffer(text.ljust(max(1 << longest.bit_length(), 256)), np.uint8)
        return [json.loads(text.tobytes()) for text in multihost_utils.process_allgather(padded)]


@contextlib.contextmanager
def together(collective: bool = True) -> Iterator[None]:
    """Waits until every process has run the block. If it raises in one, it raises in all.

    Otherwise the others would wait for that process in their next collective.
    """
    if not collective:
        yield
        return
    try:
        yield
    except Exception as error:
        from_every_process(f"{type(error).__name__}: {error}")
        raise
    for process, failure in enumerate(from_every_process(None)):
        if failure:
            raise ValueError(f"Process {process} failed with {failure}")
