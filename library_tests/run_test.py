"""Whole training runs in several processes, which talk over 127.0.0.1."""

import json
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np
import xarray as xr
import zarr
from absl.testing import absltest

import jshard
from library_tests import faults, run_worker
from library_tests.interruptions_test import check_with_zarr_2
from tests.hosts.hosts_test import ROOT, SECONDS, free_port
from tests.support import assert_close, normal, on

PACKED = {"dtype": "int16", "scale_factor": 0.001, "_FillValue": -32767}


class RunTest(absltest.TestCase):
    def setUp(self):
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

    def launch(self, task, devices, count=2, expected=0):
        """Runs a task until all its processes have ended, or one has failed."""
        command = [sys.executable, "-m", "library_tests.run_worker", task, self.folder]
        command += map(str, (devices, free_port(), count))
        # gRPC would send even a connection to 127.0.0.1 through a proxy.
        env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        logs, workers = [self.folder / f"{rank}.log" for rank in range(count)], []
        try:
            for rank, path in enumerate(logs):
                with path.open("w") as log:
                    options = {"cwd": ROOT, "env": env, "stdout": log, "stderr": log}
                    workers.append(subprocess.Popen([*command, str(rank)], **options))
            deadline = time.monotonic() + SECONDS
            while None in (codes := [w.poll() for w in workers]) and not any(codes):
                if time.monotonic() > deadline:
                    break
                time.sleep(0.1)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
        passed = codes[-1] == expected if expected else codes == [0] * count
        self.assertTrue(passed, f"{codes}\n" + "\n".join(p.read_text()[-4000:] for p in logs))

    def store(self, name, rows, columns, chunk):
        """Packed fields with descending latitudes, in two orders of dims."""
        x = normal(rows, columns)
        fields = {"x": (("lat", "lon"), x), "y": (("lon", "lat"), np.sin(np.roll(x, 1, 0)).T)}
        encoding = {"x": PACKED | {"chunks": chunk}, "y": PACKED | {"chunks": chunk[::-1]}}
        path = self.folder / f"{name}.zarr"
        dataset = xr.Dataset(fields, {"lat": np.linspace(90, -90, rows)})
        dataset.to_zarr(path, encoding=encoding, consolidated=False)
        return path

    def test_a_run_that_is_killed_in_a_save_resumes_on_other_devices(self):
        path = self.store("fields", 37, 12, (7, 5))
        zarr.create_array(
            self.folder / "one chunk.zarr", shape=(37, 12), chunks=(37, 12), dtype="f4"
        )
        fields = {k: v.values for k, v in xr.open_zarr(path, consolidated=False).items()}
        state, unbroken = run_worker.initial((37, 12)), []
        for _ in range(run_worker.STEPS):
            *state, loss = jax.jit(run_worker.update)(*state, fields)
            unbroken.append(float(loss))

        self.launch("killed", devices=2, expected=-signal.SIGKILL)
        self.assertNotEmpty(list(self.folder.glob("steps/3.*/**/c/*")))
        self.launch("train", devices=3)
        before, after = (
            json.loads((self.folder / f"losses-{when}-1").read_text())
            for when in ("before", "after")
        )
        self.assertEqual((list(before), list(after)), (["1", "2", "3"], ["3", "4", "5", "6"]))
        np.testing.assert_allclose(
            [*before.values(), *after.values()], unbroken[:3] + unbroken[2:], 1e-5
        )
        self.assertCountEqual([p.name for p in self.folder.glob("steps/*")], ["5", "6"])

        prediction = xr.open_zarr(path, consolidated=False).prediction
        self.assertEqual((prediction.dims, float(prediction.lat[0])), (("lat", "lon"), 90))
        assert_close(prediction.values, run_worker.predict(state[0], fields["x"]))
        np.testing.assert_array_equal(zarr.open_array(self.folder / "one chunk.zarr"), prediction)

    def test_a_process_holds_its_own_rows_and_a_few_chunks(self):
        columns, chunk, lengths = 1024, 97, {"small": 2001, "large": 20001}
        self.store("fields", 37, 12, (7, 5))
        (self.store("broken", 37, 12, (7, 5)) / "x/c/5/0").write_bytes(b"half a chunk")
        for name, rows in lengths.items():
            self.store(name, rows, columns, (chunk, columns))
        self.launch("measure", devices=2)
        for rank in range(2):
            found = json.loads((self.folder / f"measured-{rank}").read_text())
            for name, rows in lengths.items():
                first, last = [(0, rows // 2), (rows // 2 + 1, rows - 1)][rank]
                own = range(first // chunk, last // chunk + 1)
                self.assertEqual(found[name]["reads"], {f"x/c/{i}/0": 1 for i in own})
                share = (rows // 2 + 2) * columns * 4
                self.assertBetween(found[name]["devices"], share * 0.99, share)
                # xarray decodes to float64. On a CPU, the devices' rows count as the host's.
                self.assertLess(found[name]["host"], share + 8 * chunk * columns * 8)
        for name in lengths:
            dataset = xr.open_zarr(self.folder / f"{name}.zarr", consolidated=False)
            np.testing.assert_array_equal(dataset["copy"], dataset.x.astype(np.float32))
            appended = xr.load_dataset(self.folder / f"{name}.nc").x
            np.testing.assert_array_equal(appended[0], dataset["copy"])

    def test_writes_that_are_killed_or_out_of_space_in_either_process(self):
        faults.create(self.folder / "start.zarr", version=2)
        faults.create(self.folder / "start.nc", version=None)
        self.launch("interruptions", devices=2, expected=-signal.SIGKILL)
        start, left = faults.files(self.folder / "start.zarr"), {}
        for name in "refused", "disk 0", "disk 1":
            self.assertEqual(faults.files(self.folder / name), start)
        self.assertEqual(jshard.checkpoint.restore(self.folder / "saved", on(1, "x"))[-1], 1e6)
        self.assertFalse(faults.check_what_is_left("new", self.folder / "really killed"))
        for task in faults.TASKS:
            for name in f"{task} finished", f"{task}.nc":
                self.assertTrue(faults.check_what_is_left(task, self.folder / name))
            left[task] = [*self.folder.glob(f"{task} killed/*"), *self.folder.glob(f"{task} full*")]
            whole = [faults.check_what_is_left(task, path) for path in left[task]]
            self.assertGreater(whole.count(False), 4)  # Each task writes four chunks or more.
        for task, paths in left.items():
            check_with_zarr_2(self, task, paths)

    def test_a_batch_on_groups_of_processes(self):
        self.launch("batches", devices=1, count=4)
