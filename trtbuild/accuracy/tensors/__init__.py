"""Measures the error of a float output, for each quantity that it holds."""
