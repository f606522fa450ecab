"""One process of `run_test.py`: ``run_worker.py TASK FOLDER DEVICES PORT COUNT RANK``."""

import collections
import itertools
import json
import os
import pathlib
import shutil
import signal
import sys
import time
import tracemalloc
import unittest
from typing import ClassVar
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import xarray as xr
import zarr
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jshard
from jshard.array.processes import together
from jshard.checkpoint import Restore, Save, arrays
from jshard.io import planning
from library_tests import faults
from tests.graph import samples_test
from tests.support import assert_close, on

STEPS, FATAL_STEP = 6, 3
OPTIMIZER = optax.adam(0.05)


class Counting(zarr.storage.WrapperStore):
    reads: ClassVar = collections.Counter()

    async def get(self, key, *args, **kwargs):
        self.reads[key] += 1
        return await super().get(key, *args, **kwargs)


def opened(path):
    store = Counting(zarr.storage.LocalStore(path, read_only=True))
    return xr.open_zarr(store, chunks=None, consolidated=False)


def predict(params, x):
    padded = jnp.pad(x, ((1, 1), (0, 0)))
    stencil = jnp.stack([padded[:-2], x, padded[2:]], -1)
    return jnp.tanh(stencil @ params["weights"]) + params["bias"]


def update(params, moments, fields):
    def error(params):
        return jnp.square(predict(params, fields["x"]) - fields["y"].T).mean()

    loss, grads = jax.value_and_grad(error)(params)
    updates, moments = OPTIMIZER.update(grads, moments)
    return optax.apply_updates(params, updates), moments, loss


def initial(shape):
    params = {"weights": np.full(3, 0.1, np.float32), "bias": np.zeros(shape, np.float32)}
    return params, jax.tree.map(np.asarray, OPTIMIZER.init(params))


def everywhere():
    return NamedSharding(jax.make_mesh((jax.device_count(),), ("x",)), P("x"))


def train(folder, dies=False):
    rows = everywhere()
    fields = jshard.shard(opened(folder / "fields.zarr"), rows, dims="lat")
    place = lambda x: (
        jshard.shard(x, rows) if x.ndim == 2 else jax.device_put(x, rows.update(spec=P()))
    )
    state, step = (
        jax.tree.map(place, initial(fields["x"].shape)),
        jshard.jit(update, on_gather="raise"),
    )
    options, losses = ocp.CheckpointManagerOptions(max_to_keep=2), {}
    with ocp.CheckpointManager(folder / "steps", options=options) as manager:
        if done := manager.latest_step() or 0:
            state = manager.restore(done, args=Restore(state))
        for number in range(done + 1, STEPS + 1):
            *state, loss = step(*state, fields)
            losses[number] = float(loss)
            if dies and number == FATAL_STEP:
                manager.wait_until_finished()
                (folder / f"losses-before-{jax.process_index()}").write_text(json.dumps(losses))
                die_after_a_write()
            manager.save(number, args=Save(state))
    prediction = jshard.jit(predict)(state[0], fields["x"])
    jshard.write(folder / "fields.zarr", {"prediction": prediction}, dims=("lat", "lon"))
    jshard.write(zarr.open_array(folder / "one chunk.zarr"), prediction)
    (folder / f"losses-after-{jax.process_index()}").write_text(json.dumps(losses))


def die_after_a_write():
    write = arrays.write

    def fatal(folder, rows):
        write(folder, dict(list(rows.items())[:1]))
        if jax.process_index() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(60)

    arrays.write = fatal


def killed(folder):
    train(folder, dies=True)


def measure(folder):
    """The most bytes that NumPy and Python hold at once, and the chunks read, for each store."""
    rows, found = everywhere(), {}
    # Chunks that are written are as small as those that are read.
    planning._CHUNK_BYTES = arrays._CHUNK_BYTES = 1 << 19
    for name in "fields", "small", "large":
        field = opened(folder / f"{name}.zarr").x
        Counting.reads.clear()
        tracemalloc.start()
        x = jshard.shard(field, rows, dims="lat").block_until_ready()
        reading, reads = tracemalloc.get_traced_memory()[1], dict(Counting.reads)
        tracemalloc.reset_peak()
        jshard.write(folder / f"{name}.zarr", {"copy": x}, dims=field.dims)
        jshard.write(folder / f"{name}.zarr", {"x": x})
        jshard.write(folder / f"{name}.nc", {"x": x}, dims=field.dims, append_dim="time")
        with ocp.CheckpointManager(folder / f"{name} steps") as manager:
            manager.save(0, args=Save(x))
        saving = tracemalloc.get_traced_memory()[1]
        shards = [s.data for a in jax.live_arrays() for s in a.addressable_shards]
        on_devices = sum({s.unsafe_buffer_pointer(): s.nbytes for s in shards}.values())
        del x, shards
        tracemalloc.stop()
        found[name] = {"host": max(reading, saving), "devices": on_devices, "reads": reads}
    (folder / f"measured-{jax.process_index()}").write_text(json.dumps(found))

    # Only the second process reads the broken chunk, and neither may be left waiting.
    try:
        jshard.shard(opened(folder / "broken.zarr").x, rows, dims="lat")
    except Exception as error:
        assert jax.process_index() or "Process 1 failed" in str(error), error
    else:
        raise AssertionError("A broken chunk was read.")


def interruptions(folder):
    """Copies a store at each step of each process, then fills each one's disk at each step."""
    rows, rank, test = everywhere(), jax.process_index(), unittest.TestCase()

    def fresh(name, original="start.zarr"):
        with together():
            if rank == 0:
                copy = shutil.copytree if (folder / original).is_dir() else shutil.copy
                copy(folder / original, folder / name)
        return folder / name

    for task in faults.TASKS:
        path = fresh(f"{task} finished")
        faults.run(task, faults.copied_at_each_step(path, folder / f"{task} killed"), rows)
        faults.run(task, fresh(f"{task}.nc", "start.nc"), rows)
        for full in range(2):
            for count in itertools.count():
                path = fresh(f"{task} full {full} {count}")
                try:
                    faults.run(task, faults.full_after(path, count) if rank == full else path, rows)
                    break
                except (OSError, ValueError) as error:
                    test.assertIn("No space", str(error))

    # Each of these is wrong in the rows, the call or the disk of the second process alone.
    last = lambda value: np.r_[np.zeros(faults.ROWS - 1, type(value)), value]
    x, path = jshard.shard(last(1e6), rows), fresh("refused")
    with test.assertRaisesRegex(ValueError, "1700000000000.*jax_enable_x64"):
        jshard.shard(last(1700000000000), rows)
    with test.assertRaisesRegex(ValueError, "'t2m': 1000000.0 does not fit"):
        jshard.write(path, {"count": x.astype(int), "t2m": x}, at=0)
    with test.assertRaisesRegex(ValueError, "Make the same call"):
        jshard.write(path, {"t2m": x * 0}, at=rank)
    own = [fresh(f"disk {r}") for r in range(2)][rank]
    with test.assertRaisesRegex((RuntimeError, ValueError), "do not see the same files"):
        faults.run("new", own, rows)
    # Plain JAX gives weights that are whole on every device, but on no mesh.
    step = jax.jit(lambda w, x: w + x.sum())
    jshard.checkpoint.save(folder / "weights", w := step(np.ones(2, np.float32), x))
    for like in None, w:
        restored = jshard.checkpoint.restore(folder / "weights", like)
        np.testing.assert_array_equal(step(restored, x), 2e6 + 1)
    jshard.write(folder / "weights.zarr", {"w": w}, dims="n")
    np.testing.assert_array_equal(zarr.open_group(folder / "weights.zarr")["w"], 1e6 + 1)
    jshard.checkpoint.save(folder / "saved", x)
    no_space = mock.patch.object(arrays, "write", side_effect=OSError("No space") if rank else None)
    with no_space, test.assertRaisesRegex((OSError, ValueError), "No space"):
        jshard.checkpoint.save(folder / "saved", x * 0)

    def fatal(verb):
        os.kill(os.getpid(), signal.SIGKILL)

    path = fresh("really killed")
    faults.run("new", faults.Watched(zarr.storage.LocalStore(path), fatal) if rank else path, rows)


def batches(folder):
    """Two groups of two processes."""
    lengths, loaded = (17, 3, 30, 9), []

    def load(n, mesh):
        loaded.append(n)
        return samples_test.load(n, mesh)

    batch = jshard.shard_samples(load, lengths, on((2, 2), "x"))
    assert tuple(loaded) == lengths[jax.process_index() // 2 * 2 :][:2], loaded
    loss = lambda w, sample: samples_test.model(w, sample)[0]
    mean = lambda w, batch: jshard.map_samples(loss)(w, batch).mean()
    each = samples_test.looped(lambda s: jax.grad(loss)(samples_test.W, s), lengths)
    assert_close(np.asarray(jax.jit(jax.grad(mean))(samples_test.W, batch)), np.mean(each, 0))


if __name__ == "__main__":
    task, folder, devices, port, count, rank = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", int(devices))
    jax.config.update("jax_disable_most_optimizations", True)
    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        num_processes=int(count),
        process_id=int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"127.0.0.1:{port}",
    )
    try:
        globals()[task](pathlib.Path(folder))
    except BaseException:
        sys.excepthook(*sys.exc_info())
        # A normal exit would wait for the other process, which may be inside a collective.
        os._exit(1)
