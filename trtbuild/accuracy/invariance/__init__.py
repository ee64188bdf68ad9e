"""Checks that padding a call, or batching it with others, does not change its result."""
