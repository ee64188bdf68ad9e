"""Checks that padding an input, or batching it with others, does not change its result."""
