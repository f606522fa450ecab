"""Draws layouts as text and as SVG, for ``repr`` and `jshard.visualize`. It reads no data."""
