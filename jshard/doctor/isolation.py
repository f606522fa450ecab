"""Calls functions in a process of their own, which is replaced after any failure.

A faulty kernel can abort its process, hang, or leave the GPU unusable until the process ends. The
caller never starts JAX's backend, since a TPU serves one process at a time.
"""

import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

_T = TypeVar("_T")


class WorkerError(Exception):
    """The call raised, ended its process or took too long. The message says which."""


def _serve(pipe: Connection) -> None:
    while True:
        try:
            fn, args = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((fn(*args), None))
        except Exception as error:
            pipe.send((None, "".join(traceback.format_exception_only(error)).strip()))


class Worker:
    """``Worker(seconds)(fn, *args)`` gives ``fn(*args)``, or raises `WorkerError`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._running: tuple[BaseProcess, Connection] | None = None

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        with theirs:
            process = context.Process(target=_serve, args=(theirs,), daemon=True)
            process.start()
        return process, ours

    def __call__(self, fn: Callable[..., _T], *args: Any) -> _T:
        process, pipe = self._running = self._running or self._start()
        result: Any
        try:
            pipe.send((fn, args))
            late = None, f"No answer in {self._seconds:g} s. --timeout allows more."
            result, failure = pipe.recv() if pipe.poll(self._seconds) else late
        except (EOFError, ConnectionError):
            process.join(5)
            failure = f"The process ended with status {process.exitcode}."
        if failure:
            self.close()
            raise WorkerError(failure)
        return result

    def close(self) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            process.kill()
            process.join()
            pipe.close()
