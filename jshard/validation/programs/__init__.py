"""Random chains of operations, which find the faults that no single rule shows.

`steps` is the vocabulary, `drawing` makes a program from a seed, and `running` compares it with one
device and shrinks it if they differ.
"""
