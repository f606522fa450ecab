"""Helpers for test suites, under ``absltest.main()`` or pytest."""

from jshard.testing.asserts import assert_aligned, assert_matches_unsharded, assert_no_gather
from jshard.testing.cases import ShardedTestCase, layouts
from jshard.testing.padding import poison

__all__ = [
    "ShardedTestCase",
    "assert_aligned",
    "assert_matches_unsharded",
    "assert_no_gather",
    "layouts",
    "poison",
]
