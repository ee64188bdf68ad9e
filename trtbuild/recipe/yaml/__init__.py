"""Reads and writes recipe files, and keeps the line of every key."""
