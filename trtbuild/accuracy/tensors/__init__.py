"""Measures the error of float outputs, separately for each quantity, such as boxes and scores."""
