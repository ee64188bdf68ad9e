"""Runs the user's own Python, and records which files a piece of work reads."""
