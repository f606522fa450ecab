"""Decides a layout for every value of a program, and then computes it on padded arrays.

`describe` makes a graph, and `rebalance` spreads its crowded slices. `propagate` and `choose` fill
in a `Plan` for it, and `emit` computes that. docs/architecture.md follows one program through them.
"""
