"""Converts a graph to fp16, bf16, int8, fp8 or int4, wherever its measured ranges allow it."""
