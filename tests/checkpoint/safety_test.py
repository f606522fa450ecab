"""The ways to lose a checkpoint, or someone else's files."""

import contextlib
import itertools
import json
import shutil
import threading
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
from absl.testing import parameterized

import jshard
from jshard.checkpoint import Restore, Save, arrays, manifest, replacing, restore, save
from jshard.checkpoint.folders import Folder
from tests.checkpoint import functions_test as base
from tests.checkpoint.functions_test import HERE, X, version_1_tree
from tests.support import LOPSIDED, mesh, on, split


def files(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def dying(target, name):
    return mock.patch.object(target, name, side_effect=KeyboardInterrupt)


@parameterized.parameters(False, True)
class SafetyTest(base.CheckpointTestCase):
    def test_arrays_that_are_linked_from_another_run_stay(self, auto):
        first, second = self.path / "first", self.path / "second"
        save(first, split(X, auto=auto))
        second.mkdir()
        (second / "arrays-1").symlink_to(first / "arrays-1")
        shutil.copy(first / manifest.NAME, second)
        save(second, restore(second))
        np.testing.assert_array_equal(restore(first), X)

    def test_only_its_own_files_are_deleted(self, auto):
        theirs = [
            "arrays-2024/data.npy",
            "arrays-1/a",
            "arrays-3.orbax-checkpoint-tmp/a",
            "arrays-5",
        ]
        for name in theirs:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_text("mine")
        with self.assertRaises(FileNotFoundError):
            restore(self.path)
        save(self.path, split(X, auto=auto))
        theirs.append("arrays-2/0/notes.txt")
        (self.path / theirs[-1]).write_text("mine")
        shutil.copytree(self.path / "arrays-2", self.path / "arrays-7")
        backup = files(self.path / "arrays-7")
        for i in range(2):
            save(self.path, split(X + i, auto=auto))
        self.assert_same(restore(self.path), split(X + 1, auto=auto))
        left = [name for name in files(self.path) if not name.startswith(("arrays-6", "arrays-7"))]
        self.assertCountEqual(left, [*theirs, "jshard.json"])
        self.assertEqual(files(self.path / "arrays-7"), backup)

    def test_a_lost_or_broken_manifest_is_damage_and_nothing_is_deleted(self, auto):
        shutil.copytree(HERE / "version_1", self.path / "old")
        save(self.path / "new", split(X, auto=auto))
        for path, text in (self.path / "old", None), (self.path / "new", b"{"):
            file = path / "jshard.json"
            file.write_bytes(text) if text else file.unlink()
            before = files(path / "arrays-1")
            with dying(replacing.Replacement, "commit"), self.assertRaises(KeyboardInterrupt):
                save(path, 1)
            with self.assertRaisesRegex(ValueError, "damaged: jshard.json"):
                restore(path)
            with self.assertWarnsRegex(UserWarning, "still there"):
                save(path, X)
            save(path, 2)
            self.assertEqual((restore(path), files(path / "arrays-1")), (2, before))
        self.assertIn(b"{", files(path).values())

    def test_a_first_save_that_dies_has_saved_nothing(self, auto):
        with dying(replacing.Replacement, "commit"), self.assertRaises(KeyboardInterrupt):
            save(self.path, split(X, auto=auto))
        with self.assertRaises(FileNotFoundError):
            restore(self.path)
        with dying(replacing.Replacement, "_delete"), self.assertRaises(KeyboardInterrupt):
            save(self.path, X + 1)
        self.assert_same(restore(self.path), X + 1)
        save(self.path, X + 2)
        self.assertCountEqual([f.name for f in self.path.iterdir()], ["arrays-3", "jshard.json"])

    def test_every_flipped_bit_of_the_manifest_is_damage(self, auto):
        save(self.path, {"x": split(X, auto=auto), "step": 1200})
        text = (file := self.path / "jshard.json").read_bytes()
        for place, bit in itertools.product(range(len(text)), range(8)):
            flipped = text[:place] + bytes([text[place] ^ 1 << bit]) + text[place + 1 :]
            with self.assertRaisesRegex(ValueError, "damaged"):
                manifest.decode(self.path, flipped)
        file.write_bytes(text.replace(b'"value": 1200', b'"value": 1300'))
        with self.assertRaisesRegex(ValueError, "damaged.*checksum"):
            restore(self.path)

    def test_a_reader_gets_the_old_checkpoint_or_the_new(self, auto):
        def tree(i):
            return [split(X + i, auto=auto), i, X * i]

        save(self.path, tree(0))
        moments = (manifest, "checked"), (arrays, "Stored"), (arrays.Stored, "__getitem__")
        for i, (owner, name) in enumerate(moments, 1):
            pending, original = [i], getattr(owner, name)

            def after_a_save(*args, pending=pending, original=original):
                if pending:
                    save(self.path, tree(pending.pop()))
                return original(*args)

            with mock.patch.object(owner, name, after_a_save):
                self.assert_same(restore(self.path), tree(i))

        writer = threading.Thread(target=lambda: [save(self.path, tree(i)) for i in range(4)])
        writer.start()
        self.addCleanup(writer.join)
        while writer.is_alive():
            found = restore(self.path)
            self.assert_same(found, tree(found[1]))

    def test_under_another_mesh(self, auto):
        rows = on(4, "x", auto=auto)
        keys = jax.random.split(jax.random.key(0), 5)
        tree = [
            jshard.from_shards([X, X + 1], on(2, auto=auto), {"x": "sum"}),
            jshard.shard(keys, rows),
            jax.device_put(keys[:4], rows),
        ]
        with jax.set_mesh(mesh(3, 2, auto=auto)):
            save(self.path, tree)
            restored = restore(self.path)
        self.assert_same(restored, tree)

    def test_masks_and_memory_kinds(self, auto):
        with self.assertRaisesRegex(ValueError, "Cannot save `x`.*masked"):
            save(self.path, {"x": np.ma.masked_equal([1.0, 2, 3, -9999, 4], -9999)})
        rows = on(4, "x", auto=auto)
        host = rows.with_memory_kind("pinned_host")
        save(self.path, [jshard.shard(X, host, LOPSIDED), jax.device_put(X[:16], host)])
        for like, kind in (
            (None, "pinned_host"),
            ([rows] * 2, "device"),
            ([host] * 2, "pinned_host"),
        ):
            x, plain = restore(self.path, like)
            self.assertEqual([a.sharding.memory_kind for a in (x.padded, plain)], [kind] * 2)
            np.testing.assert_array_equal(np.r_[np.asarray(x), plain], np.r_[X, X[:16]])


class OverwritingTest(base.CheckpointTestCase):
    def test_the_first_release(self):
        shutil.copytree(HERE / "version_1", self.path)
        with dying(replacing.Replacement, "commit"), self.assertRaises(KeyboardInterrupt):
            save(self.path, X)
        save(self.path, restore(self.path))
        self.assert_same(restore(self.path), version_1_tree())
        self.assertCountEqual([f.name for f in self.path.iterdir()], ["arrays-3", "jshard.json"])

    def test_a_broken_manifest_of_the_first_release(self):
        shutil.copytree(HERE / "version_1", self.path / "run")
        (self.path / "mine").write_text("mine")
        text = (file := self.path / "run/jshard.json").read_text()
        for old, new in ('"kind"', '"kine"'), ('"files"', '"filer"'), ("0/c/0", "../../mine"):
            file.write_text(text.replace(old, new, 1))
            with self.assertRaisesRegex(ValueError, "damaged"):
                restore(self.path / "run")
        with self.assertWarns(UserWarning):
            save(self.path / "run", 1)
        self.assertTrue((self.path / "mine").exists())

    def test_a_later_version_is_left_alone(self):
        self.path.mkdir()
        (self.path / "jshard.json").write_text(json.dumps({"version": 2}))
        before = files(self.path)
        with self.assertRaisesRegex(ValueError, "version 2"):
            save(self.path, X)
        self.assertEqual(files(self.path), before)

    def test_of_two_saves_that_overlap_one_raises(self):
        save(self.path, X)
        slower = replacing.Replacement(Folder(self.path))
        save(self.path, X + 1)
        with self.assertRaisesRegex(RuntimeError, "Another program"):
            slower.commit(b"")
        self.assert_same(restore(self.path), X + 1)

    def test_a_save_that_fails_or_misses_rows_gives_its_room_back(self):
        save(self.path, split(X))
        before, write = files(self.path), arrays.write

        def out_of_space(*args):
            write(*args)
            raise OSError("No space")

        def on_another_disk(folder, rows):
            write(folder, rows)
            del folder.files["0/c/3/0"]

        for failing, message in (out_of_space, "No space"), (on_another_disk, "0/c/3/0 is missing"):
            with mock.patch.object(arrays, "write", failing):
                self.assertRaisesRegex(Exception, message, save, self.path, split(X + 1))
            self.assertEqual(files(self.path).keys() - before.keys(), {manifest.JOURNAL})
            self.assert_same(restore(self.path), split(X))


class ManagerTest(base.CheckpointTestCase):
    def manager(self, **options):
        options = ocp.CheckpointManagerOptions(max_to_keep=2, **options)
        return ocp.CheckpointManager(self.path, options=options)

    @parameterized.parameters(False, True)
    def test_steps_retention_and_another_mesh(self, in_background):
        def tree(step, sizes=LOPSIDED):
            return {"x": split(X + step, sizes, auto=in_background), "step": step}

        with self.manager(enable_async_checkpointing=in_background) as manager:
            for step in range(3):
                items = ocp.args.Composite(state=Save(tree(step)), data=ocp.args.JsonSave([step]))
                manager.save(step, args=items)
        with self.manager() as manager:
            self.assertEqual(manager.all_steps(), [1, 2])
            items = ocp.args.Composite(state=Restore(tree(0, (16, 1))), data=ocp.args.JsonRestore())
            found = manager.restore(2, args=items)
            self.assert_same(found.state, tree(2, (16, 1)))
            self.assertEqual(found.data, [2])
        with self.manager() as manager:
            self.assert_same(manager.restore(1).state, tree(1))
        self.assert_same(restore(self.path / "1/state"), tree(1))

        (self.path / "2/state/jshard.json").unlink()
        with self.manager() as manager, self.assertRaisesRegex(ValueError, "damaged"):
            manager.restore(2, args=items)

    def test_a_save_in_the_background_has_the_values_of_its_start(self):
        go, write = threading.Event(), arrays.write

        def held_back(*args):
            self.assertTrue(go.wait(60))
            write(*args)

        x, counts = jshard.shard(X, on(4, "x"), LOPSIDED), np.zeros(3)
        with mock.patch.object(arrays, "write", held_back), self.manager() as manager:
            manager.save(0, args=Save([x, counts]))
            jshard.jit(lambda x: x * 0, donate_argnums=0)(x).block_until_ready()
            counts += 1
            self.assertFalse((self.path / "0").exists())
            go.set()
        self.assert_same(restore(self.path / "0/default"), [split(X), np.zeros(3)])

    def test_a_step_has_the_files_that_save_writes(self):
        with self.manager() as manager:
            manager.save(0, args=Save(version_1_tree()))
        save(self.path.parent / "saved", version_1_tree())
        step = files(self.path / "0/default")
        step.pop("commit_success.txt", None)
        self.assertEqual(step, files(self.path.parent / "saved"))

    def test_a_write_that_fails_leaves_the_last_step(self):
        with contextlib.closing(self.manager()) as manager:
            manager.save(0, args=Save(version_1_tree()))
            manager.wait_until_finished()
            with mock.patch.object(arrays, "write", side_effect=OSError("No space")):
                manager.save(1, args=Save(X))
                with self.assertRaisesRegex(OSError, "No space"):
                    manager.wait_until_finished()
        with self.manager() as manager:
            self.assertEqual(manager.latest_step(), 0)
            self.assert_same(manager.restore(0, args=Restore()), version_1_tree())

    def test_a_step_of_orbaxs_own_is_not_called_damaged(self):
        with self.manager() as manager:
            manager.save(0, args=ocp.args.StandardSave({"x": X}))
        with self.manager() as manager, self.assertRaisesRegex(ValueError, "Orbax's own handler"):
            manager.restore(0, args=Restore())
