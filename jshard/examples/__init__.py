"""Programs to run with ``python -m jshard.examples.<name>``. They need the ``examples`` extra."""
