"""Implements the CLI's commands. They import heavy libraries only when they run."""
