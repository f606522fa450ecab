"""Decides a layout for every value of a program, and then computes it on padded arrays.

`describe` makes a graph, `propagate` spreads partitions through it, `choose` settles what is left
open, and `emit` computes it. docs/architecture.md follows one program through the four.
"""
