"""Runs `worker.py` as 2 processes of 2 devices, which talk over 127.0.0.1."""

import os
import pathlib
import socket
import subprocess
import sys
import tempfile
import time

import numpy as np
import pytest
from absl.testing import absltest

import jshard
from tests.hosts.worker import GRID, POINTS, saved_tree
from tests.support import assert_close, on

ROOT = pathlib.Path(__file__).parents[2]
SECONDS = 900


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class HostsTest(absltest.TestCase):
    def run_workers(self, folder):
        command = [sys.executable, "-m", "tests.hosts.worker", str(folder), str(free_port())]
        # gRPC would send even a connection to 127.0.0.1 through a proxy.
        env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        logs, workers = [folder / f"{process}.log" for process in range(2)], []
        try:
            for process, path in enumerate(logs):
                with path.open("w") as log:
                    options = {"cwd": ROOT, "env": env, "stdout": log, "stderr": log}
                    workers.append(subprocess.Popen([*command, str(process)], **options))
            deadline = time.monotonic() + SECONDS
            while None in (codes := [w.poll() for w in workers]) and not any(codes):
                if time.monotonic() > deadline:
                    break
                time.sleep(0.1)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
        self.assertEqual(codes, [0, 0], "\n".join(f"{p.name}:\n{p.read_text()}" for p in logs))

    @pytest.mark.slow
    def test_two_processes(self):
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        np.save(folder / "points.npy", POINTS)
        np.save(folder / "grid.npy", GRID)
        jshard.checkpoint.save(folder / "one process", saved_tree((1, 9, 7, 0)))
        self.run_workers(folder)

        like = saved_tree((1, 9, 7, 0))
        like["points"] = jshard.shard(POINTS, on(8, "x"))
        for given, sizes in (None, (5, 0, 9, 3)), (like, like["points"].sizes(0)):
            restored = jshard.checkpoint.restore(folder / "two processes", given)
            self.assertEqual(restored["points"].sizes(0), sizes)
            assert_close(restored, like, tol=0)


if __name__ == "__main__":
    absltest.main()
