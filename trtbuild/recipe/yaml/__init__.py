"""Reads and writes recipe files, and records each key's line number for error messages."""
