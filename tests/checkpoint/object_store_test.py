"""Checkpoints in a bucket. The bucket is a mock in memory, and no real client can be reached."""

import io
import itertools
import sys
from unittest import mock

import fsspec
import orbax.checkpoint as ocp
import tensorstore as ts
from absl.testing import parameterized
from etils.epath import backend
from orbax.checkpoint._src.path import gcs_utils

from jshard.checkpoint import Restore, Save, arrays, replacing, restore, save
from tests.checkpoint import functions_test as base
from tests.checkpoint.functions_test import HERE, X, version_1_tree
from tests.checkpoint.safety_test import dying, files
from tests.support import split

CLIENTS = ("gcsfs", "s3fs", "tensorflow", "google.auth", "google.cloud")


class Bucket(fsspec.AbstractFileSystem):
    """Objects by key, as Orbax reaches them. There are no folders, and nothing can be renamed."""

    protocol, cachable = ("gs", "gcs"), False

    def __init__(self, objects):
        super().__init__()
        self.objects = objects

    def names(self):
        return [key.decode() for key in self.objects.list().result()]

    def ls(self, path, detail=True, **options):
        path, found = self._strip_protocol(path), {}
        for key in self.names():
            if key == path or key.startswith(f"{path}/"):
                name = "/".join(key.split("/")[: path.count("/") + 2])
                found[name] = {"name": name, "type": "file" if name == key else "directory"}
                found[name]["size"] = len(self.objects[key])
        if not found:
            raise FileNotFoundError(path)
        return list(found.values() if detail else found)

    def _open(self, path, mode="rb", **options):
        objects = self.objects

        class Upload(io.BytesIO):
            def close(self):
                if not self.closed:
                    objects[path] = self.getvalue()
                super().close()

        if "w" in mode:
            return Upload()
        if path not in self.names():
            raise FileNotFoundError(path)
        return io.BytesIO(objects[path])

    def rm_file(self, path):
        del self.objects[self._strip_protocol(path)]

    def mv(self, *args, **options):
        raise AssertionError("An object store cannot rename.")


class ObjectStoreTest(base.CheckpointTestCase):
    def setUp(self):
        super().setUp()
        open_files = ts.KvStore.open
        self.objects = open_files("memory://").result()
        self.bucket = Bucket(self.objects)

        def open_mock(spec):
            parsed = ts.KvStore.Spec(spec).to_json()
            if parsed["driver"] == "file":
                return open_files(spec)
            prefix = self.objects + f"{parsed['bucket']}/{parsed.get('path', '')}"
            return mock.Mock(result=lambda: prefix)

        def open_array(spec, *, kvstore, open_real=ts.open, **options):
            self.assertIsInstance(kvstore, ts.KvStore)
            return open_real(spec, kvstore=kvstore, **options)

        refused = mock.Mock(side_effect=AssertionError("A real client was asked for."))
        for patch in (
            mock.patch.object(ts.KvStore, "open", open_mock),
            mock.patch.object(ts, "open", open_array),
            mock.patch.object(backend.fsspec_backend, "fs", lambda path: self.bucket),
            mock.patch.object(gcs_utils, "_get_bucket_info", lambda name: gcs_utils._BucketInfo()),
            mock.patch.object(gcs_utils, "_get_storage_client", refused),
            mock.patch.object(gcs_utils, "_get_storage_control_client", refused),
        ):
            self.enter_context(patch)
        for name in CLIENTS:
            self.addCleanup(self.put_back, name, sys.modules.get(name))
            sys.modules[name] = None

    def put_back(self, name, module):
        del sys.modules[name]
        sys.modules.update({name: module} if module else {})

    def entries(self, prefix):
        return sorted(name.rpartition("/")[2] for name in self.bucket.ls(prefix, detail=False))

    @parameterized.parameters("gs://mock/runs/a b#1", "s3://mock/run/", "gs://mock")
    def test_saving_replacing_and_restoring(self, url):
        with self.assertRaises(FileNotFoundError):
            restore(url)
        prefix = url.partition("://")[2].rstrip("/")
        self.objects[f"{prefix}/arrays-1/theirs"] = b"mine"
        save(url, version_1_tree())
        self.assert_same(restore(url), version_1_tree())
        save(url, (split(X), 7))
        self.assert_same(restore(url, (split(X, (8, 9)), None)), (split(X, (8, 9)), None))
        self.assertEqual(self.entries(prefix), ["arrays-1", "arrays-3", "jshard.json"])

    def test_a_save_that_dies_at_each_step(self):
        steps = [(arrays, "write"), (arrays, "_describe_for_orbax")]
        steps += [(replacing.Replacement, "commit"), (replacing.Replacement, "_delete")]
        for (i, step), first in itertools.product(enumerate(steps), [False, True]):
            url = f"gs://mock/{i}{first}"
            if not first:
                save(url, split(X))
            elif step == steps[-1]:
                continue  # There is nothing to delete.
            with dying(*step), self.assertRaises(KeyboardInterrupt):
                save(url, split(X + 1))
            if first:
                self.assertRaises(FileNotFoundError, restore, url)
            else:
                self.assert_same(restore(url), split(X + (step == steps[-1])))
            save(url, X)
            self.assertLen(self.entries(url), 2)

    def test_a_missing_object_is_damage(self):
        save("gs://mock/run", split(X))
        for key in self.bucket.names():
            data = self.objects[key]
            del self.objects[key]
            self.assertRaisesRegex(ValueError, "damaged", restore, "gs://mock/run")
            self.objects[key] = data

    def test_a_checkpoint_is_copied_to_a_bucket_and_back(self):
        for name, data in files(HERE / "version_1").items():
            self.objects[f"mock/old/{name}"] = data
        save("gs://mock/new", restore("gs://mock/old"))
        for key in self.bucket.names():
            (self.path / key).parent.mkdir(parents=True, exist_ok=True)
            (self.path / key).write_bytes(self.objects[key])
        self.assert_same(restore(self.path / "mock/new"), version_1_tree())

    @parameterized.parameters(False, True)
    def test_the_manager(self, in_background):
        options = {"max_to_keep": 2, "enable_async_checkpointing": in_background}
        options = ocp.CheckpointManagerOptions(**options)
        with ocp.CheckpointManager("gs://mock/steps", options=options) as manager:
            for step in range(3):
                manager.save(step, args=Save(split(X + step)))
        with ocp.CheckpointManager("gs://mock/steps", options=options) as manager:
            self.assertEqual(manager.all_steps(), [1, 2])
            self.assert_same(manager.restore(2, args=Restore()), split(X + 2))
        self.assertEqual(self.entries("mock/steps"), ["1", "2"])
