from absl.testing import absltest

from compile_tests import scaling
from compile_tests.support import assert_only_exchanges


class ScalingTest(absltest.TestCase):
    def test_memory_falls_and_compile_time_holds(self):
        results = {topology: scaling.measure(topology) for topology in scaling.SLICES}
        table = scaling.table(results)
        print(table)
        for report, _ in results.values():
            # Only gradients are reduced, and the largest weight has this many bytes.
            assert_only_exchanges(report, largest_reduction=4 * 4 * scaling.WIDTH**2)
        host, pod, full_pod = results.values()
        self.assertGreaterEqual(host.report.memory_bytes / pod.report.memory_bytes, 4, table)
        self.assertLessEqual(full_pod.cpu_seconds / host.cpu_seconds, 3, table)
