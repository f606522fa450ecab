"""Unmodified libraries match one device, with no gather, in little more than a share of memory."""

from absl.testing import parameterized

from jshard.report import hlo
from jshard.testing import compare
from library_tests import cases


@parameterized.named_parameters((case.program.__name__, case) for case in cases.CASES)
class ProgramsTest(parameterized.TestCase):
    def test_values_gradients_memory_and_traffic(self, case):
        run = cases.run(case)
        compare.assert_close(run.found, run.expected, 1e-3)
        self.assertLessEqual(run.shares, 2.5)
        self.assertNotIn("all-gather", {c.kind for c in run.collectives})
        self.assertLessEqual(hlo.total_bytes(run.collectives), case.most_moved)

    def test_the_manual_shows_it(self, case):
        page = cases.PAGE.read_text(encoding="utf-8")
        self.assertIn(cases.description(case), page, "Run `python -m library_tests.cases`.")
