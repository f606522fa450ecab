"""The chips that the tests compile for, and what they assert of the result."""

from absl.testing import parameterized

TPUS = {"v5e": "tpu:v5e:2x4", "v6e": "tpu:v6e:2x4"}
TARGETS = TPUS | {"h100": "gpu:h100:8"}


def on_each(targets):
    return parameterized.named_parameters(targets.items())


def assert_only_exchanges(report, largest_reduction):
    """Nothing is gathered, and no all-reduce of a whole array stands in for a gather."""
    assert report.fits, report
    assert all(t.kind != "gather" for t in report.transfers), report
    reduced = [t.nbytes // max(t.count, 1) for t in report.transfers if t.kind == "reduction"]
    assert max(reduced, default=0) <= largest_reduction, report
