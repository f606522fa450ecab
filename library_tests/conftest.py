"""These tests have the devices and the summary of those in `tests/`."""

from tests.conftest import pytest_terminal_summary

__all__ = ["pytest_terminal_summary"]
