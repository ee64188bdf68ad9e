"""Writes a finished build to its output folder, and reopens it for later commands."""
