"""Reads, writes and copies graphs without copying their weights."""
