"""Runs a graph on the CPU with the rounding that a GPU would apply."""
