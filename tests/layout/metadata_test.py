import itertools

import hypothesis
import numpy as np
from absl.testing import absltest
from hypothesis import strategies as st

import jshard
from jshard.layout import schedule
from tests.support import mesh

quick = hypothesis.settings(max_examples=60, derandomize=True, deadline=None, database=None)


class PartitionTest(absltest.TestCase):
    def test_attributes(self):
        p = jshard.Partition("x", np.array([5, 0, 9, 3]))
        self.assertEqual(
            (p.axes, p.sizes, p.offsets, p.capacity), (("x",), (5, 0, 9, 3), (0, 5, 5, 14), 9)
        )

    def test_frozen_and_hashable(self):
        a, b = (jshard.Layout(mesh(2), [jshard.Partition("x", [1, 2]), None]) for _ in range(2))
        self.assertLen({a, b}, 1)
        self.assertEqual(a.partial, {})
        with self.assertRaises(AttributeError):
            a.partitions[0].capacity = 4

    def test_bad_metadata(self):
        with self.assertRaisesRegex(ValueError, "capacity 2 cannot hold"):
            jshard.Partition("x", (3, 1), capacity=2)
        with self.assertRaisesRegex(ValueError, "3 sizes.*2 shards"):
            jshard.Layout(mesh(2), [jshard.Partition("x", (1, 1, 1))])
        with self.assertRaisesRegex(ValueError, "'median'"):
            jshard.Layout(mesh(2), [], {"x": "median"})


class ScheduleTest(absltest.TestCase):
    @quick
    @hypothesis.given(st.lists(st.integers(0, 6), min_size=1, max_size=6), st.randoms())
    def test_only_rows_that_change_owner_travel(self, sizes, random):
        old, new = (jshard.Partition("x", random.sample(sizes, len(sizes))) for _ in range(2))
        blocks = [[None] * size for size in new.sizes]
        travelled = 0
        for copies in schedule.rounds(schedule.copies(old, new.runs()), len(sizes)):
            self.assertLen({c.sender for c in copies}, len(copies))
            self.assertLen({c.receiver for c in copies}, len(copies))
            for c in copies:
                first = old.offsets[c.sender] + c.source
                blocks[c.receiver][c.target : c.target + c.count] = range(first, first + c.count)
                travelled += c.count * (c.sender != c.receiver)
        self.assertEqual(list(itertools.chain(*blocks)), list(range(sum(sizes))))
        owners = [np.repeat(range(len(sizes)), p.sizes) for p in (old, new)]
        self.assertEqual(travelled, (owners[0] != owners[1]).sum())


class BucketsTest(absltest.TestCase):
    @quick
    @hypothesis.given(
        st.lists(st.integers(100, 3000), min_size=1, max_size=7), st.floats(0.05, 0.5)
    )
    def test_fewest_buckets_that_meet_the_share(self, lengths, share):
        needs = [-(-n // 4) for n in lengths]

        def padding(buckets):
            return 1 - sum(lengths) / sum(4 * min(b for b in buckets if b >= n) for n in needs)

        buckets = jshard.capacity_buckets(lengths, 4, share)
        self.assertLessEqual(padding(buckets), share + 1e-9)
        if len(buckets) > 1:
            for fewer in itertools.combinations(needs, len(buckets) - 2):
                self.assertGreater(padding([*fewer, max(needs)]), share - 1e-9)

    def test_bad_share(self):
        with self.assertRaisesRegex(ValueError, "padding=20"):
            jshard.capacity_buckets([10], 4, 20)
