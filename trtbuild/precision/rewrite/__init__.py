"""Puts casts and Q/DQ pairs into a graph."""
