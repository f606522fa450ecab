"""The doctor as a command, with its worker processes."""

import contextlib
import math
import os
import subprocess
import sys
import time

from absl.testing import absltest

import jshard
from jshard.doctor.isolation import Worker, WorkerError


class DoctorTest(absltest.TestCase):
    def test_every_kernel_passes_on_three_devices(self):
        env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "3"}
        command = [sys.executable, "-m", "jshard.doctor"]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        self.assertIn("3 x cpu", done.stdout)
        for kernel in [*jshard.ops.__all__, "pairwise", "sort", "fft", "reshape", "programs"]:
            self.assertRegex(done.stdout, rf"\| {kernel} +\| xla +\| float32 +\| ok ")

    def test_a_worker_is_replaced_when_it_raises_dies_or_hangs(self):
        worker = self.enter_context(contextlib.closing(Worker(60)))
        self.assertRaisesRegex(WorkerError, "ValueError", worker, math.sqrt, -1)
        self.assertRaisesRegex(WorkerError, "status 3", worker, os._exit, 3)
        self.assertEqual(worker(math.sqrt, 4), 2)
        self.assertRaisesRegex(WorkerError, "No answer in 0.1 s", Worker(0.1), time.sleep, 60)
