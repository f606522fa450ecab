"""The terrain example, on a small crop."""

import contextlib
import io
import pathlib
import re
import tempfile
from unittest import mock

import numpy as np
import pytest
from absl.testing import parameterized
from matplotlib import image

from jshard.examples import terrain
from jshard.examples.terrain_data import load_heights
from tests import support


class TerrainTest(parameterized.TestCase):
    def setUp(self):
        self.folder = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))

    @pytest.mark.slow
    def test_it_learns_equals_one_device_draws_and_resumes(self):
        heights, picture = load_heights("elevation")[:29, :24], self.folder / "terrain.png"
        # One model and optimizer for all runs, so that they share their compiled programs.
        self.enterContext(
            mock.patch.object(terrain, "new_model", return_value=terrain.new_model(12))
        )
        self.enterContext(mock.patch.object(terrain, "_STEPS_BETWEEN_SAVES", 5))
        printed = self.enterContext(contextlib.redirect_stdout(io.StringIO()))

        def run(steps, checkpoint=None, heights=heights):
            return terrain.run(support.mesh(3), heights, steps, str(picture), checkpoint=checkpoint)

        error = run(12)
        self.assertLess(error, 0.5)
        self.assertIn("(10, 10, 9)", printed.getvalue())
        self.assertLess(float(re.search(r"first 3 steps: (\S+)", printed.getvalue())[1]), 1e-5)
        self.assertGreater(image.imread(picture).std(), 0.1)

        checkpoint = str(self.folder / "checkpoint")
        self.assertGreater(run(2, checkpoint), error)
        self.assertEqual(run(12, checkpoint), error)
        self.assertIn("Resuming from step 2", printed.getvalue())
        with self.assertRaisesRegex(SystemExit, "another survey"):
            run(12, checkpoint, heights[::-1])

    def test_the_samples(self):
        self.assertEqual(load_heights("topobathy").shape, (91, 120))
        self.assertEqual(load_heights("elevation").shape, (344, 403))

    @parameterized.product(
        mark=[-9999, -32768, -3.4e38, np.finfo(np.float32).min, 9.96921e36, 65535, -999, np.nan],
        share=[0.001, 0.7],
    )
    def test_no_data_marks_are_named_and_then_left_out(self, mark, share):
        for sample, scale in ("elevation", 1), ("topobathy", 5):
            heights = (load_heights(sample)[:90, :90] * scale).astype(np.float32)
            holes = np.arange(heights.size).reshape(heights.shape) < share * heights.size
            np.save(path := str(self.folder / "own.npy"), np.where(holes, mark, heights))
            with self.assertRaisesRegex(ValueError, f"in {holes.sum()} of its cells") as caught:
                load_heights(path)
            named = float(re.search(r"--no_data=(\S+)\.$", str(caught.exception))[1])
            np.testing.assert_allclose(named, mark, 1e-6)
            expected = np.where(holes, np.nan, heights)
            np.testing.assert_array_equal(load_heights(path, [named]), expected)

    def test_true_heights_are_no_marks(self):
        trench = np.add.outer(np.arange(-10050, -9950), np.arange(20))
        island = np.maximum(load_heights("topobathy"), 0)
        for heights in trench, island, load_heights("elevation"), np.eye(9):
            np.save(path := str(self.folder / "own.npy"), heights)
            np.testing.assert_array_equal(load_heights(path), heights)

    def test_a_survey_keeps_away_from_holes(self):
        heights = load_heights("elevation")[:29, :24]
        heights[3:9, 5:20] = np.nan
        survey, mean, spread = terrain.take_survey(heights, 0.9)
        self.assertTrue(np.isfinite(survey.readings).all())
        np.testing.assert_allclose(
            survey.readings[:, 1] * spread + mean, heights.flat[survey.cells], 1e-5
        )
        terrain.draw(heights, np.nan_to_num(heights), survey.cells, (29,), self.folder / "a.png")

    def test_a_file_of_integers(self):
        heights = np.arange(80, dtype=np.int16).reshape(8, 10)
        np.save(self.folder / "own.npy", heights)
        np.testing.assert_array_equal(load_heights(str(self.folder / "own.npy")), heights)

    @parameterized.named_parameters(
        ("missing", None, "No such file"),
        ("text", b"1 2 3\n4 5 6\n", "not a .npy file"),
        ("empty", b"", "not a .npy file"),
        ("pickled", np.array([{}]), "not a .npy file of numbers"),
        ("complex", np.ones((9, 9), complex), "holds complex128"),
        ("three_dims", np.ones((9, 9, 9)), r"shape \(9, 9, 9\)"),
        ("tiny", np.eye(3), "at least 8 cells"),
        ("holes", np.diag([0, 0, np.nan] * 3), r"3 of its cells, first at \(2, 2\)"),
        ("flat", np.ones((9, 9)), "1.0 everywhere"),
    )
    def test_a_bad_file(self, contents, message):
        path = self.folder / "bad.npy"
        if isinstance(contents, bytes):
            path.write_bytes(contents)
        elif contents is not None:
            np.save(path, contents)
        with self.assertRaisesRegex(ValueError, f"bad.npy.*{message}"):
            load_heights(str(path))
