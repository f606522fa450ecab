"""Shows what a program moves and holds, and how an array is split."""

from jshard.report.picture import Picture, visualize
from jshard.report.program import explain
from jshard.report.summary import Argument, Intermediate, Report, Transfer, WholeValue

__all__ = [
    "Argument",
    "Intermediate",
    "Picture",
    "Report",
    "Transfer",
    "WholeValue",
    "explain",
    "visualize",
]
