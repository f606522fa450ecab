"""Decides a layout for every value of a program, and then computes the program on padded arrays."""
